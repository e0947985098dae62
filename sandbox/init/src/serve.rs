//! The event loop.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::net::{UnixListener, UnixStream},
    },
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    process::{DumpableBehavior, WaitOptions, set_dumpable_behavior, wait},
};
use turnpoint_wire::{
    frame,
    init::{FromInit, Stream, ToInit, VERSION},
};

use crate::{child::CANNOT_START, job::Job, spawn::spawn, wipe};

pub struct Init {
    /// Readable when a child has exited.
    children: File,
    jobs: BTreeMap<u64, Job>,
}

enum Ready {
    Shim,
    Listener,
    Children,
    Input(u64),
    Output(u64, Stream),
}

impl Init {
    pub fn new() -> io::Result<Self> {
        Ok(Self { children: child_signals()?, jobs: BTreeMap::new() })
    }

    pub fn run(mut self, listener: &UnixListener) -> ! {
        loop {
            if let Ok((peer, _)) = listener.accept()
                && is_outside(&peer)
            {
                let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
                // The shim is gone or will come back; either way there is nobody to tell.
                let _ = self.converse(&peer, Some(listener));
                wipe::vector_registers();
                // CRIU cannot dump a restored tree whose root is not dumpable.
                let _ = set_dumpable_behavior(DumpableBehavior::Dumpable);
            }
        }
    }

    /// Serves one connection, until the shim parks it.
    pub fn converse(
        &mut self,
        shim: &UnixStream,
        listener: Option<&UnixListener>,
    ) -> io::Result<()> {
        self.jobs.values_mut().for_each(|job| job.paused = false);
        let mut news = vec![FromInit::Hello { version: VERSION }];
        let mut parked = false;
        loop {
            self.jobs.retain(|&command, job| {
                news.extend(job.is_closed().then_some(FromInit::Closed { command }));
                !job.is_closed()
            });
            news.drain(..).try_for_each(|message| frame::write(shim, &message))?;
            if parked {
                return Ok(());
            }
            for ready in self.wait(shim, listener)? {
                match ready {
                    Ready::Shim => parked = self.obey(frame::read(shim)?, &mut news),
                    Ready::Listener => drop(listener.map(UnixListener::accept)),
                    Ready::Children => self.reap(&mut news),
                    Ready::Input(command) => self.with(command, |job| job.feed(&mut news)),
                    Ready::Output(command, stream) => self.with(command, |job| {
                        job.read(stream, &mut news);
                    }),
                }
            }
        }
    }

    fn wait(&self, shim: &UnixStream, listener: Option<&UnixListener>) -> io::Result<Vec<Ready>> {
        let mut watched = vec![(Ready::Children, PollFd::new(&self.children, PollFlags::IN))];
        watched.extend(listener.map(|it| (Ready::Listener, PollFd::new(it, PollFlags::IN))));
        for (&command, job) in &self.jobs {
            let input = job.waiting_input().map(|fd| PollFd::new(fd, PollFlags::OUT));
            watched.extend(input.map(|fd| (Ready::Input(command), fd)));
            for (stream, fd) in job.outputs().filter(|_| !job.paused) {
                watched.push((Ready::Output(command, stream), PollFd::new(fd, PollFlags::IN)));
            }
        }
        watched.push((Ready::Shim, PollFd::new(shim, PollFlags::IN)));
        let (events, mut fds): (Vec<_>, Vec<_>) = watched.into_iter().unzip();
        retry_on_intr(|| poll(&mut fds, None))?;
        let ready = events.into_iter().zip(fds).filter(|(_, fd)| !fd.revents().is_empty());
        Ok(ready.map(|(event, _)| event).collect())
    }

    /// Returns whether to park.
    fn obey(&mut self, order: ToInit, news: &mut Vec<FromInit>) -> bool {
        match order {
            ToInit::Start { command, spec, session_record } => {
                match spawn(command, &spec, &session_record) {
                    Ok(job) => drop(self.jobs.insert(command, job)),
                    Err(error) => news.extend(never_started(command, &error)),
                }
            }
            ToInit::Input { command, token, data, close } => match self.jobs.get_mut(&command) {
                Some(job) => job.queue_input(token, data.into_vec(), close, news),
                None => news.push(FromInit::InputTaken { token, accepted: false }),
            },
            ToInit::Signal { command, signal } => self.with(command, |job| job.signal(signal)),
            ToInit::Resize { command, size } => self.with(command, |job| job.resize(size)),
            ToInit::Pause { command, paused } => self.with(command, |job| job.paused = paused),
            ToInit::Ask { command } => {
                news.extend(
                    (!self.jobs.contains_key(&command)).then_some(FromInit::Closed { command }),
                );
            }
            ToInit::Park => {
                self.reap(news);
                self.jobs.values_mut().for_each(|job| job.drain(news));
                return true;
            }
        }
        false
    }

    fn with(&mut self, command: u64, act: impl FnOnce(&mut Job)) {
        if let Some(job) = self.jobs.get_mut(&command) {
            act(job);
        }
    }

    fn reap(&mut self, news: &mut Vec<FromInit>) {
        let _ = self.children.read(&mut [0; 8 * size_of::<libc::signalfd_siginfo>()]);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(job) = self.jobs.values_mut().find(|job| job.runs_as(pid)) {
                job.exited(status, news);
            }
        }
    }
}

fn never_started(command: u64, error: &io::Error) -> [FromInit; 3] {
    let data = format!("turnpoint: cannot start a process: {error}\n").into_bytes().into();
    [
        FromInit::Output { command, stream: Stream::Stderr, data },
        FromInit::Exited { command, code: CANNOT_START, signal: None, session_record: None },
        FromInit::Closed { command },
    ]
}

/// A peer has no pid here only if it is outside the sandbox's pid namespace.
fn is_outside(peer: &UnixStream) -> bool {
    let mut credentials = libc::ucred { pid: -1, uid: 0, gid: 0 };
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    let value = (&raw mut credentials).cast();
    // SAFETY: `value` points to `length` writable bytes.
    unsafe {
        libc::getsockopt(peer.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut length)
    };
    credentials.pid == 0
}

fn child_signals() -> io::Result<File> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before the others read it, and the descriptor that
    // `signalfd` returns has no other owner.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), std::ptr::null_mut());
        match libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd)),
        }
    }
}
