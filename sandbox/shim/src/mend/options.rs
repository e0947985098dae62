//! Options of sockets that CRIU drops, or leaves as it set them for its own work.

use std::io;

use libc::*;
use serde::{Deserialize, Serialize};

use super::{
    Descriptor,
    descriptors::{Place, option, set_option},
};

const KEPT: &[(i32, i32)] = &[
    (SOL_SOCKET, SO_REUSEADDR),
    (SOL_SOCKET, SO_REUSEPORT),
    (SOL_SOCKET, SO_RCVLOWAT),
    (SOL_SOCKET, SO_TIMESTAMP),
    (SOL_SOCKET, SO_TIMESTAMPNS),
    (SOL_SOCKET, SO_PEEK_OFF),
    (IPPROTO_IP, IP_PKTINFO),
    (IPPROTO_IP, IP_RECVERR),
    (IPPROTO_IP, IP_RECVTOS),
    (IPPROTO_IP, IP_RECVTTL),
    (IPPROTO_IP, IP_MTU_DISCOVER),
    (IPPROTO_IPV6, IPV6_RECVTCLASS),
    (IPPROTO_IPV6, IPV6_MTU_DISCOVER),
    (IPPROTO_UDP, UDP_SEGMENT),
    (IPPROTO_UDP, UDP_GRO),
    (IPPROTO_TCP, TCP_SYNCNT),
    (IPPROTO_IPV6, IPV6_RECVPKTINFO),
    (IPPROTO_IPV6, IPV6_RECVERR),
    (IPPROTO_TCP, TCP_NODELAY),
    (IPPROTO_TCP, TCP_DEFER_ACCEPT),
    (IPPROTO_TCP, TCP_USER_TIMEOUT),
    (IPPROTO_TCP, TCP_NOTSENT_LOWAT),
    (IPPROTO_TCP, TCP_FASTOPEN),
];

/// Each socket's, as a level, a name and a value.
#[derive(Default, Serialize, Deserialize)]
pub struct Options(Vec<(Place, Vec<[i32; 3]>)>);

impl Options {
    pub fn read(descriptors: &[Descriptor]) -> io::Result<Self> {
        let read = |open: &Descriptor| {
            let socket = open.copy()?;
            let value = |(level, name)| option(&socket, level, name).map(|[it]| [level, name, it]);
            Ok((open.place, KEPT.iter().copied().filter_map(value).collect()))
        };
        Descriptor::sockets(descriptors).map(read).collect::<io::Result<_>>().map(Self)
    }

    pub fn apply(&self, descriptors: &[Descriptor]) -> io::Result<()> {
        let descriptors = Descriptor::by_place(descriptors);
        for (place, options) in &self.0 {
            let socket = descriptors.get(place).ok_or(io::ErrorKind::NotFound)?.copy()?;
            for &[level, name, value] in options {
                if option(&socket, level, name) != Some([value]) {
                    set_option(&socket, level, name, value)?;
                }
            }
        }
        Ok(())
    }
}
