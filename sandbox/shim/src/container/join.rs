//! Starts a second init in a running container, as a child of the shim. A dump follows the tree from
//! pid 1, and so leaves out this one and all that it starts.

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, Stdio},
    sync::mpsc,
};

use rustix::{
    process::{Gid, Resource, Rlimit, Uid, setrlimit},
    thread::{self, CapabilitySet, ThreadNameSpaceType as Kinds, move_into_thread_name_spaces},
};
use turnpoint_wire::init::DEPUTY_ARGUMENT;

use super::{Container, seccomp, spec};
use crate::{Context, Result};

impl Container {
    /// It does nothing until it is spoken to, through the stream. Call while not frozen.
    pub fn start_deputy(&self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().context("make a socket")?;
        let pid = spawn(&self.pidfd, theirs).context("enter the sandbox")?;
        self.cgroup.confine_restartable(pid)?;
        ours.set_nonblocking(true).context("make a socket").map(|()| ours)
    }
}

fn spawn(init: &OwnedFd, line: UnixStream) -> io::Result<i32> {
    let (init, again) = (init.try_clone()?, init.try_clone()?);
    let mut command = Command::new(spec::INIT);
    command.arg(DEPUTY_ARGUMENT).env_clear().stdin(OwnedFd::from(line));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let kept = spec::bounding_set();
    // SAFETY: the child only makes system calls and allocates, which glibc allows after a fork.
    unsafe { command.pre_exec(move || enter(&again, kept)) };

    let (tell, started) = mpsc::channel();
    // The thread keeps the pid namespace for its children, and pid 1 cannot end until it has reaped.
    std::thread::Builder::new().spawn(move || {
        let child = move_into_thread_name_spaces(init.as_fd(), Kinds::PROCESS_ID)
            .map_err(io::Error::from)
            .and_then(|()| command.spawn());
        drop(command);
        match child {
            Ok(mut child) => drop((tell.send(Ok(child.id() as i32)), child.wait())),
            Err(error) => drop(tell.send(Err(error))),
        }
    })?;
    started.recv().map_err(io::Error::other)?
}

/// Ends with what libcontainer gives init.
fn enter(init: &OwnedFd, kept: CapabilitySet) -> io::Result<()> {
    use libc::{
        CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWTIME, CLONE_NEWUSER, CLONE_NEWUTS,
    };

    let open_files = Some(spec::open_files());
    setrlimit(Resource::Nofile, Rlimit { current: open_files, maximum: open_files })?;
    rustix::process::setsid()?;
    let kinds =
        CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWTIME;
    // SAFETY: neither call takes a pointer.
    let failed = unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0
            || libc::setns(init.as_raw_fd(), kinds) != 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    seccomp::install()?;
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        // The kernel knows fewer than there are bits.
        if !kept.contains(capability) && thread::capability_is_in_bounding_set(capability).is_ok() {
            thread::remove_capability_from_bounding_set(capability)?;
        }
    }
    Ok(())
}
