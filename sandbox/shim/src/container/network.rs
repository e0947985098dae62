//! What the shim does inside a container's network namespace.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::Arc,
};

use rustix::{
    net::{AddressFamily, Protocol, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use turnpoint_gateway::{Gateway, Wiring};
use turnpoint_wire::shim::{Launch, Network};

use crate::{Context, Result};

/// Raises its loopback, and joins it to a gateway if it is to have one.
pub fn set_up(pid: i32, launch: &Launch) -> Result<Option<Wiring>> {
    let namespace =
        File::open(format!("/proc/{pid}/ns/net")).context("reach the sandbox's network")?;
    turnpoint_gateway::raise_loopback(&namespace).context("raise the sandbox's loopback")?;
    let wiring = launch.network.as_ref().map(|_| Wiring::to(&namespace)).transpose();
    wiring.context("give the sandbox a network, which takes veth and BPF socket maps in the kernel")
}

pub fn start_gateway(wiring: Wiring, network: &Network, directory: &Path) -> Result<Arc<Gateway>> {
    // Each connection takes six.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    if let Some(pod) = &network.pod {
        // Its threads start after this, and so are there too.
        let namespace = File::open(pod).context("find the container's network")?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("join the container's network")?;
    }
    Gateway::start(wiring, network, directory).context("start the gateway")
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
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    inside(pid, || Ok(socket_with(family, kind, flags, protocol)?))
}

pub fn inside<T>(pid: i32, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let enter = |namespace: &File| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
    };
    let ours = File::open("/proc/thread-self/ns/net")?;
    enter(&File::open(format!("/proc/{pid}/ns/net"))?)?;
    let done = work();
    enter(&ours)?;
    done
}
