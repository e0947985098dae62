//! What a passing command can do to a keeper without asking it.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{Read, Result, Write},
    net::{TcpStream, UdpSocket},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{FileExt, FileTypeExt, PermissionsExt},
            net::UnixDatagram,
        },
    },
};

use libc::*;
use rustix::termios;

use crate::{call, channels::address, keeper, state::*};

pub const VERBS: &[(&str, Action)] = &[
    ("signal", |_, a, b| {
        let signal = one_of([SIGUSR1, SIGUSR2, SIGRTMIN(), SIGSTOP, SIGCONT, SIGCONT, SIGWINCH], b);
        call!(SYS_kill, target(a)?, signal).map(drop)
    }),
    ("poke", |_, a, b| {
        let (byte, theirs) = (b as u8, [keeper::NOTE_ADDRESS + b, 1]);
        let ours = [(&raw const byte).addr(), 1];
        call!(SYS_process_vm_writev, target(a)?, ours.as_ptr(), 1, theirs.as_ptr(), 1).map(drop)
    }),
    ("poke-by-file", |_, a, b| {
        let memory = open_file(format!("/proc/{}/mem", target(a)?), 0)?;
        memory.write_all_at(&[b as u8], (keeper::NOTE_ADDRESS + b) as u64)
    }),
    ("trace", |_, a, b| {
        let pid = target(a)?;
        call!(SYS_ptrace, PTRACE_SEIZE, pid)?;
        call!(SYS_ptrace, PTRACE_INTERRUPT, pid)?;
        call!(SYS_wait4, pid, 0, __WALL)?;
        call!(SYS_ptrace, PTRACE_POKEDATA, pid, keeper::NOTE_ADDRESS, b)?;
        call!(SYS_ptrace, PTRACE_DETACH, pid).map(drop)
    }),
    ("limit", |_, a, b| {
        let limits = [(1 << 30) + b, usize::MAX];
        call!(SYS_prlimit64, target(a)?, RLIMIT_FSIZE, limits.as_ptr()).map(drop)
    }),
    ("renice", |_, a, b| call!(SYS_setpriority, PRIO_PROCESS, target(a)?, b % 4).map(drop)),
    ("ionice", |_, a, b| call!(SYS_ioprio_set, 1, target(a)?, 2 << 13 | (b % 8)).map(drop)),
    ("policy", |_, a, b| {
        let policy = one_of([SCHED_OTHER, SCHED_BATCH], b);
        call!(SYS_sched_setscheduler, target(a)?, policy, [0i32].as_ptr()).map(drop)
    }),
    ("pin", |_, a, b| {
        let processors = one_of([1, usize::MAX], b);
        call!(SYS_sched_setaffinity, target(a)?, 8, &raw const processors).map(drop)
    }),
    ("set-by-file", |_, a, b| {
        let name = one_of(["oom_score_adj", "coredump_filter"], b);
        fs::write(format!("/proc/{}/{name}", target(a)?), (b % 64).to_string())
    }),
    ("feed", |_, a, b| theirs(a, |_| true)?.write(&data(b)).map(drop)),
    ("steal", |_, a, b| theirs(a, |_| true)?.read(&mut vec![0; 1 + b % 9]).map(drop)),
    ("swap-content", |_, a, b| {
        let (mut pipe, mut bytes) = (theirs(a, |it| it.file_type().is_fifo())?, vec![0; 1 << 16]);
        let length = pipe.read(&mut bytes)?;
        pipe.write_all(&vec![b as u8; length])
    }),
    ("chmod-theirs", |_, a, b| {
        theirs(a, |_| true)?.set_permissions(Permissions::from_mode(0o600 + b as u32 % 8))
    }),
    ("resize-pipe", |_, a, b| {
        let pipe = theirs(a, |it| it.file_type().is_fifo())?;
        Ok(rustix::pipe::fcntl_setpipe_size(pipe, 16384 << (b % 4)).map(drop)?)
    }),
    ("seal", |_, a, _| {
        Ok(rustix::fs::fcntl_add_seals(
            theirs(a, Metadata::is_file)?,
            rustix::fs::SealFlags::SHRINK,
        )?)
    }),
    ("stty", |_, a, b| set_terminal(&open_file(format!("/dev/pts/{}", a % 2), 0)?, b)),
    ("send-udp", |_, a, b| {
        UdpSocket::bind((address(a).0, 0))?.send_to(&data(b), address(a)).map(drop)
    }),
    ("send-unix", |_, a, b| {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to(&data(b), choose(entries(|it| it.file_type().is_socket()), a)?).map(drop)
    }),
    ("connect", |_, a, b| TcpStream::connect(address(a))?.write_all(&data(b))),
];

fn target(number: usize) -> Result<usize> {
    choose(keeper::named("keeper").into_iter().chain(keeper::named("child")), number)
}

/// Opens anew what a keeper has open.
fn theirs(number: usize, is_wanted: fn(&Metadata) -> bool) -> Result<File> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(format!("/proc/{}/fd", target(number)?))? {
        let (path, is_own) = (entry?.path(), |name: std::path::PathBuf| name.ends_with("null"));
        let file = fs::metadata(&path)?;
        if is_wanted(&file) && !file.file_type().is_socket() && !is_own(fs::read_link(&path)?) {
            paths.push(path);
        }
    }
    open_file(choose(paths, number / 3)?, 0)
}

fn set_terminal(terminal: &File, number: usize) -> Result<()> {
    let mut settings = termios::tcgetattr(terminal)?;
    settings.local_modes.toggle(termios::LocalModes::ECHO);
    let size = termios::Winsize { ws_row: number as u16, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    match number % 6 {
        0 => termios::tcsetattr(terminal, termios::OptionalActions::Now, &settings)?,
        1 => termios::tcsetwinsize(terminal, size)?,
        2 => termios::tcflow(terminal, termios::Action::OOff)?,
        3 => termios::tcflow(terminal, termios::Action::OOn)?,
        4 => termios::tcflush(terminal, termios::QueueSelector::IOFlush)?,
        _ => call!(SYS_ioctl, terminal.as_raw_fd(), TIOCEXCL).map(drop)?,
    }
    Ok(())
}
