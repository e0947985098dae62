//! Unread UDP datagrams, which CRIU drops. They are peeked at, and after a restore are sent again
//! from their first senders' addresses.

use std::{
    collections::HashMap,
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use libc::{IPPROTO_IPV6, IPPROTO_UDP, IPV6_CHECKSUM, SO_PEEK_OFF, SO_PROTOCOL, SOL_SOCKET};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketType, ipproto},
};
use serde::{Deserialize, Serialize};

use super::{
    Descriptor,
    descriptors::{Place, option, set_option},
};
use crate::{container::socket_inside, criu::describe_process};

const PATIENCE: Duration = Duration::from_secs(2);
const HEADER_BYTES: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct Datagrams(Vec<(Place, Queue)>);

/// Each datagram, and who sent it.
type Queue = Vec<(SocketAddr, Vec<u8>)>;

impl Datagrams {
    /// The inner error says why some could not be sent again.
    pub fn read(descriptors: &[Descriptor]) -> io::Result<Result<Self, String>> {
        let (mut queues, mut sharers) = (Vec::new(), HashMap::<_, u32>::new());
        for open in Descriptor::sockets(descriptors) {
            let socket = open.copy()?;
            let is_udp = option(&socket, SOL_SOCKET, SO_PROTOCOL) == Some([IPPROTO_UDP])
                && net::sockopt::socket_type(&socket)? == SocketType::DGRAM;
            if let Some(own) = net::getsockname(&socket).ok().and_then(plain).filter(|_| is_udp) {
                *sharers.entry(own).or_default() += 1;
                let peer = net::getpeername(&socket).ok().flatten().and_then(plain);
                queues.push((open, own, peer, peek(&socket)?));
            }
        }
        queues.retain(|(.., queue)| !queue.is_empty());
        for (open, own, peer, queue) in &queues {
            let would_arrive = |sender: SocketAddr| {
                sender.ip().is_loopback() && peer.is_none_or(|peer| peer == sender)
            };
            if sharers[own] > 1
                || own.ip().is_multicast()
                || !queue.iter().all(|it| would_arrive(it.0))
            {
                let process = describe_process(open.pid).unwrap_or_default();
                return Ok(Err(format!(
                    "{process} has unread datagrams that cannot be sent to {own} again"
                )));
            }
        }
        Ok(Ok(Self(queues.into_iter().map(|(open, .., queue)| (open.place, queue)).collect())))
    }

    /// Call once packets may flow.
    pub fn apply(&self, init: i32, descriptors: &[Descriptor]) -> io::Result<()> {
        let descriptors = Descriptor::by_place(descriptors);
        for (place, queue) in &self.0 {
            let socket = descriptors.get(place).ok_or(io::ErrorKind::NotFound)?.copy()?;
            let own = plain(net::getsockname(&socket)?).ok_or(io::ErrorKind::InvalidData)?;
            queue.iter().try_for_each(|(sender, data)| send(init, *sender, own, data))?;
            let start = Instant::now();
            while peek(&socket)? != *queue {
                if start.elapsed() > PATIENCE {
                    return Err(io::Error::other(format!("not all reached {own} again")));
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }
}

fn plain(address: SocketAddrAny) -> Option<SocketAddr> {
    let address = SocketAddr::try_from(address).ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// An empty datagram has no offset of its own to be found at, and is left out.
fn peek(socket: &File) -> io::Result<Queue> {
    let (mut queue, mut buffer) = (Queue::new(), vec![0; 64 << 10]);
    let [old_offset] = option(socket, SOL_SOCKET, SO_PEEK_OFF).unwrap_or([-1]);
    // A peek would take an error that is pending.
    if super::queues::has_error(socket)? {
        return Ok(queue);
    }
    set_option(socket, SOL_SOCKET, SO_PEEK_OFF, 0)?;
    let peeked = loop {
        match net::recvfrom(socket, &mut buffer[..], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _, Some(_))) => {}
            Ok((length, _, Some(sender))) => {
                queue.extend(plain(sender).map(|sender| (sender, buffer[..length].to_vec())))
            }
            Ok((.., None)) | Err(Errno::AGAIN) => break Ok(queue),
            Err(error) => break Err(error.into()),
        }
    };
    set_option(socket, SOL_SOCKET, SO_PEEK_OFF, old_offset).and(peeked)
}

/// Through a raw socket, since the sender's port may be taken.
fn send(init: i32, from: SocketAddr, to: SocketAddr, data: &[u8]) -> io::Result<()> {
    let (family, loopback) = match from {
        SocketAddr::V4(_) => (AddressFamily::INET, IpAddr::from(Ipv4Addr::LOCALHOST)),
        SocketAddr::V6(_) => (AddressFamily::INET6, Ipv6Addr::LOCALHOST.into()),
    };
    let raw = socket_inside(init, family, SocketType::RAW, Some(ipproto::UDP))?;
    if from.is_ipv6() {
        set_option(&raw, IPPROTO_IPV6, IPV6_CHECKSUM, 6)?;
    }
    net::bind(&raw, &SocketAddr::new(from.ip(), 0))?;
    let header =
        [from.port(), to.port(), (HEADER_BYTES + data.len()) as u16, 0].map(u16::to_be_bytes);
    let to = SocketAddr::new(if to.ip().is_unspecified() { loopback } else { to.ip() }, 0);
    net::sendto(&raw, &[header.as_flattened(), data].concat(), SendFlags::empty(), &to)?;
    Ok(())
}
