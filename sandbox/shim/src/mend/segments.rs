//! System V segments that were removed while still attached. CRIU makes them anew, and forgets that.

use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

const SHM_DEST: u32 = 0o1000;

/// Their ids.
#[derive(Serialize, Deserialize)]
pub struct Segments(Vec<i32>);

impl Segments {
    pub fn read(init: i32) -> io::Result<Self> {
        let removed = |row: &str| {
            let mut columns = row.split_whitespace().skip(1);
            let (id, mode) = (columns.next()?.parse().ok()?, columns.next()?);
            (u32::from_str_radix(mode, 8).ok()? & SHM_DEST != 0).then_some(id)
        };
        let listing = inside(init, || fs::read_to_string("/proc/sysvipc/shm"))?;
        Ok(Self(listing.lines().filter_map(removed).collect()))
    }

    pub fn apply(&self, init: i32) -> io::Result<()> {
        // SAFETY: this command reads no buffer.
        let remove = |&id| match unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        if self.0.is_empty() { Ok(()) } else { inside(init, || self.0.iter().try_for_each(remove)) }
    }
}

/// On a thread that joins the namespace, and ends there.
pub fn inside<T: Send>(init: i32, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let namespace = File::open(format!("/proc/{init}/ns/ipc"))?;
    let work = || {
        let kind = LinkNameSpaceType::InterProcessCommunication;
        move_into_link_name_space(namespace.as_fd(), Some(kind))?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| io::Error::other("a panic"))?
}
