//! Sockets: their addresses, options and peers, and what is queued in them.

mod options;
mod tcp;
mod unix;

use std::{
    collections::HashMap,
    fs::{File, Metadata},
    io,
    os::unix::fs::MetadataExt,
};

use libc::*;
use rustix::{
    event::PollFlags,
    io::{Errno, ioctl_fionread},
    net::{RecvFlags, getpeername, getsockname, recvfrom},
};

use self::options::Options;
use crate::{
    Facts, content,
    files::Tree,
    system::{Table, readiness},
};

pub struct Sockets {
    init: i32,
    all: Vec<Socket>,
}

struct Socket {
    file: File,
    inode: u64,
    subject: String,
    /// How many descriptors are on their way through it.
    in_flight: String,
}

impl Sockets {
    pub fn new(init: i32) -> Self {
        Self { init, all: Vec::new() }
    }

    pub fn add(&mut self, file: File, metadata: &Metadata, info: &Table, subject: &str) {
        let (inode, in_flight) = (metadata.ino(), info.show(&["scm_fds"]));
        self.all.push(Socket { file, inode, subject: subject.to_owned(), in_flight });
    }

    pub fn describe(self, tree: &Tree, facts: &mut Facts) -> io::Result<()> {
        if self.all.is_empty() {
            return Ok(());
        }
        let names: HashMap<_, _> = self.all.iter().map(|it| (it.inode, &*it.subject)).collect();
        let (unix, mut connections) = (unix::survey(self.init)?, tcp::Connections::default());
        for Socket { file, inode, subject, in_flight } in &self.all {
            let kind = [SO_DOMAIN, SO_TYPE, SO_PROTOCOL].map(|it| file.number(SOL_SOCKET, it));
            let is_listening = file.number(SOL_SOCKET, SO_ACCEPTCONN) == Some(1);
            let mut parts = vec![format!("kind {kind:?}"), options::show(file), in_flight.clone()];
            let is_tcp = kind[1..] == [Some(SOCK_STREAM), Some(IPPROTO_TCP)];
            if is_tcp && tcp::leads_outside(file) {
                facts.state(format!("{subject} socket"), "a connection to the outside".to_owned());
                continue;
            }
            let mut ended = readiness(file, PollFlags::RDHUP)?;
            // A connection that is over comes back as one that both ends closed, however it ended.
            let is_over = (is_tcp || kind[0] == Some(AF_UNIX)) && ended.contains(PollFlags::HUP);
            ended.set(PollFlags::ERR, ended.contains(PollFlags::ERR) && !is_over);
            parts.push(format!("listening {is_listening}; {ended:?}"));
            if let Some(socket) = unix.get(inode) {
                parts.push(socket.show(&names, tree));
            } else if !is_over {
                let (own, peer) = (getsockname(file).ok(), getpeername(file).ok().flatten());
                // The kernel sets this by itself on a socket that is bound to one address.
                let only = file.number(IPPROTO_IPV6, IPV6_V6ONLY).filter(|_| is_listening);
                parts.push(format!("address {own:?}; peer {peer:?}; IPv6 only {only:?}"));
            }
            if is_tcp {
                parts.push(connections.add(file, subject, is_over)?);
            } else if is_over && kind[1] != Some(SOCK_STREAM) {
                // A peek would take the error of a reset.
                parts.push(format!("holds {:?} bytes", ioctl_fionread(file)));
            } else if !is_listening && kind[0] != Some(AF_NETLINK) {
                parts.push(queue(file, kind[1] == Some(SOCK_STREAM), kind[0] != Some(AF_UNIX))?);
            }
            facts.state(format!("{subject} socket"), parts.join("; "));
        }
        connections.describe(facts);
        Ok(())
    }
}

/// Peeks at each message in turn.
fn queue(socket: &File, is_stream: bool, with_senders: bool) -> io::Result<String> {
    // A read would take the error that is pending, which in a stream comes after the data.
    let end = is_stream.then(|| ioctl_fionread(socket).unwrap_or(0) as usize);
    let ready = readiness(socket, PollFlags::IN | PollFlags::RDHUP)?;
    let old_offset = socket.number(SOL_SOCKET, SO_PEEK_OFF);
    let Some(old_offset) = old_offset.filter(|_| is_stream || !ready.contains(PollFlags::ERR))
    else {
        return Ok(format!("{ready:?}"));
    };
    socket.set(SOL_SOCKET, SO_PEEK_OFF, 0)?;
    let (mut buffer, mut all, mut count) = (vec![0; 256 << 10], Vec::new(), 0);
    let peeked = loop {
        if end.is_some_and(|end| all.len() >= end) {
            break Ok(());
        }
        match recvfrom(socket, &mut buffer[..], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, ..)) | Err(Errno::AGAIN | Errno::NOTCONN | Errno::INVAL) => break Ok(()),
            Ok((length, _, sender)) => {
                if !is_stream {
                    count += 1;
                    all.extend(format!("{length} {:?}", sender.filter(|_| with_senders)).bytes());
                }
                all.extend(&buffer[..length]);
            }
            Err(error) => break Err(error),
        }
    };
    socket.set(SOL_SOCKET, SO_PEEK_OFF, old_offset)?;
    peeked?;
    Ok(format!("holds {count} messages, {}", content::of_bytes(&all)))
}
