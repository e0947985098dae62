//! Unix sockets' names and peers, from the kernel's `sock_diag`.

use std::{collections::HashMap, io};

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

use crate::{files::Tree, system::inside};

// From linux/unix_diag.h.
const BY_FAMILY: u32 = 20;
const SHOW_NAME_FILE_PEER_AND_QUEUES: u32 = 0x17;
const NAME: u16 = 0;
const FILE: u16 = 1;
const PEER: u16 = 2;
const QUEUES: u16 = 4;
const SHUTDOWN: u16 = 6;
const LISTEN: u8 = 10;

pub struct Socket {
    is_listening: bool,
    attributes: HashMap<u16, Vec<u8>>,
}

impl Socket {
    /// `names` are those of the sockets that processes have, by inode.
    pub fn show(&self, names: &HashMap<u64, &str>, tree: &Tree) -> String {
        let get = |kind| self.attributes.get(&kind).map_or(&[][..], Vec::as_slice);
        let peer = word(get(PEER), 0).and_then(|inode| names.get(&inode.into()));
        let mut text = format!("peer {peer:?}; shut down {:?}", get(SHUTDOWN));
        // One that was accepted only repeats its listener's name.
        if self.is_listening || peer.is_none() && self.attributes.contains_key(&NAME) {
            // A file is how a socket is reached, whatever name it was first bound by.
            text += &match word(get(FILE), 0) {
                Some(inode) => format!("; at {}", tree.named(inode.into()).unwrap_or_default()),
                None => format!("; name {}", get(NAME).escape_ascii()),
            };
        }
        if self.is_listening {
            let [waiting, backlog] = [0, 4].map(|at| word(get(QUEUES), at).unwrap_or(0));
            text += &format!("; {waiting} connections wait; backlog {backlog}");
        }
        text
    }
}

/// All those of a process's network namespace, by inode.
pub fn survey(pid: i32) -> io::Result<HashMap<u64, Socket>> {
    let kernel = inside(pid, "net", || {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        Ok(socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
    })?;
    let kind = BY_FAMILY | ((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u32) << 16;
    let request =
        [40, kind, 0, 0, libc::AF_UNIX as u32, !0, 0, SHOW_NAME_FILE_PEER_AND_QUEUES, !0, !0];
    send(&kernel, request.map(u32::to_ne_bytes).as_flattened(), SendFlags::empty())?;

    let (mut sockets, mut buffer) = (HashMap::new(), vec![0; 64 << 10]);
    loop {
        let (length, _) = recv(&kernel, &mut buffer[..], RecvFlags::empty())?;
        for message in records(&buffer[..length], |header| header) {
            match word(message, 4).map(|kind| kind & 0xffff) {
                Some(BY_FAMILY) => {}
                Some(kind) if kind == libc::NLMSG_DONE as u32 => return Ok(sockets),
                _ => return Err(io::Error::other("the kernel does not list Unix sockets")),
            }
            let attributes = records(&message[32..], |header| header & 0xffff)
                .map(|record| (u16::from_ne_bytes([record[2], record[3]]), record[4..].to_vec()));
            let socket =
                Socket { is_listening: message[18] == LISTEN, attributes: attributes.collect() };
            sockets.insert(word(message, 20).unwrap_or(0).into(), socket);
        }
    }
}

/// Splits netlink's messages or attributes, each of which has its length in its first word.
fn records(mut bytes: &[u8], length: fn(u32) -> u32) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..length(word(bytes, 0)?).max(4) as usize)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
