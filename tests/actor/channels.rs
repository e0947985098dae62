//! Pipes, sockets, terminals, and descriptors that stand for events.

use std::{
    io::{self, IoSlice, IoSliceMut, Result},
    mem::MaybeUninit,
    net::{TcpListener, TcpStream, UdpSocket},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::{UnixDatagram, UnixListener},
    },
};

use rustix::{
    event::{EventfdFlags, epoll, eventfd},
    fs::inotify,
    net::{self, AddressFamily, RecvAncillaryMessage, SendAncillaryMessage, SocketType},
    pty,
};

use crate::{call, state::*};

pub const VERBS: &[(&str, Action)] = &[
    ("pipe", |it, _, _| io::pipe().and_then(|(from, to)| it.hold(from).and(it.hold(to)))),
    ("socket-pair", |it, a, _| {
        let kind = one_of([SocketType::STREAM, SocketType::DGRAM, SocketType::SEQPACKET], a);
        let (one, other) =
            net::socketpair(AddressFamily::UNIX, kind, net::SocketFlags::empty(), None)?;
        it.hold(one).and(it.hold(other))
    }),
    ("unix-listen", |it, a, _| it.hold(UnixListener::bind(place(a)?)?)),
    ("unix-bind", |it, a, _| it.hold(UnixDatagram::bind(place(a)?)?)),
    ("tcp-listen", |it, a, _| it.hold(TcpListener::bind(address(a))?)),
    ("tcp-pair", |it, a, b| {
        let listener = TcpListener::bind((address(a).0, 0))?;
        let client = TcpStream::connect(listener.local_addr()?)?;
        client.set_nodelay(b.is_multiple_of(2))?;
        it.hold(client).and(it.hold(listener.accept()?.0))
    }),
    ("udp", |it, a, _| it.hold(UdpSocket::bind(address(a))?)),
    ("shut-down", |it, a, _| Ok(net::shutdown(it.file(a)?, net::Shutdown::Write)?)),
    ("send-descriptor", |it, a, b| {
        let is_plain = |file: &&std::fs::File| file.metadata().is_ok_and(|it| it.is_file());
        send(it.file(a)?, b"x", Some(choose(it.files.iter().filter(is_plain), b)?.as_fd()))
    }),
    ("receive-descriptor", |it, a, _| {
        let (_, received) = receive(it.file(a)?)?;
        received.map_or(Ok(()), |file| it.hold(file))
    }),
    ("terminal", |it, _, _| {
        let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        it.hold(pty::ioctl_tiocgptpeer(&master, flags)?).and(it.hold(master))
    }),
    ("eventfd", |it, a, _| it.hold(eventfd(a as u32, EventfdFlags::empty())?)),
    ("epoll", |it, a, b| {
        let (set, data) = (epoll::create(epoll::CreateFlags::empty())?, b as u64);
        epoll::add(&set, it.file(a)?, epoll::EventData::new_u64(data), epoll::EventFlags::IN)?;
        it.hold(set)
    }),
    ("timerfd", |it, a, _| {
        let (timer, times) =
            (own(call!(SYS_timerfd_create, libc::CLOCK_MONOTONIC)?), [a, 0, 9999, 0]);
        call!(SYS_timerfd_settime, timer.as_raw_fd(), 0, times.as_ptr())?;
        it.hold(timer)
    }),
    ("signalfd", |it, _, _| {
        let signals = 1u64 << (libc::SIGUSR1 - 1);
        it.hold(own(call!(SYS_signalfd4, -1i32, &raw const signals, 8)?))
    }),
    ("watch", |it, a, b| {
        let watcher = inotify::init(inotify::CreateFlags::empty())?;
        // Until an event is read only files are saved, so most wait for one that is rare.
        let events = match b % 8 {
            0 => inotify::WatchFlags::ACCESS,
            _ => inotify::WatchFlags::MOVE_SELF,
        };
        inotify::add_watch(&watcher, regular(a)?, events)?;
        it.hold(watcher)
    }),
];

pub fn address(number: usize) -> (&'static str, u16) {
    (one_of(["127.0.0.1", "::1"], number), 7000)
}

pub fn send(socket: impl AsFd, bytes: &[u8], descriptor: Option<BorrowedFd>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); 64];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, net::SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive(socket: impl AsFd) -> Result<(String, Option<OwnedFd>)> {
    let (mut space, mut bytes) = ([MaybeUninit::uninit(); 64], [0; 64]);
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let length = net::recvmsg(socket, parts, &mut control, net::RecvFlags::empty())?.bytes;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut all) => all.next(),
        _ => None,
    });
    Ok((String::from_utf8_lossy(&bytes[..length]).into(), descriptor))
}
