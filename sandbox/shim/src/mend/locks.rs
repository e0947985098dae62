//! Gives back the POSIX locks that a restore drops.
//!
//! Closing any descriptor of a file releases a process's POSIX locks on it. CRIU takes the locks,
//! and then closes the descriptor through which it maps the file, so a file that is both locked and
//! mapped comes back unlocked. SQLite's write-ahead log depends on just such a file.

use std::{io, path::Path};

use super::{tasks, tracee::Tracee};

const POSIX: u32 = 1;

#[derive(prost::Message)]
struct Lock {
    #[prost(uint32, tag = "1")]
    family: u32,
    #[prost(uint32, tag = "2")]
    kind: u32,
    /// As the sandbox sees it.
    #[prost(int32, tag = "3")]
    pid: i32,
    #[prost(int32, tag = "4")]
    fd: i32,
    #[prost(int64, tag = "5")]
    start: i64,
    #[prost(int64, tag = "6")]
    length: i64,
}

/// Call while the restored tasks wait for CRIU, with their files and memory in place. Only a lock's
/// owner can take it, so the owner is made to.
pub fn retake(image: &Path, cgroup: &Path) -> io::Result<()> {
    let mut locks: Vec<Lock> = crate::criu::entries::read(&image.join("filelocks.img"))?;
    locks.retain(|lock| lock.family & POSIX != 0);
    if locks.is_empty() {
        return Ok(());
    }
    let host_pids = tasks::processes(cgroup)?;
    for lock in locks {
        let gone = || io::Error::other(format!("process {} is missing", lock.pid));
        let mut owner = Tracee::stop(*host_pids.get(&lock.pid).ok_or_else(gone)?)?;
        // A `struct flock`, whose first word holds its type and `SEEK_SET`.
        let request = [lock.kind.into(), lock.start, lock.length, 0].map(i64::to_ne_bytes);
        let request = owner.lend(request.as_flattened())?;
        owner.call(libc::SYS_fcntl, [lock.fd as u64, libc::F_SETLK as u64, request])?;
    }
    Ok(())
}
