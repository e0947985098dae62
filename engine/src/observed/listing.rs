//! A stamp for each file that a foreign container can see, mounts included. It follows no symlink.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, fgetxattr, flistxattr, fstatfs, openat, statat},
    io::Errno,
};
use turnpoint_model::{Digest, PathChange, PathChangeKind};

const MAX_DEPTH: usize = 256;
const MAX_PATH_BYTES_IN_ALL: usize = 512 << 20;
const MAX_HASHED_BYTES_IN_ALL: u64 = 256 << 20;
/// Longer than a tick of the clock that stamps files.
const TICK: Duration = Duration::from_millis(12);
const READING: OFlags = OFlags::NOFOLLOW
    .union(OFlags::NOATIME)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);
/// These show the kernel's state, and hold no files.
const NOT_STORAGE: [i64; 5] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::DEVPTS_SUPER_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
];

#[derive(Default)]
pub struct Listing {
    entries: BTreeMap<Vec<u8>, Entry>,
    /// A file that was changed after this could change again, and keep its time.
    began: Duration,
    path_bytes: usize,
    hashed_bytes: u64,
}

struct Entry {
    /// `None` if it cannot be trusted to show the next change.
    stamp: Option<Digest>,
    is_socket: bool,
}

impl Listing {
    pub fn take(root: &Path) -> io::Result<Self> {
        let mut listing =
            Self { began: UNIX_EPOCH.elapsed().unwrap_or_default(), ..Self::default() };
        std::thread::sleep(TICK);
        listing.visit(&File::open(root)?.into(), c".", b"/".into(), (0, false)).map(|()| listing)
    }

    /// And whether a socket's file is among those that were changed or removed.
    pub fn changes_since(&self, old: &Self) -> (Vec<PathChange>, bool) {
        let removed = old.entries.keys().filter(|it| !self.entries.contains_key(*it));
        let others = self.entries.iter().filter_map(|(path, now)| match old.entries.get(path) {
            None => Some((path, PathChangeKind::Added)),
            Some(was) => (was.stamp.is_none() || was.stamp != now.stamp)
                .then_some((path, PathChangeKind::Modified)),
        });
        let all = removed.map(|it| (it, PathChangeKind::Removed)).chain(others);
        let mut changes =
            Vec::from_iter(all.map(|(path, kind)| PathChange { path: path.clone(), kind }));
        changes.sort();
        let has_a_socket =
            changes.iter().any(|it| old.entries.get(&it.path).is_some_and(|it| it.is_socket));
        (changes, has_a_socket)
    }

    fn visit(
        &mut self,
        parent: &OwnedFd,
        name: &CStr,
        path: Vec<u8>,
        (depth, is_in_memory): (usize, bool),
    ) -> io::Result<()> {
        self.path_bytes += path.len();
        if depth > MAX_DEPTH || self.path_bytes > MAX_PATH_BYTES_IN_ALL {
            return Err(io::Error::other(format!(
                "they are over {MAX_DEPTH} levels deep, or their paths take over 512 MiB"
            )));
        }
        let file = match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(()),
            other => other?,
        };
        let (kind, mut is_sure) = (FileType::from_raw_mode(file.st_mode), true);
        let mut facts =
            Vec::from(format!("{} {} {} {}", file.st_mode, file.st_uid, file.st_gid, file.st_rdev));
        if kind == FileType::Directory {
            let folder = openat(parent, name, READING | OFlags::DIRECTORY, Mode::empty())?;
            let filesystem = fstatfs(&folder)?.f_type;
            if NOT_STORAGE.contains(&filesystem) {
                return Ok(());
            }
            // Its own times move with each scratch file, so they cannot stand for its attributes.
            is_sure = add_attributes(&folder, &mut facts).is_ok();
            let above = if depth == 0 { &[][..] } else { &path };
            for entry in Dir::read_from(&folder)? {
                let entry = entry?;
                if ![c".", c".."].contains(&entry.file_name()) {
                    let below = [above, b"/", entry.file_name().to_bytes()].concat();
                    self.visit(
                        &folder,
                        entry.file_name(),
                        below,
                        (depth + 1, filesystem == libc::TMPFS_MAGIC),
                    )?;
                }
            }
        } else if matches!(kind, FileType::RegularFile | FileType::Symlink) {
            let changed = Duration::new(file.st_ctime as u64, file.st_ctime_nsec as u32);
            facts.extend(format!(" {} {} {changed:?}", file.st_ino, file.st_size).as_bytes());
            // Some filesystems keep only whole seconds.
            let margin = Duration::from_secs(u64::from(file.st_ctime_nsec == 0));
            is_sure = changed + margin <= self.began;
            // There, a store through a mapping may move no time.
            if is_in_memory && kind == FileType::RegularFile && file.st_size > 0 {
                is_sure &= self.add_content(parent, name, file.st_size as u64, &mut facts).is_ok();
            }
        } else if kind == FileType::Socket {
            facts.extend(file.st_ino.to_le_bytes());
        }
        let entry = Entry {
            stamp: is_sure.then(|| Digest::of(&facts)),
            is_socket: kind == FileType::Socket,
        };
        self.entries.insert(path, entry);
        Ok(())
    }

    fn add_content(
        &mut self,
        parent: &OwnedFd,
        name: &CStr,
        bytes: u64,
        facts: &mut Vec<u8>,
    ) -> io::Result<()> {
        // It is opened by way of a handle, since a device may have taken its name.
        let handle = File::from(openat(
            parent,
            name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        if bytes > MAX_HASHED_BYTES_IN_ALL - self.hashed_bytes || !handle.metadata()?.is_file() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.hashed_bytes += bytes;
        let again = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        let file = rustix::fs::open(again, READING.difference(OFlags::NOFOLLOW), Mode::empty())?;
        File::from(file).take(bytes).read_to_end(facts).map(drop)
    }
}

fn add_attributes(folder: &OwnedFd, facts: &mut Vec<u8>) -> io::Result<()> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = match flistxattr(folder, &mut names[..]) {
        Err(Errno::NOTSUP) => 0,
        other => other?,
    };
    for name in names[..length].split(|&byte| byte == 0).filter(|it| !it.is_empty()) {
        let length = fgetxattr(folder, name, &mut value[..])?;
        facts.extend([name, &length.to_le_bytes(), &value[..length]].concat());
    }
    Ok(())
}
