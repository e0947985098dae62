//! System V objects, which outlive the processes that made them.

use std::{fs::File, io, os::fd::AsFd};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use turnpoint_model::Digest;

use super::procfs;

/// A listing stays that of the namespace in which it was opened.
pub struct Listings(Vec<File>);

impl Listings {
    pub fn open(pid: u32) -> io::Result<Self> {
        let namespace = File::open(format!("/proc/{pid}/ns/ipc"))?;
        let open = || {
            let kind = LinkNameSpaceType::InterProcessCommunication;
            move_into_link_name_space(namespace.as_fd(), Some(kind))?;
            let files =
                ["shm", "sem", "msg"].map(|kind| File::open(format!("/proc/sysvipc/{kind}")));
            files.into_iter().collect::<io::Result<_>>().map(Self)
        };
        // The thread goes there and ends there.
        std::thread::scope(|scope| scope.spawn(open).join())
            .map_err(|_| io::Error::other("a panic"))?
    }

    /// `None` if there are no objects.
    pub fn digest(&self) -> io::Result<Option<Digest>> {
        let mut listing = String::new();
        for file in &self.0 {
            listing.extend(procfs::read_again(file)?.split_inclusive('\n').skip(1));
        }
        Ok((!listing.is_empty()).then(|| Digest::of(listing.as_bytes())))
    }
}
