//! What the shim does inside a container's network namespace.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use rustix::{
    net::{AddressFamily, Protocol, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use crate::{Context, Result};

pub fn raise_loopback(pid: i32) -> Result<()> {
    let socket = socket_inside(pid, AddressFamily::INET, SocketType::STREAM, None)
        .context("reach the sandbox's network")?;
    // SAFETY: an `ifreq` is plain data.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK) as i16;
    // SAFETY: this ioctl reads one `ifreq`.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).context("raise the sandbox's loopback"),
    }
}

/// The stream does not block.
pub fn connect_to_init(pid: i32) -> io::Result<UnixStream> {
    let socket = socket_inside(pid, AddressFamily::UNIX, SocketType::STREAM, None)?;
    connect(&socket, &SocketAddrUnix::new_abstract_name(turnpoint_wire::init::SOCKET_NAME)?)?;
    Ok(socket.into())
}

/// A socket stays in the namespace in which it was made.
pub fn socket_inside(
    pid: i32,
    family: AddressFamily,
    kind: SocketType,
    protocol: Option<Protocol>,
) -> io::Result<OwnedFd> {
    let enter = |namespace: &File| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
    };
    let ours = File::open("/proc/thread-self/ns/net")?;
    enter(&File::open(format!("/proc/{pid}/ns/net"))?)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(family, kind, flags, protocol);
    enter(&ours)?;
    Ok(socket?)
}
