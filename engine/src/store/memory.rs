//! Folders in memory, for files that are read once and need not outlast the daemon.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};

/// Together, those of a known size take at most one part in this many of what the host has free.
const SHARE: u64 = 4;
const SLACK_BYTES: u64 = 64 << 20;
/// Less than this is as a rule at hand.
const LARGE_BYTES: u64 = 32 << 20;
/// About what CRIU writes at a time. The kernel picks the sizes of its pages by that.
const WRITE_BYTES: usize = 255 << 12;

static RESERVED: AtomicU64 = AtomicU64::new(0);

/// A tmpfs that is mounted nowhere, and so goes with this.
pub struct MemoryFolder {
    root: OwnedFd,
    _reservation: Option<Reservation>,
}

struct Reservation(u64);

impl MemoryFolder {
    pub fn new() -> io::Result<Self> {
        Self::mount("50%")
    }

    fn mount(limit: &str) -> io::Result<Self> {
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&tmpfs, "mode", "755")?;
        fsconfig_set_string(&tmpfs, "size", limit)?;
        // Huge pages fill three times as fast, where the kernel has them.
        let _ = fsconfig_set_string(&tmpfs, "huge", "within_size");
        fsconfig_create(&tmpfs)?;
        let root = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(Self { root, _reservation: None })
    }

    /// One that is to hold about this much, if the host can spare it. It refuses far more.
    pub fn if_room_for(bytes: u64) -> Option<Self> {
        let (most, limit) = (available_bytes()? / SHARE, bytes + bytes / 4 + SLACK_BYTES);
        let add = |reserved: u64| reserved.checked_add(limit).filter(|&all| all <= most);
        RESERVED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        let reservation = Reservation(limit);
        let folder = Self::mount(&limit.to_string()).ok()?;
        Some(Self { _reservation: Some(reservation), ..folder })
    }

    /// Takes this much memory and gives it back, so that the next to ask gets it at once. Otherwise
    /// the kernel may have to reclaim it first, or get it back from a hypervisor.
    pub fn make_room_for(bytes: u64) {
        let fill = |folder: Self| {
            let (mut file, zeros) =
                (File::create(folder.path().join("room"))?, vec![0; WRITE_BYTES]);
            (0..bytes).step_by(zeros.len()).try_for_each(|_| file.write_all(&zeros))
        };
        if bytes >= LARGE_BYTES {
            let _ = Self::if_room_for(bytes).map(fill);
        }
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
    limit_files(&cgroups).filter_map(|file| room_under(&file)).chain([host]).min()
}

/// The page cache counts as room.
fn room_under(limit_file: &Path) -> Option<u64> {
    let limit = fs::read_to_string(limit_file).ok()?.trim().parse::<u64>().ok()?;
    let counts = fs::read_to_string(limit_file.with_file_name("memory.stat")).ok()?;
    let held = counts.lines().filter_map(|line| match line.split_once(' ')? {
        ("anon" | "shmem" | "total_rss" | "total_shmem", bytes) => bytes.parse::<u64>().ok(),
        _ => None,
    });
    Some(limit.saturating_sub(held.sum()))
}

fn limit_files(cgroups: &str) -> impl Iterator<Item = PathBuf> {
    cgroups.lines().flat_map(|line| {
        let (root, name, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", own] => ("/sys/fs/cgroup", "memory.max", own),
            [_, "memory", own] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", own),
            _ => return Vec::new(),
        };
        let above = Path::new(own.trim_start_matches('/')).ancestors();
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
    fn what_a_cgroup_holds_is_no_room() {
        let cgroup = MemoryFolder::new().unwrap();
        let room = |limit: &str| {
            fs::write(cgroup.path().join("memory.max"), limit).unwrap();
            room_under(&cgroup.path().join("memory.max"))
        };
        fs::write(cgroup.path().join("memory.stat"), "anon 600\nfile 300\nshmem 100\n").unwrap();
        assert_eq!(["1000\n", "500\n", "max\n"].map(room), [Some(300), Some(0), None]);
    }

    #[test]
    fn room_is_shared_and_given_back() {
        let most = available_bytes().unwrap() / SHARE / 2;
        let first = MemoryFolder::if_room_for(most).unwrap();
        fs::write(first.path().join("file"), "text").unwrap();
        assert!(MemoryFolder::if_room_for(most).is_none());
        drop(first);
        let second = MemoryFolder::if_room_for(most).unwrap();
        assert_eq!(fs::read_dir(second.path()).unwrap().count(), 0);
    }
}
