//! What is on its way through TCP connections.
//!
//! The kernel moves bytes from sender to receiver even while both are frozen. So what counts is all
//! that a receiver has yet to read, whichever end has it.

use std::{
    collections::HashMap,
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use libc::*;
use rustix::net::{RecvFlags, getpeername, getsockname, recv};

use super::options::Options;
use crate::{Facts, content, system::ask};

const CLOSE: u8 = 7;
const LISTEN: u8 = 10;
/// The states in which an end has sent its last byte, and that is not acknowledged yet.
const ENDING: [u8; 3] = [4, 9, 11];
const RECEIVE_QUEUE: i32 = 1;
const SEND_QUEUE: i32 = 2;
const REPAIR_OFF_QUIETLY: i32 = -1;

#[derive(Default)]
pub struct Connections(HashMap<(SocketAddr, SocketAddr), End>);

struct End {
    /// `None` if nothing more can come to it.
    subject: Option<String>,
    /// Each queue's bytes, and the sequence number that follows them.
    received: (Vec<u8>, u32),
    sent: (Vec<u8>, u32),
}

impl Connections {
    /// Returns what there is to say of the socket by itself.
    pub fn add(&mut self, socket: &File, subject: &str, is_over: bool) -> io::Result<String> {
        let info = socket.words::<8>(IPPROTO_TCP, TCP_INFO).ok_or(io::ErrorKind::InvalidData)?;
        let state = info[0] as u8;
        if state == LISTEN {
            return Ok(format!("{} connections wait; backlog {}", info[6], info[7]));
        }
        let address = |any| {
            let address = SocketAddr::try_from(any).ok()?;
            Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
        };
        let own = getsockname(socket).ok().and_then(address);
        let peer = getpeername(socket).ok().flatten().and_then(address);
        let left = format!("{:?} bytes are left", ask(socket, FIONREAD));
        let Some(ends) = own.zip(peer).filter(|_| state != CLOSE) else { return Ok(left) };

        // Only in repair mode can a send queue be read. Leaving it clears `SO_REUSEADDR`.
        let reuse = socket.number(SOL_SOCKET, SO_REUSEADDR).unwrap_or(0);
        socket.set(IPPROTO_TCP, TCP_REPAIR, 1)?;
        let queues =
            [(SEND_QUEUE, TIOCOUTQ), (RECEIVE_QUEUE, FIONREAD)].map(|it| queue(socket, it));
        socket.set(IPPROTO_TCP, TCP_REPAIR, REPAIR_OFF_QUIETLY)?;
        socket.set(SOL_SOCKET, SO_REUSEADDR, reuse)?;
        let [sent, received] = queues;
        let mut end = End {
            subject: (!is_over).then(|| subject.to_owned()),
            received: received?,
            sent: sent?,
        };
        end.sent.1 = end.sent.1.wrapping_sub(ENDING.contains(&state).into());
        self.0.insert(ends, end);
        Ok(if is_over { left } else { "connected".into() })
    }

    pub fn describe(&self, facts: &mut Facts) {
        for (&(own, peer), End { subject, received: (received, next), .. }) in &self.0 {
            let Some(subject) = subject else { continue };
            let to_come = self.0.get(&(peer, own)).map(|End { sent: (sent, end), .. }| {
                let count = (end.wrapping_sub(*next) as i32).max(0) as usize;
                &sent[sent.len().saturating_sub(count)..]
            });
            let unread = [received, to_come.unwrap_or_default()].concat();
            facts.state(format!("{subject} unread"), content::of_bytes(&unread));
        }
    }
}

/// Such a connection is not covered: its other end goes on during a freeze, and is gone after a restore.
pub fn leads_outside(socket: &File) -> bool {
    let own = getsockname(socket).ok().and_then(|any| SocketAddr::try_from(any).ok());
    let Some(IpAddr::V4(own)) = own.map(|own| own.ip().to_canonical()) else { return false };
    // Unlike `getpeername`, this answers after a reset too. The address is a word of the answer.
    let peer = match socket.number(SOL_SOCKET, SO_DOMAIN) {
        Some(AF_INET) => socket.words::<4>(SOL_SOCKET, SO_PEERNAME).map(|words| words[1]),
        _ => socket.words::<7>(SOL_SOCKET, SO_PEERNAME).map(|words| words[5]),
    };
    let peer = peer.map(|word| Ipv4Addr::from(word.to_ne_bytes()));
    peer.is_some_and(|peer| !peer.is_loopback() && peer != own)
}

fn queue(socket: &File, (which, length): (i32, Ioctl)) -> io::Result<(Vec<u8>, u32)> {
    socket.set(IPPROTO_TCP, TCP_REPAIR_QUEUE, which)?;
    loop {
        let end = socket.number(IPPROTO_TCP, TCP_QUEUE_SEQ);
        let mut bytes = vec![0; ask(socket, length).unwrap_or(0) as usize];
        if !bytes.is_empty() {
            // A send queue starts with a whole packet, of which a part may be acknowledged.
            bytes.resize(bytes.len() + (128 << 10), 0);
            let (length, _) = recv(socket, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
            bytes.truncate(length);
        }
        if end == socket.number(IPPROTO_TCP, TCP_QUEUE_SEQ) {
            return Ok((bytes, end.unwrap_or(0) as u32));
        }
    }
}
