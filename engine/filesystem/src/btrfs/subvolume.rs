//! Makes, inspects and destroys subvolumes, by path.
//!
//! Nothing here lists or reads a subvolume's files: that would update an atime on a mount that
//! keeps them, and so move the subvolume's counter.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use linux_raw_sys::btrfs::{BTRFS_FIRST_FREE_OBJECTID, BTRFS_ROOT_REF_KEY};
use rustix::fs::{Mode, OFlags};

use super::search::{Key, Searcher};
use crate::{
    Mark, Result,
    context::{Context, shown, unless_missing},
    sys::btrfs as sys,
};

/// The inode number of every subvolume's top directory.
pub const ROOT_INODE: u64 = BTRFS_FIRST_FREE_OBJECTID as u64;

pub struct Subvolume {
    pub path: PathBuf,
    pub file: File,
}

pub struct Info {
    pub id: u64,
    pub created: Mark,
    /// The last transaction that updated one of its inodes. A snapshot starts with its source's.
    pub changed: Mark,
}

impl Subvolume {
    pub fn open(path: PathBuf) -> Result<Self> {
        let open = || {
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
            // In a plain directory the ioctls would answer for the subvolume around it.
            match file.metadata()?.ino() {
                ROOT_INODE => Ok(file),
                _ => Err(io::Error::other("it is a plain directory")),
            }
        };
        Ok(Self { file: open().on("open the subvolume", &path)?, path })
    }

    /// Opens a snapshot, provided that it is still read-only.
    pub fn open_snapshot(path: PathBuf) -> Result<Self> {
        let snapshot = Self::open(path)?;
        if !sys::is_read_only(&snapshot.file).on("inspect", &snapshot.path)? {
            let why = "it was made writable, so it may not hold what was saved; use another turn";
            return Err(io::Error::other(why)).on("use the snapshot", &snapshot.path);
        }
        Ok(snapshot)
    }

    pub fn create(path: PathBuf) -> Result<Self> {
        in_parent(&path, sys::create_subvolume).on("create the subvolume", &path)?;
        Self::open(path)
    }

    pub fn snapshot(&self, to: PathBuf) -> Result<Self> {
        self.copy(to, true)
    }

    pub fn writable_clone(&self, to: PathBuf) -> Result<Self> {
        self.copy(to, false)
    }

    fn copy(&self, to: PathBuf, read_only: bool) -> Result<Self> {
        in_parent(&to, |parent, name| sys::snapshot(&self.file, parent, name, read_only))
            .doing(|| format!("snapshot {} as {}", shown(&self.path), shown(&to)))?;
        Self::open(to)
    }

    pub fn info(&self) -> Result<Info> {
        let info = sys::subvolume_info(&self.file).on("inspect", &self.path)?;
        Ok(Info { id: info.treeid, created: Mark(info.otransid), changed: Mark(info.ctransid) })
    }

    /// Writes out all that the whole filesystem has buffered, and commits.
    pub fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.file).on("flush", &self.path)
    }
}

/// Succeeds if it is gone already. Its space comes back later, in the background.
pub fn destroy(path: &Path) -> Result<()> {
    let destroyed = match in_parent(path, sys::destroy_subvolume) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
            let outer = Subvolume::open(path.to_owned())?;
            destroy_nested(&outer.file, outer.info()?.id)
                .and_then(|()| in_parent(path, sys::destroy_subvolume))
        }
        other => other,
    };
    unless_missing(destroyed).on("remove the subvolume", path)
}

fn destroy_nested(filesystem: &File, outer: u64) -> io::Result<()> {
    let references = Key::span(outer, BTRFS_ROOT_REF_KEY..=BTRFS_ROOT_REF_KEY);
    for reference in Searcher::of_roots(filesystem).items(references) {
        let inner = reference?.key.offset;
        destroy_nested(filesystem, inner)?;
        sys::destroy_subvolume_by_id(filesystem, inner)?;
    }
    Ok(())
}

/// The names in `directory` that spell a `T`, sorted.
pub fn list<T: FromStr + Ord>(directory: &Path) -> Result<Vec<T>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).on("list", directory)? {
        let name = entry.on("list", directory)?.file_name();
        found.extend(name.to_str().and_then(|name| name.parse().ok()));
    }
    found.sort();
    Ok(found)
}

fn in_parent(path: &Path, call: impl FnOnce(&File, &OsStr) -> io::Result<()>) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    call(&File::open(parent)?, name)
}
