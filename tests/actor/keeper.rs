//! Processes that outlive a command: keepers, which sleep until they are given a step, and racers,
//! which take steps of their own across a cut.

use std::{
    fs::{self, File},
    io::{self, Read, Result},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::Mutex,
    time::{Duration, Instant},
};

use libc::*;
use rustix::event::epoll;

use crate::{call, channels, process, state::*};

/// Every keeper has a page here, for others to write to.
pub const NOTE_ADDRESS: usize = 0x7000_0000;
const KEEPERS: usize = 3;
const RACING: [&str; 14] = [
    "create",
    "replace",
    "append",
    "write-unseen",
    "rename",
    "unlink",
    "mkdir",
    "chmod",
    "scratch-file",
    "open-unnamed",
    "put",
    "get",
    "store",
    "remember",
];

/// The descriptors through which a keeper is asked, which its children must not have.
static LINES: Mutex<Vec<i32>> = Mutex::new(Vec::new());

pub const VERBS: &[(&str, Action)] = &[
    ("start", |it, a, b| start(it, a % KEEPERS, b)),
    ("kill", |_, a, _| end(choose(named("keeper").into_iter().chain(named("child")), a)?)),
    ("give", |it, a, b| ask(a % KEEPERS, "", Some(it.file(b)?.as_fd())).map(drop)),
    ("take", |it, a, b| {
        it.hold(ask(a % KEEPERS, &b.to_string(), None)?.ok_or(io::ErrorKind::NotFound)?)
    }),
    ("race", race),
    ("calm", |_, _, _| named("racer").into_iter().try_for_each(end)),
];

pub fn named(start: &str) -> Vec<usize> {
    let pids = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| stat(pid).contains(&format!("({start}")) && !has_ended(pid)).collect()
}

fn stat(pid: usize) -> String {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default()
}

fn has_ended(pid: usize) -> bool {
    let stat = stat(pid);
    stat.is_empty() || stat.contains(") Z ")
}

/// It is stopped first, since a `write` that is killed can set an mtime that btrfs never stores.
fn end(pid: usize) -> Result<()> {
    call!(SYS_kill, pid, SIGSTOP)?;
    while !has_ended(pid) && !stat(pid).contains(") T ") {
        std::thread::sleep(Duration::from_micros(200));
    }
    call!(SYS_kill, pid, SIGKILL)?;
    while !has_ended(pid) {
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

/// `order` is a step, or the number of a descriptor to send back, or empty.
pub fn ask(number: usize, order: &str, gift: Option<BorrowedFd>) -> Result<Option<OwnedFd>> {
    let pid = choose(named("keeper"), number)?;
    call!(SYS_kill, pid, SIGCONT)?;
    let name = fs::read_to_string(format!("/proc/{pid}/comm"))?;
    let line = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name.trim())?)?;
    channels::send(&line, format!("{order}\n").as_bytes(), gift)?;
    let (answer, descriptor) = channels::receive(&line)?;
    if answer == "y" { Ok(descriptor) } else { Err(io::ErrorKind::Other.into()) }
}

/// Call in a new child.
pub fn leave(name: &str) -> Result<()> {
    LINES.lock().unwrap().drain(..).for_each(|line| _ = call!(SYS_close, line));
    fs::write("/proc/self/comm", name)
}

/// Runs `work` in a grandchild, and returns once that has its name.
fn detach(name: &str, keeps_output: bool, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (mut started, starting) = io::pipe()?;
    let grandchild = || {
        leave(name)?;
        let null = open_file("/dev/null", 0)?;
        for stream in if keeps_output { 0..1 } else { 0..3 } {
            call!(SYS_dup2, null.as_raw_fd(), stream)?;
        }
        drop((null, starting));
        call!(SYS_close, started.as_raw_fd()).and_then(|_| work())
    };
    reap(in_child(|| in_child(grandchild).map(drop))?)?;
    started.read_to_end(&mut Vec::new()).map(drop)
}

fn start(state: &mut State, number: usize, style: usize) -> Result<()> {
    let name = format!("keeper-{number}");
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    process::handle_signals();
    detach(&name, style.is_multiple_of(7), || {
        (!style.is_multiple_of(5)).then(rustix::process::setsid).transpose()?;
        call!(SYS_mmap, NOTE_ADDRESS, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1i32)?;
        let set = epoll::create(epoll::CreateFlags::empty())?;
        epoll::add(&set, &listener, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        loop {
            if wait(&listener, &set, style).is_ok() {
                let (line, _) = listener.accept()?;
                *LINES.lock().unwrap() =
                    vec![listener.as_raw_fd(), set.as_raw_fd(), line.as_raw_fd()];
                let _ = answer(state, &line);
            }
        }
    })
}

/// A freeze does something else to each of these.
fn wait(listener: &UnixListener, set: &OwnedFd, style: usize) -> Result<usize> {
    let (number, mut event, mut timeout) = (listener.as_raw_fd(), [0u64; 2], [9999, 0usize]);
    let (mut polled, mut selected) = ([number, POLLIN.into()], 1u128 << number);
    match style % 6 {
        0 => call!(SYS_poll, &raw mut polled, 1, -1i32),
        1 => call!(SYS_epoll_wait, set.as_raw_fd(), &raw mut event, 1, -1i32),
        2 => call!(SYS_epoll_wait, set.as_raw_fd(), &raw mut event, 1, 9_999_000),
        3 => call!(SYS_select, number + 1, &raw mut selected, 0, 0, &raw mut timeout),
        _ => Ok(1),
    }
}

fn answer(state: &mut State, line: &UnixStream) -> Result<()> {
    let (order, gift) = channels::receive(line)?;
    state.files.iter().for_each(attend);
    let (mut sent, order) = (None, order.trim_end());
    let outcome = match (gift, order.parse()) {
        (Some(gift), _) => state.hold(gift),
        (_, Ok(number)) => state.file(number).map(|file| sent = Some(file.as_fd())),
        _ => crate::take(state, order),
    };
    channels::send(line, if outcome.is_ok() { b"y" } else { b"n" }, sent)
}

/// Takes what no checkpoint could hold: connections that wait, and inotify's events.
fn attend(mut file: &File) {
    while rustix::net::accept(file).is_ok() {}
    let link = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    if link.is_ok_and(|link| link.ends_with("anon_inode:inotify")) {
        while file.read(&mut [0; 4096]).is_ok() {}
    }
}

/// Some racers end at about the time of the cut, and the rest when they are calmed.
fn race(state: &mut State, seed: usize, style: usize) -> Result<()> {
    let life =
        Duration::from_millis(if style.is_multiple_of(4) { 1 + seed as u64 % 40 } else { 9999 });
    detach("racer", false, || {
        let (start, mut seed) = (Instant::now(), seed);
        let mut draw = || {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % 1000
        };
        // Most keep to a few verbs, so that the rarer ones race too.
        let verbs = [(); 3].map(|()| one_of(RACING, draw()));
        while start.elapsed() < life {
            let _ = crate::take(state, &format!("{}.{}.{}", one_of(verbs, draw()), draw(), draw()));
            std::thread::sleep(Duration::from_micros(one_of([0, 100, 1000, 3000], style / 4)));
        }
        Ok(())
    })
}
