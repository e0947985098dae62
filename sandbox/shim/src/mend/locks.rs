//! Gives back the file locks that a restore drops.
//!
//! Closing any descriptor of a file releases a process's POSIX locks on it. CRIU takes the locks,
//! and then closes the descriptor through which it maps the file, so a file that is both locked and
//! mapped comes back unlocked. SQLite's write-ahead log depends on just such a file.
//!
//! CRIU also notes locks only where it first meets an open file. So it loses those that a child
//! took through an inherited descriptor, and all on a file that is also on its way through a socket.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{
    descriptors::{Descriptor, Place},
    tasks,
    tracee::Tracee,
};

#[derive(Default, Serialize, Deserialize)]
pub struct Locks(Vec<(Place, Lock)>);

#[derive(Serialize, Deserialize)]
pub struct Lock {
    family: Family,
    is_exclusive: bool,
    start: i64,
    /// 0 is to the end of the file, however it grows.
    length: i64,
}

#[derive(Serialize, Deserialize)]
enum Family {
    Posix,
    OpenFile,
    Flock,
}

impl Locks {
    pub fn read(descriptors: &[Descriptor]) -> io::Result<Self> {
        let mut locks = Vec::new();
        for descriptor in descriptors {
            let info = descriptor.whole_info()?;
            locks.extend(info.lines().filter_map(Lock::parse).map(|it| (descriptor.place, it)));
        }
        Ok(Self(locks))
    }

    /// Call while the restored tasks wait for CRIU, with their files and memory in place. Only a
    /// lock's owner can take it, so the owner is made to.
    pub fn retake(&self, cgroup: &Path) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let host_pids = tasks::processes(cgroup)?;
        for ((pid, fd), lock) in &self.0 {
            let gone = || io::Error::other(format!("process {pid} is missing"));
            lock.take(&mut Tracee::stop(*host_pids.get(pid).ok_or_else(gone)?)?, *fd as u64)?;
        }
        Ok(())
    }
}

impl Lock {
    /// From a row of `fdinfo`. Leases are left to CRIU.
    pub fn parse(row: &str) -> Option<Self> {
        let words: Vec<_> = row.split_whitespace().collect();
        let ["lock:", _, family, _, kind, _, _, start, end] = words[..] else { return None };
        let family = match family {
            "POSIX" => Family::Posix,
            "OFDLCK" => Family::OpenFile,
            "FLOCK" => Family::Flock,
            _ => return None,
        };
        let start = start.parse().ok()?;
        let length = end.parse::<i64>().map_or(0, |end| end - start + 1);
        Some(Self { family, is_exclusive: kind == "WRITE", start, length })
    }

    /// Whether some process has a lock on the file that would keep this one out.
    pub fn is_blocked(&self, path: &Path) -> bool {
        let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) else {
            return false;
        };
        if matches!(self.family, Family::Flock) {
            return if self.is_exclusive { file.try_lock() } else { file.try_lock_shared() }
                .is_err();
        }
        let l_type = if self.is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK } as i16;
        let mut lock =
            libc::flock { l_type, l_whence: 0, l_start: self.start, l_len: self.length, l_pid: 0 };
        // SAFETY: the call reads and writes one `flock`.
        let answer = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &mut lock) };
        answer == 0 && lock.l_type != libc::F_UNLCK as i16
    }

    fn take(&self, owner: &mut Tracee, fd: u64) -> io::Result<()> {
        let (how, kind) = match self.is_exclusive {
            true => (libc::LOCK_EX, libc::F_WRLCK),
            false => (libc::LOCK_SH, libc::F_RDLCK),
        };
        let command = match self.family {
            Family::Posix => libc::F_SETLK,
            Family::OpenFile => libc::F_OFD_SETLK,
            Family::Flock => {
                return owner.call(libc::SYS_flock, &[fd, (how | libc::LOCK_NB) as u64]).map(drop);
            }
        };
        // A `struct flock`, whose first word holds its type and `SEEK_SET`.
        let request = [kind.into(), self.start, self.length, 0].map(i64::to_ne_bytes);
        let request = owner.lend(request.as_flattened())?;
        owner.call(libc::SYS_fcntl, &[fd, command as u64, request]).map(drop)
    }
}
