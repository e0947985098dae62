//! TCP connections whose other end was a restartable job's. They come back established, and a reader
//! would wait for ever.

use std::{
    collections::HashSet,
    io,
    net::{Shutdown, SocketAddr, TcpStream},
    os::fd::OwnedFd,
};

use libc::{IPPROTO_TCP, TCP_INFO};

use super::{Descriptor, descriptors::option};

const ESTABLISHED: u8 = 1;

#[derive(Default)]
pub struct Widows(Vec<TcpStream>);

impl Widows {
    /// Call while frozen.
    pub fn find(descriptors: &[Descriptor]) -> io::Result<Self> {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let (mut ends, mut established) = (HashSet::new(), Vec::new());
        for open in Descriptor::sockets(descriptors) {
            let socket = open.copy()?;
            let Some([state]) = option(&socket, IPPROTO_TCP, TCP_INFO) else { continue };
            let socket = TcpStream::from(OwnedFd::from(socket));
            let (Ok(own), Ok(peer)) = (socket.local_addr(), socket.peer_addr()) else { continue };
            ends.insert((plain(own), plain(peer)));
            if state as u8 == ESTABLISHED {
                established.push((open, (plain(peer), plain(own))));
            }
        }
        let widows = established.into_iter().filter(|(_, other_end)| !ends.contains(other_end));
        let copy = |(open, _): (&Descriptor, _)| Ok(OwnedFd::from(open.copy()?).into());
        widows.map(copy).collect::<io::Result<_>>().map(Self)
    }

    /// Each then reads what it holds and its end, as if the job had been killed.
    pub fn tell(self) {
        // It fails only on one that has found out by itself.
        self.0.into_iter().for_each(|socket| _ = socket.shutdown(Shutdown::Read));
    }
}
