//! Visits a source in a fixed order, parents first, without following links or crossing mounts.

use std::{
    ffi::{CStr, CString},
    fs::File,
};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags};

use super::{CONTAINS_STATE, unreadable_entry};
use crate::{Error, Result};

pub struct Entry<'a> {
    /// From the source's top; empty for the top itself.
    pub path: &'a [u8],
    pub parent: &'a File,
    pub name: &'a CStr,
    pub stat: Statx,
    /// Something else is mounted on this directory, so it counts as empty.
    pub covered: bool,
}

impl Entry<'_> {
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.stx_mode.into())
    }

    /// Its device and inode numbers.
    pub fn identity(&self) -> (u64, u64) {
        (rustix::fs::makedev(self.stat.stx_dev_major, self.stat.stx_dev_minor), self.stat.stx_ino)
    }

    /// Neither follows nor blocks, in case the entry has just been swapped for a link or a FIFO.
    pub fn open(&self) -> Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let opened = rustix::fs::openat(self.parent, self.name, flags, Mode::empty());
        opened.map(File::from).map_err(|cause| unreadable_entry(self.path, cause))
    }
}

pub struct Walk<'a> {
    top: &'a File,
    forbidden: &'a [(u64, u64)],
}

struct Level {
    directory: File,
    path_length: usize,
    /// The next to visit is last.
    names: Vec<CString>,
}

impl<'a> Walk<'a> {
    pub fn new(top: &'a File, forbidden: &'a [(u64, u64)]) -> Self {
        Self { top, forbidden }
    }

    /// A source that is a file is visited once, as the top.
    pub fn for_each(self, mut visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
        let stat = rustix::fs::statx(self.top, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
            .map_err(|cause| unreadable_entry(b"", cause))?;
        let top = Entry { path: b"", parent: self.top, name: c".", stat, covered: false };
        visit(&top)?;
        let mut levels = Vec::from_iter(self.enter(&top)?);
        let mut path = Vec::new();
        while let Some(level) = levels.last_mut() {
            let Some(name) = level.names.pop() else {
                levels.pop();
                continue;
            };
            path.truncate(level.path_length);
            if !path.is_empty() {
                path.push(b'/');
            }
            path.extend(name.as_bytes());
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
            let stat = rustix::fs::statx(&level.directory, &name, flags, StatxFlags::BASIC_STATS)
                .map_err(|cause| unreadable_entry(&path, cause))?;
            let covered = stat
                .stx_attributes
                .intersects(StatxAttributes::MOUNT_ROOT | StatxAttributes::AUTOMOUNT);
            let entry = Entry { path: &path, parent: &level.directory, name: &name, stat, covered };
            if covered && entry.file_type() != FileType::Directory {
                continue;
            }
            visit(&entry)?;
            let below = self.enter(&entry)?;
            levels.extend(below);
        }
        Ok(())
    }

    fn enter(&self, entry: &Entry) -> Result<Option<Level>> {
        if entry.covered || entry.file_type() != FileType::Directory {
            return Ok(None);
        }
        // Comparing paths is not enough: a bind mount gives a directory a second one.
        if self.forbidden.contains(&entry.identity()) {
            return Err(Error::BadRoot(CONTAINS_STATE.into()));
        }
        let directory = entry.open()?;
        let mut names: Vec<CString> = Dir::read_from(&directory)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_owned())).collect())
            .map_err(|cause| unreadable_entry(entry.path, cause))?;
        names.retain(|name| !matches!(name.as_bytes(), b"." | b".."));
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(Some(Level { directory, path_length: entry.path.len(), names }))
    }
}
