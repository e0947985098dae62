//! TCP connections whose other end was a restartable job's, or was outside. They come back
//! established, and a reader would wait for ever.

use std::{
    collections::HashSet,
    io,
    net::{Shutdown, SocketAddr, TcpStream},
    os::fd::OwnedFd,
    time::Duration,
};

use libc::{IPPROTO_TCP, TCP_INFO, TCP_REPAIR};
use rustix::net::sockopt;

use super::{
    Descriptor,
    descriptors::{option, set_option},
};

const ESTABLISHED: u8 = 1;
/// `FIN_WAIT2`: it has sent all that it had, and may be waiting for an answer.
const AWAITING_END: u8 = 5;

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
            if [ESTABLISHED, AWAITING_END].contains(&(state as u8)) {
                established.push((open, (plain(peer), plain(own))));
            }
        }
        let widows = established.into_iter().filter(|(_, other_end)| !ends.contains(other_end));
        let copy = |(open, _): (&Descriptor, _)| Ok(OwnedFd::from(open.copy()?).into());
        widows.map(copy).collect::<io::Result<_>>().map(Self)
    }

    /// Where nothing was left out of the image, one whose other end is inside has lost nothing.
    pub fn only_to_the_outside(mut self) -> Self {
        self.0.retain(|socket| is_inside(socket).is_ok_and(|is_inside| !is_inside));
        self
    }

    /// Each then reads what it holds. One to a job reads its end, as if the job had been killed. One
    /// to the outside is reset, so that half a download does not look whole.
    pub fn tell(self) {
        for socket in self.0 {
            // These fail only on one that has found out by itself.
            let Ok(is_inside) = is_inside(&socket) else { continue };
            let _ = if is_inside { socket.shutdown(Shutdown::Read) } else { probe(&socket) };
        }
    }
}

fn is_inside(socket: &TcpStream) -> io::Result<bool> {
    let (own, peer) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
    Ok(peer.to_canonical().is_loopback() || peer == own)
}

/// Has it send a keep-alive now, which a gateway that does not know it answers with a reset.
fn probe(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    // Leaving repair mode does it at once, but only for one that is established.
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(1))?;
    [1, 0].into_iter().try_for_each(|on| set_option(socket, IPPROTO_TCP, TCP_REPAIR, on))
}
