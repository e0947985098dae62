//! What CRIU would leave out of a successful dump, and that cannot be put back.

use std::{
    fs::{self, File},
    io,
};

use libc::{IPPROTO_TCP, TCP_INFO};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::ioctl_fionread,
};

use super::{Descriptor, descriptors::option};
use crate::criu::describe_process;

/// Says what would be lost, if anything would.
pub fn unsaveable(init: i32, descriptors: &[Descriptor]) -> io::Result<Option<String>> {
    for descriptor in descriptors {
        if let Some(what) = obstacle(descriptor)? {
            let process = describe_process(descriptor.pid).unwrap_or_default();
            return Ok(Some(format!("{process} has {what}")));
        }
    }
    // The listing walks every connection on the host, so it is read only when it may matter.
    let summary = fs::read_to_string(format!("/proc/{init}/net/sockstat"))?;
    if summary.contains(" orphan 0 ") {
        return Ok(None);
    }
    for table in ["tcp", "tcp6"] {
        let listing = fs::read_to_string(format!("/proc/{init}/net/{table}")).unwrap_or_default();
        if let Some((port, bytes)) = listing.lines().find_map(undelivered) {
            return Ok(Some(format!(
                "a closed connection from TCP port {port} has {bytes} bytes that its peer has not \
                 taken yet"
            )));
        }
    }
    Ok(None)
}

fn obstacle(open: &Descriptor) -> io::Result<Option<String>> {
    const TCP_LISTEN: u8 = 10;
    if open.is("anon_inode:inotify") && ioctl_fionread(open.copy()?)? > 0 {
        return Ok(Some("inotify events that it has not read yet".into()));
    }
    if open.is("anon_inode:[eventfd]") {
        let count = open.info("eventfd-count:")?.unwrap_or_default();
        if count.len() > 8 || open.info("eventfd-semaphore:")?.is_some_and(|flag| flag == "1") {
            return Ok(Some(
                "an eventfd that is a semaphore, or whose count is over 32 bits".into(),
            ));
        }
    }
    if open.is("socket:") {
        let socket = open.copy()?;
        // For a listener, the kernel gives its queue's length as `tcpi_unacked`.
        if let Some([state, .., waiting @ (1..)]) = option::<7>(&socket, IPPROTO_TCP, TCP_INFO)
            && state as u8 == TCP_LISTEN
        {
            return Ok(Some(format!("TCP connections that it has not accepted yet: {waiting}")));
        }
    }
    Ok(None)
}

pub fn has_error(socket: &File) -> io::Result<bool> {
    let mut polled = [PollFd::new(socket, PollFlags::empty())];
    rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))?;
    Ok(polled[0].revents().contains(PollFlags::ERR))
}

/// The local port of a socket that no process has any more, and what it has still to send.
fn undelivered(row: &str) -> Option<(u16, u64)> {
    const FIN_BYTES: u64 = 1;
    let fields: Vec<_> = row.split_whitespace().collect();
    let port = u16::from_str_radix(fields.get(1)?.split_once(':')?.1, 16).ok()?;
    let queued = u64::from_str_radix(fields.get(4)?.split_once(':')?.0, 16).ok()?;
    (*fields.get(9)? == "0" && queued > FIN_BYTES).then(|| (port, queued - FIN_BYTES))
}
