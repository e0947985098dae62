//! What a forked child does to become its command.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    process,
};

use rustix::stdio;
use turnpoint_wire::init::{Command, Program};

use crate::{session, transfer, user};

pub const CANNOT_START: i32 = 126;
const NO_SUCH_PROGRAM: i32 = 127;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An exit code, and the words for standard error.
pub struct Failure(pub i32, pub String);

pub fn run(spec: &Command, streams: &[OwnedFd; 3], session: Option<(&File, &[u8])>) -> ! {
    let code = match become_command(spec, streams, session) {
        Ok(()) => 0,
        Err(Failure(code, words)) => {
            let _ = rustix::io::write(stdio::stderr(), format!("turnpoint: {words}\n").as_bytes());
            code
        }
    };
    // SAFETY: it ends the process, without running destructors on descriptors that are closed.
    unsafe { libc::_exit(code) }
}

fn become_command(
    spec: &Command,
    streams: &[OwnedFd; 3],
    session: Option<(&File, &[u8])>,
) -> Result<(), Failure> {
    let cannot =
        |what: String| move |cause: io::Error| Failure(CANNOT_START, format!("{what}: {cause}"));
    leave_init(streams, spec.terminal.is_some()).map_err(cannot("cannot set up streams".into()))?;

    let name = spec.user.as_deref().unwrap_or("0");
    let no_user = || cannot(format!("cannot run as {name:?}"));
    let user = user::find(name);
    // A transfer runs as root, and gives what it makes to the user.
    let owner = user.as_ref().ok().filter(|_| spec.user.is_some()).map(|user| (user.uid, user.gid));
    let mut command = match (&spec.program, session) {
        (Program::Upload { path, mode }, _) => {
            return alone(|| transfer::upload(path, *mode, owner));
        }
        (Program::Unpack { path }, _) => return alone(|| transfer::unpack(path, owner)),
        (Program::Pack { path }, _) => return alone(|| transfer::pack(path)),
        (Program::Download { path }, _) => return alone(|| transfer::download(path)),
        (Program::InSession(argv), Some((file, record))) => {
            session::shell(file, record, argv, spec)
                .map_err(cannot("cannot use a session".into()))?
        }
        (Program::Argv(argv) | Program::InSession(argv), _) => {
            let mut words = argv.iter().map(|word| OsStr::from_bytes(word));
            let mut command = process::Command::new(words.next().unwrap_or_default());
            command.args(words);
            command
        }
    };

    let user = user.map_err(no_user())?;
    // A program that opens /dev/stdout needs to own what is behind it.
    let own_streams = &streams[usize::from(!spec.open_input && spec.terminal.is_none())..];
    user::assume(&user, own_streams).map_err(no_user())?;
    let has_its_own = match &spec.directory {
        Some(directory) => directory.starts_with('/'),
        None => session.is_some_and(|(_, record)| !record.is_empty()),
    };
    for directory in spec.base_directory.iter().filter(|_| !has_its_own).chain(&spec.directory) {
        std::env::set_current_dir(directory)
            .map_err(cannot(format!("cannot enter {directory:?}")))?;
    }

    command.env_clear().env("PATH", PATH).env("HOME", &user.home);
    command.envs(user.name.iter().flat_map(|name| [("USER", name), ("LOGNAME", name)]));
    command.envs(spec.terminal.map(|_| ("TERM", "xterm-256color")));
    // A record has the image's variables, less any that were unset.
    let is_first = session.is_none_or(|(_, record)| record.is_empty());
    let given = spec
        .base_environment
        .iter()
        .filter(|_| is_first)
        .chain(&spec.environment)
        .chain(&spec.secrets.0);
    let cause = command.envs(given.cloned()).exec();
    let code = if cause.kind() == io::ErrorKind::NotFound { NO_SUCH_PROGRAM } else { CANNOT_START };
    Err(Failure(code, format!("cannot run {:?}: {cause}", command.get_program())))
}

fn leave_init([input, output, errors]: &[OwnedFd; 3], terminal: bool) -> io::Result<()> {
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    stdio::dup2_stderr(errors)?;
    rustix::process::setsid()?;
    if terminal {
        rustix::process::ioctl_tiocsctty(input)?;
    }
    // SAFETY: an all-zero set is empty, and the default action is valid for any signal.
    unsafe {
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
        // The raw call, since libc will not touch the two signals that it keeps for itself.
        for signal in 1..=libc::SIGRTMAX() {
            libc::syscall(libc::SYS_rt_sigaction, signal, [0usize; 4].as_ptr(), 0usize, 8usize);
        }
    }
    Ok(())
}

/// Runs work that has no `exec` to close init's descriptors for it.
fn alone(work: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    let first = stdio::stderr().as_raw_fd() + 1;
    // SAFETY: this process never returns to the code that owns them.
    unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) };
    work()
}
