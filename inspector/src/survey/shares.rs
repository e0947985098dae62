//! Shared folders. Their files are in no checkpoint, but a process image names them by their paths.

use std::{
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use blake3::Hasher;
use rustix::fs::{
    AtFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags, openat2, statx,
};

use super::{Site, Survey, procfs};

impl Survey {
    /// An image has each mount by its path, which a move of any folder above it changes.
    pub(super) fn hold_mount_points(&mut self, site: &Site) {
        for path in &site.shares {
            let parent = || {
                let root = File::open(format!("/proc/{}/root", site.init))?;
                let (flags, resolve) = (
                    OFlags::PATH | OFlags::CLOEXEC,
                    ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS,
                );
                let open = |path| openat2(&root, path, flags, Mode::empty(), resolve);
                let stat = |path| statx(open(path)?, "", AtFlags::EMPTY_PATH, StatxFlags::INO);
                let is_mounted =
                    stat(path.as_path())?.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
                io::Result::Ok(is_mounted.then_some(stat(path.parent().unwrap_or(path))?.stx_ino))
            };
            match parent() {
                Ok(Some(inode)) => self.hold(inode, false),
                _ => self.holds_unknown = true,
            }
        }
    }
}

/// Where the shared files are that a process holds, and which version of each it has mapped.
pub fn hash_held(pid: u32, site: &Site, hasher: &mut Hasher) -> io::Result<()> {
    if site.shares.is_empty() {
        return Ok(());
    }
    let is_shared = |path: &Path| site.shares.iter().any(|share| path.starts_with(share));
    let opened = procfs::numbered_entries(pid, "fd")?.into_iter().map(|fd| format!("fd/{fd}"));
    for name in opened.chain(["cwd", "root"].map(String::from)) {
        let path = fs::read_link(format!("/proc/{pid}/{name}")).unwrap_or_default();
        hasher.update(if is_shared(&path) { path.as_os_str().as_bytes() } else { b"" });
    }
    for line in procfs::read(pid, "maps")?.lines() {
        if !line.find('/').is_some_and(|start| is_shared(Path::new(&line[start..]))) {
            continue;
        }
        hasher.update(line.as_bytes());
        if let [range, access, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && access.ends_with('p')
        {
            let range =
                Vec::from_iter(range.split('-').map(|it| it.trim_start_matches('0'))).join("-");
            let file = fs::metadata(format!("/proc/{pid}/map_files/{range}"))?;
            hasher.update(
                format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()).as_bytes(),
            );
        }
    }
    Ok(())
}
