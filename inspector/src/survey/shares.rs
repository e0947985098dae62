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
use turnpoint_model::Share;

use super::{Site, Survey, procfs};

impl Survey {
    /// A restore puts each mount at its first path, which a move of any folder above it changes.
    pub(super) fn hold_mount_points(&mut self, site: &Site) {
        for share in &site.shares {
            match parent_of(share, site) {
                Ok(Some(inode)) => self.hold(inode, false),
                _ => (self.holds_unknown, self.moved_share) = (true, Some(share.path.clone())),
            }
        }
    }
}

/// The inode of the folder that it is mounted in, if it is still at its path.
fn parent_of(share: &Share, site: &Site) -> io::Result<Option<u64>> {
    let (root, path) = (File::open(format!("/proc/{}/root", site.init))?, Path::new(&share.path));
    let (flags, resolve) =
        (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS);
    let open = |path| openat2(&root, path, flags, Mode::empty(), resolve).map(File::from);
    let top = open(path)?;
    let attributes = statx(&top, "", AtFlags::EMPTY_PATH, StatxFlags::INO)?.stx_attributes;
    let found = top.metadata()?;
    let is_there = |it: &Share| {
        fs::metadata(&it.host).is_ok_and(|it| (it.dev(), it.ino()) == (found.dev(), found.ino()))
    };
    let is_swapped = !is_there(share) && site.shares.iter().any(is_there);
    let parent = open(path.parent().unwrap_or(path))?.metadata()?.ino();
    Ok((attributes.contains(StatxAttributes::MOUNT_ROOT) && !is_swapped).then_some(parent))
}

/// Where the shared files are that a process holds, and which version of each it has mapped.
pub fn hash_held(pid: u32, site: &Site, hasher: &mut Hasher) -> io::Result<()> {
    if site.shares.is_empty() {
        return Ok(());
    }
    let is_shared = |path: &Path| site.shares.iter().any(|share| path.starts_with(&share.path));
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
