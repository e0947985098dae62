//! Makes the gateway's namespace, and joins a sandbox to it. It all goes when the process ends.

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket},
    os::fd::{AsFd, OwnedFd},
};

use nix::sys::socket::{setsockopt, sockopt};
use rustix::{
    net::{self, AddressFamily, SocketFlags, SocketType},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};
use turnpoint_bpf::{self as bpf, Hook};

use crate::{
    DNS_PORT, GATEWAY_ADDRESS, SANDBOX_ADDRESS,
    netlink::{LINK_NAME, Netlink},
    tap,
};

const THIS_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Wiring {
    pub(crate) listener: TcpListener,
    pub(crate) questions: UdpSocket,
    namespace: File,
    _steering: OwnedFd,
}

pub fn raise_loopback(namespace: &File) -> io::Result<()> {
    within(namespace, Netlink::open)?.raise_loopback()
}

/// In a microVM: gives the guest's link to the sandbox's namespace.
pub fn hand_over_link(sandbox: &File) -> io::Result<()> {
    Netlink::open()?.move_link(sandbox).and_then(|()| raise_in(sandbox))
}

impl Wiring {
    /// It starts no thread, so it may be called while a container is being made.
    pub fn to(sandbox: &File) -> io::Result<Self> {
        let wiring = Self::with_link(|netlink| netlink.add_link(sandbox))?;
        raise_in(sandbox).map(|()| wiring)
    }

    /// Its link is a tap device, which `user` may open in [`Self::namespace`].
    pub fn to_tap(user: u32) -> io::Result<Self> {
        Self::with_link(|netlink| tap::add(user).and_then(|()| netlink.adopt_link()))
    }

    pub fn namespace(&self) -> &File {
        &self.namespace
    }

    fn with_link(add_link: impl FnOnce(&Netlink) -> io::Result<()>) -> io::Result<Self> {
        let namespace = within(&File::open(THIS_NAMESPACE)?, || {
            // SAFETY: the descriptor table is not unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open(THIS_NAMESPACE)
        })?;
        let (listener, questions) = within(&namespace, || {
            let netlink = Netlink::open()?;
            add_link(&netlink)?;
            raise(&netlink, GATEWAY_ADDRESS)?;
            netlink.raise_loopback()?;
            netlink.take_every_address()?;
            // Or every address in the world would answer a ping.
            fs::write("/proc/sys/net/ipv4/icmp_echo_ignore_all", "1")?;
            Ok((bound(SocketType::STREAM)?, bound(SocketType::DGRAM)?))
        })?;
        net::listen(&listener, libc::SOMAXCONN)?;
        setsockopt(&questions, sockopt::Ipv4PacketInfo, &true)?;
        let _steering = steer(&namespace, &listener)?;
        Ok(Self { listener: listener.into(), questions: questions.into(), namespace, _steering })
    }

    /// For a connection to the sandbox.
    pub(crate) fn socket(&self) -> io::Result<OwnedFd> {
        within(&self.namespace, || socket(SocketType::STREAM))
    }
}

/// Sockets, and files in `/proc/sys/net`, belong to the namespace in which they were opened.
fn within<T>(namespace: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let enter = |it: &File| move_into_link_name_space(it.as_fd(), Some(LinkNameSpaceType::Network));
    let home = File::open(THIS_NAMESPACE)?;
    enter(namespace)?;
    let result = work();
    enter(&home).expect("a thread can go back to the namespace that it came from");
    result
}

fn raise_in(sandbox: &File) -> io::Result<()> {
    within(sandbox, || {
        let netlink = Netlink::open()?;
        raise(&netlink, SANDBOX_ADDRESS)?;
        netlink.route_all_through(GATEWAY_ADDRESS)
    })
}

fn raise(netlink: &Netlink, address: Ipv4Addr) -> io::Result<()> {
    // Its chatter would wake sleepers. A kernel without IPv6 has no such file.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{LINK_NAME}/disable_ipv6"), "1");
    netlink.raise_link(address)
}

fn socket(kind: SocketType) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::INET, kind, flags, None)?)
}

/// One that may answer as any address.
fn bound(kind: SocketType) -> io::Result<OwnedFd> {
    let socket = socket(kind)?;
    setsockopt(&socket, sockopt::IpTransparent, &true)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, DNS_PORT))?;
    Ok(socket)
}

/// Gives every new TCP connection in the namespace to `listener`, whatever its port.
fn steer(namespace: &File, listener: &OwnedFd) -> io::Result<OwnedFd> {
    use bpf::{
        EXIT, STACK, add, answer, call, copy, load, load_map, set, skip_if, skip_unless, store,
    };

    const PROTOCOL_OFFSET: i16 = 12;
    let (look_up, release, assign) = (call(1), call(86), call(124));
    let (map, context, socket) = (bpf::map_of(listener)?, 6, 7);
    let hand_over = [copy(socket, 0), copy(1, context), copy(2, socket), set(3, 0), assign];
    let hand_over = [&hand_over[..], &[copy(1, socket), release]].concat();
    let key = [copy(context, 1), copy(2, STACK), add(2, -4), store(2, 0)];
    let found = [look_up, skip_if(0, 0, hand_over.len() as i16)];
    let for_tcp = [&key[..], &load_map(1, &map), &found, &hand_over].concat();
    let start = [load(2, PROTOCOL_OFFSET), skip_unless(2, libc::IPPROTO_TCP, for_tcp.len() as i16)];
    Hook::SOCKET_LOOKUP.link(&[&start[..], &for_tcp, &[answer(true), EXIT]].concat(), namespace)
}
