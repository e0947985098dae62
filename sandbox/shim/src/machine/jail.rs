//! Starts Firecracker in a folder that has only its microVM's files, under the jailer if there is one.
//! That folder is a tmpfs in the shim's own mount namespace.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::PermissionsExt, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    mount::{MountFlags, mount, mount_bind, mount_remount},
    process::{Pid, PidfdFlags, pidfd_open},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};
use turnpoint_wire::machine::{Launch, Source};

use super::{CONSOLE, Machine, handle::API};
use crate::{
    Cgroup, Context, Error, Result,
    cgroup::Limits,
    container::{STAGE, lay_out},
};

pub const DISK: &str = "disk";
pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
pub const STATE: &str = "loaded-state";
pub const MEMORY: &str = "loaded-memory";

const ID: &str = "sandbox";
/// Beside a snapshot of all its memory: for Firecracker itself, and what it boots.
const SPARE_BYTES: u64 = 1 << 30;
const MAX_CONSOLE_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Firecracker {
    pub pid: u32,
    /// Readable once it has exited.
    pub pidfd: OwnedFd,
    pub machine: Machine,
}

impl Firecracker {
    /// It runs in that network namespace, or else in an empty one. The process must have one thread.
    pub fn start(launch: &Launch, cgroup: &Cgroup, network: Option<&File>) -> Result<Self> {
        // This is where the jailer expects it.
        let name = launch.firecracker.file_name().unwrap_or_default();
        let folder = Path::new(STAGE).join("jails").join(name).join(ID).join("root");
        lay_out()
            .and_then(|()| furnish(&folder, launch))
            .context("make a folder for Firecracker")?;
        cgroup.make_leaves()?;
        let controls = cgroup.controls()?;

        let (said, says) = io::pipe().context("make a pipe")?;
        let mut command = command(launch, cgroup);
        let spawned = says.try_clone().and_then(|same| {
            command.current_dir(&folder).stdin(Stdio::null()).stdout(says).stderr(same);
            confine(&mut command, cgroup, network)?;
            command.spawn()
        });
        drop(command);
        let mut child = spawned.context(format!("run {}", launch.firecracker.display()))?;
        let console = File::create(launch.directory.join(CONSOLE)).context("keep the console")?;
        let copying = thread::spawn(move || keep_console(said, console));
        let (pid, start) = (Pid::from_child(&child), Instant::now());
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).context("watch Firecracker")?;
        let machine = Machine::in_folder(&folder).context("find Firecracker's folder")?;
        while !machine.is_listening() {
            if let Some(status) = child.try_wait().context("watch Firecracker")? {
                let _ = copying.join();
                return Err(Error::new("run Firecracker", format!("it ended ({status})")));
            }
            if start.elapsed() > PATIENCE {
                return Err(Error::new("run Firecracker", "it does not listen"));
            }
            thread::sleep(Duration::from_micros(200) + start.elapsed() / 16);
        }
        controls.confine(pid.as_raw_pid(), Limits::of_firecracker(launch.cpus))?;
        Ok(Self { pid: child.id(), pidfd, machine })
    }
}

fn furnish(folder: &Path, launch: &Launch) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // The jailer makes device nodes in it. A huge page would hide which pages a snapshot wrote.
    let options = format!("mode=700,huge=never,size={}", launch.memory_bytes + SPARE_BYTES);
    let mounted = |options: &str| {
        let options = std::ffi::CString::new(options)?;
        io::Result::Ok(mount("tmpfs", folder, "tmpfs", MountFlags::NOSUID, &*options)?)
    };
    // A kernel without huge pages does not know the option.
    mounted(&options).or_else(|_| mounted(&options.replace("huge=never,", "")))?;
    let bind = |from: &Path, name: &str| {
        File::create_new(folder.join(name))?;
        io::Result::Ok(mount_bind(from, folder.join(name))?)
    };
    let copy = |from: &Path, name: &str| {
        fs::copy(from, folder.join(name))?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o444))
    };
    bind(&launch.disk, DISK)?;
    match &launch.source {
        Source::Boot { kernel, initramfs, .. } => {
            copy(kernel, KERNEL).and_then(|()| copy(initramfs, INITRAMFS))
        }
        Source::Snapshot { state, memory } => {
            copy(state, STATE)?;
            // Other microVMs map the same file.
            bind(memory, MEMORY)?;
            Ok(mount_remount(folder.join(MEMORY), MountFlags::BIND | MountFlags::RDONLY, "")?)
        }
    }
}

fn command(launch: &Launch, cgroup: &Cgroup) -> Command {
    let mut command = Command::new(launch.jailer.as_ref().unwrap_or(&launch.firecracker));
    if launch.jailer.is_some() {
        let user = launch.user.to_string();
        command.args(["--id", ID, "--uid", &user, "--gid", &user]);
        command.arg("--exec-file").arg(&launch.firecracker);
        command.arg("--chroot-base-dir").arg(Path::new(STAGE).join("jails"));
        // Or it would move to a cgroup called `firecracker`, on a host that has one.
        command.args(["--cgroup-version", "2", "--parent-cgroup", &cgroup.saved_name(), "--"]);
    }
    command.env_clear().args(["--api-sock", API, "--level", "Error"]);
    command
}

/// From before its first instruction, so that it is killed with the cgroup whenever the shim dies.
fn confine(command: &mut Command, cgroup: &Cgroup, network: Option<&File>) -> io::Result<()> {
    let members = File::options().write(true).open(cgroup.saved().join("cgroup.procs"))?;
    let network = network.map(File::try_clone).transpose()?;
    let enter = move || {
        rustix::io::write(&members, b"0")?;
        Ok(match &network {
            Some(it) => move_into_link_name_space(it.as_fd(), Some(LinkNameSpaceType::Network)),
            // SAFETY: the descriptor table is not unshared.
            None => unsafe { unshare_unsafe(UnshareFlags::NEWNET) },
        }?)
    };
    // SAFETY: the child only makes system calls.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// A guest may print without end, and must never have to wait for that.
fn keep_console(mut said: io::PipeReader, mut console: File) {
    let mut buffer = [0; 4096];
    let mut room = MAX_CONSOLE_BYTES;
    while let Ok(length @ 1..) = said.read(&mut buffer) {
        if let Some(left) = room.checked_sub(length as u64) {
            room = left;
            let _ = io::Write::write_all(&mut console, &buffer[..length]);
        }
    }
}
