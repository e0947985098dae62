//! System V objects, which outlive the processes that made them.

use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use turnpoint_model::Digest;

/// A digest of the listing of the objects in a process's namespace, if there are any.
pub fn objects(pid: u32) -> io::Result<Option<Digest>> {
    let namespace = File::open(format!("/proc/{pid}/ns/ipc"))?;
    // The listings are those of the reader's namespace, so a thread goes there and ends there.
    let list = || {
        move_into_link_name_space(
            namespace.as_fd(),
            Some(LinkNameSpaceType::InterProcessCommunication),
        )?;
        let mut listing = String::new();
        for kind in ["shm", "sem", "msg"] {
            let table = fs::read_to_string(format!("/proc/sysvipc/{kind}"))?;
            listing.extend(table.split_inclusive('\n').skip(1));
        }
        Ok((!listing.is_empty()).then(|| Digest::of(listing.as_bytes())))
    };
    std::thread::scope(|scope| scope.spawn(list).join()).map_err(|_| io::Error::other("a panic"))?
}
