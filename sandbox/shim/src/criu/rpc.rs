//! One request to a `criu swrk` of its own. rust-criu's wrapper lacks options that a sandbox needs,
//! so only its message types are used.

use std::{
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::Path,
    process::{Child, Command, Stdio},
};

use protobuf::{Message, MessageField};
use rust_criu::rust_criu_protobuf::rpc::{Criu_opts, Criu_req, Criu_req_type, Criu_resp};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, FdFlags, fcntl_setfd, retry_on_intr},
    net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair},
    process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open},
};

use crate::{Context, Result};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A point at which CRIU waits for its caller.
pub enum Moment {
    NamespacesMade {
        pid: i32,
    },
    /// The mounts are made. No process's pages or files have been opened yet.
    Mounted,
    /// The tasks have their files and memory, and CRIU is not tracing them yet.
    Rebuilt,
    AboutToResume,
    Dumped,
}

/// A restored pid, or CRIU's last words.
type Outcome = std::result::Result<i32, String>;

/// It takes several milliseconds to load, so it is started ahead of its request.
pub struct Worker {
    child: Child,
    /// Until it has had its request.
    socket: Option<OwnedFd>,
    /// Of the sandbox, once it has one.
    init: Option<i32>,
}

impl Worker {
    /// `spawn` may choose its namespaces.
    pub fn start(
        criu: &Path,
        spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Result<Self> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .context("make a socket for CRIU")?;
        // The shim starts no other process meanwhile, so only CRIU inherits it.
        fcntl_setfd(&theirs, FdFlags::empty()).context("make a socket for CRIU")?;
        let mut command = Command::new(criu);
        command.args(["--no-default-config", "swrk", &theirs.as_raw_fd().to_string()]);
        command.env_clear().env("PATH", PATH).process_group(0);
        let child = spawn(command.stdin(Stdio::null()).stdout(Stdio::null()));
        let child = child.context(format!("run {}", criu.display()))?;
        Ok(Self { child, socket: Some(ours), init: None })
    }

    /// CRIU is told to give up, since killing it could take the sandbox with it. Only when the sandbox
    /// is dying anyway is it killed: it would wait for init, which waits for the children that CRIU
    /// traces.
    pub(super) fn call(
        mut self,
        kind: Criu_req_type,
        options: Criu_opts,
        on: impl FnMut(Moment) -> Result<()>,
    ) -> Result<Outcome> {
        let ended = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty());
        let (ended, mut request) = (ended.context("watch CRIU")?, Criu_req::new());
        self.init = options.pid;
        request.set_type(kind);
        request.opts = MessageField::some(options);
        let socket = self.socket.take().expect("a worker is called once");
        let outcome = converse(&socket, &mut self, request, on);
        drop(socket);
        self.wait_until_readable(&ended);
        self.child.wait().context("wait for CRIU")?;
        outcome
    }

    fn wait_until_readable(&mut self, fd: &OwnedFd) {
        let period = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        while let Ok(0) | Err(Errno::INTR) =
            poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&period))
        {
            // A process lets go of its root as it starts to exit.
            let root = self.init.map(|pid| std::fs::read_link(format!("/proc/{pid}/root")));
            if root.is_some_and(|root| root.is_err_and(|error| error.kind() == ErrorKind::NotFound))
            {
                // With its group, or a helper that it had stopped would stay for ever.
                let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.socket.is_some() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

fn converse(
    criu: &OwnedFd,
    worker: &mut Worker,
    mut request: Criu_req,
    mut on: impl FnMut(Moment) -> Result<()>,
) -> Result<Outcome> {
    let mut refusal = Ok(());
    let mut buffer = vec![0; 64 << 10];
    loop {
        let bytes = request.write_to_bytes().context("write to CRIU")?;
        let answer = send(criu, &bytes, SendFlags::NOSIGNAL)
            .inspect(|_| worker.wait_until_readable(criu))
            .and_then(|_| retry_on_intr(|| recv(criu, &mut buffer[..], RecvFlags::empty())));
        let Ok((length @ 1.., _)) = answer else {
            return refusal.map(|()| Err("Error: CRIU ended without an answer".into()));
        };
        let response = Criu_resp::parse_from_bytes(&buffer[..length]).context("understand CRIU")?;
        if response.type_() != Criu_req_type::NOTIFY {
            return refusal.map(|()| match response.success() {
                true => Ok(response.restore.pid()),
                false => Err(response.cr_errmsg().to_owned()),
            });
        }
        let result = match response.notify.script() {
            "setup-namespaces" => {
                on(Moment::NamespacesMade { pid: *worker.init.insert(response.notify.pid()) })
            }
            "post-setup-namespaces" => on(Moment::Mounted),
            "post-restore" => on(Moment::Rebuilt),
            "pre-resume" => on(Moment::AboutToResume),
            "post-dump" => on(Moment::Dumped),
            _ => Ok(()),
        };
        request = Criu_req::new();
        request.set_type(Criu_req_type::NOTIFY);
        request.set_notify_success(result.is_ok());
        refusal = refusal.and(result);
    }
}
