//! Makes a command's streams, and forks.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::{
    io::ioctl_fionbio,
    pipe::{PipeFlags, pipe_with},
    process::Pid,
    pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt},
    termios::tcsetwinsize,
};
use turnpoint_wire::init::{Command, Program, TerminalSize};

use crate::{
    child,
    job::{Ends, Job, winsize},
    session::Session,
};

pub fn spawn(command: u64, spec: &Command, session_record: &[u8]) -> io::Result<Job> {
    let (ends, stdio) = match spec.terminal {
        Some(size) => terminal(size)?,
        None => pipes(spec.open_input)?,
    };
    for end in [&ends.input, &ends.stdout, &ends.stderr].into_iter().flatten() {
        ioctl_fionbio(end, true)?;
    }
    let session =
        matches!(spec.program, Program::InSession(_)).then(|| Session::new(spec)).transpose()?;
    // SAFETY: init has one thread, so the child may run any code.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => match Pid::from_raw(pid) {
            Some(pid) => Ok(Job::new(command, pid, ends, session)),
            None => child::run(spec, &stdio, session.as_ref().map(|it| (&it.file, session_record))),
        },
    }
}

fn pipes(open_input: bool) -> io::Result<(Ends, [OwnedFd; 3])> {
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (their_input, input) = match open_input {
        true => pipe().map(|(theirs, ours)| (theirs, Some(ours)))?,
        false => (File::open("/dev/null")?.into(), None),
    };
    let ((stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?);
    let ends = Ends { input, stdout: Some(stdout), stderr: Some(stderr), terminal: false };
    Ok((ends, [their_input, their_stdout, their_stderr]))
}

fn terminal(size: TerminalSize) -> io::Result<(Ends, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/pts/ptmx", flags.into(), rustix::fs::Mode::empty())?;
    unlockpt(&master)?;
    tcsetwinsize(&master, winsize(size))?;
    let theirs = ioctl_tiocgptpeer(&master, flags)?;
    let ends = Ends {
        input: Some(master.try_clone()?),
        stdout: Some(master),
        stderr: None,
        terminal: true,
    };
    Ok((ends, [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}
