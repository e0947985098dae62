//! Folders in memory, for files that are read once and need not outlast the daemon.

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
};

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};

/// Together, those of a known size take at most one part in this many of what the host has free.
const SHARE: u64 = 4;
const SLACK_BYTES: u64 = 64 << 20;

static RESERVED: AtomicU64 = AtomicU64::new(0);

/// A tmpfs that is mounted nowhere, and so goes with this.
pub struct MemoryFolder {
    root: OwnedFd,
    _reservation: Option<Reservation>,
}

struct Reservation(u64);

impl MemoryFolder {
    pub fn new() -> io::Result<Self> {
        Self::of_size("50%")
    }

    fn of_size(size: &str) -> io::Result<Self> {
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&tmpfs, "mode", "755")?;
        fsconfig_set_string(&tmpfs, "size", size)?;
        // Huge pages fill three times as fast, where the kernel has them.
        let _ = fsconfig_set_string(&tmpfs, "huge", "within_size");
        fsconfig_create(&tmpfs)?;
        let root = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(Self { root, _reservation: None })
    }

    /// One that is to hold about this much, if the host can spare it. It refuses far more.
    pub fn if_room_for(bytes: u64) -> Option<Self> {
        let most = available_bytes()? / SHARE;
        let add = |reserved: u64| reserved.checked_add(bytes).filter(|&all| all <= most);
        RESERVED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        let reservation = Reservation(bytes);
        let folder = Self::of_size(&(bytes + bytes / 4 + SLACK_BYTES).to_string()).ok()?;
        Some(Self { _reservation: Some(reservation), ..folder })
    }

    /// Another process can use it too.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.root.as_raw_fd()).into()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// On the host, and under the limits of this process's own cgroup, which its shims share.
fn available_bytes() -> Option<u64> {
    let host = fs::read_to_string("/proc/meminfo").ok()?;
    let line = host.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let host = line.split_whitespace().next()?.parse::<u64>().ok()? << 10;
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = limit_files(&cgroups).flat_map(fs::read_to_string);
    limits.flat_map(|text| text.trim().parse()).chain([host]).min()
}

fn limit_files(cgroups: &str) -> impl Iterator<Item = PathBuf> {
    cgroups.lines().flat_map(|line| {
        let (root, name, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", own] => ("/sys/fs/cgroup", "memory.max", own),
            [_, "memory", own] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", own),
            _ => return Vec::new(),
        };
        let above = std::path::Path::new(own.trim_start_matches('/')).ancestors();
        above.map(|cgroup| PathBuf::from(root).join(cgroup).join(name)).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_of_each_cgroup_above_counts() {
        let files = Vec::from_iter(limit_files("4:memory:/a\n3:cpu:/b\n0::/c/d\n"));
        let expected = [
            "memory/a/memory.limit_in_bytes",
            "memory/memory.limit_in_bytes",
            "c/d/memory.max",
            "c/memory.max",
            "memory.max",
        ];
        assert_eq!(files, expected.map(|file| PathBuf::from("/sys/fs/cgroup").join(file)));
    }

    #[test]
    fn room_is_shared_and_given_back() {
        let most = available_bytes().unwrap() / SHARE * 2 / 3;
        let first = MemoryFolder::if_room_for(most).unwrap();
        fs::write(first.path().join("file"), "text").unwrap();
        assert!(MemoryFolder::if_room_for(most).is_none());
        drop(first);
        let second = MemoryFolder::if_room_for(most).unwrap();
        assert_eq!(fs::read_dir(second.path()).unwrap().count(), 0);
    }
}
