//! Queued data that CRIU would leave out of a successful dump, and that cannot be put back.

use std::{fs, io};

use super::Descriptor;
use crate::criu::describe_process;

/// Says what would be lost, if anything would.
pub fn unsaveable(init: i32, descriptors: &[Descriptor]) -> io::Result<Option<String>> {
    for descriptor in descriptors {
        if descriptor.target.as_os_str() == "anon_inode:inotify"
            && rustix::io::ioctl_fionread(descriptor.copy()?)? > 0
        {
            let process = describe_process(descriptor.pid).unwrap_or_default();
            return Ok(Some(format!("{process} has inotify events that it has not read yet")));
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

/// The local port of a socket that no process has any more, and what it has still to send.
fn undelivered(row: &str) -> Option<(u16, u64)> {
    const FIN_BYTES: u64 = 1;
    let fields: Vec<_> = row.split_whitespace().collect();
    let port = u16::from_str_radix(fields.get(1)?.split_once(':')?.1, 16).ok()?;
    let queued = u64::from_str_radix(fields.get(4)?.split_once(':')?.0, 16).ok()?;
    (*fields.get(9)? == "0" && queued > FIN_BYTES).then(|| (port, queued - FIN_BYTES))
}
