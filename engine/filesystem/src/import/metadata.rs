//! What an import keeps of a file beside its content, and how that is put back.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::PathBuf,
};

use rustix::{
    fs::{AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags},
    io::Errno,
};

use super::{bad_entry, quoted};
use crate::Result;

/// A sandbox's user namespace maps this many ids, from 0.
const MAPPED_IDS: u64 = 65536;
/// An attribute has to fit in one of the pool's 4 KiB leaves, which btrfs reports as a full disk.
const MAX_XATTR_BYTES: usize = 3900;

#[derive(Debug, Default)]
pub struct Metadata {
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    pub mtime: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Metadata {
    /// Refuses what a sandbox could not be given.
    pub fn check(&self, path: &[u8]) -> Result<()> {
        if self.uid.max(self.gid) >= MAPPED_IDS {
            return Err(bad_entry(
                path,
                format_args!(
                    "is owned by {}:{}, but ids above {} cannot be mapped in a sandbox; change its owner",
                    self.uid,
                    self.gid,
                    MAPPED_IDS - 1
                ),
            ));
        }
        match self.xattrs.iter().find(|(name, value)| name.len() + value.len() > MAX_XATTR_BYTES) {
            Some((name, _)) => Err(bad_entry(
                path,
                format_args!(
                    "has an attribute {} of over {MAX_XATTR_BYTES} bytes; remove it",
                    quoted(name)
                ),
            )),
            None => Ok(()),
        }
    }

    /// The owner comes first, since changing it clears setuid bits and capabilities.
    pub fn apply(&self, file: &File) -> io::Result<()> {
        rustix::fs::fchown(file, Some(self.user()), Some(self.group()))?;
        rustix::fs::fchmod(file, Mode::from_raw_mode(self.mode))?;
        self.set_xattrs(|name, value| {
            rustix::fs::fsetxattr(file, name, value, XattrFlags::empty())
        })?;
        Ok(rustix::fs::futimens(file, &self.times())?)
    }

    /// A symlink cannot be opened, and has no mode of its own.
    pub fn apply_to_symlink(&self, parent: &File, name: &[u8]) -> io::Result<()> {
        let itself = AtFlags::SYMLINK_NOFOLLOW;
        rustix::fs::chownat(parent, name, Some(self.user()), Some(self.group()), itself)?;
        let path = path_through(parent, name);
        self.set_xattrs(|name, value| {
            rustix::fs::lsetxattr(&path, name, value, XattrFlags::empty())
        })?;
        Ok(rustix::fs::utimensat(parent, name, &self.times(), itself)?)
    }

    fn set_xattrs(&self, set: impl Fn(&[u8], &[u8]) -> rustix::io::Result<()>) -> io::Result<()> {
        for (name, value) in &self.xattrs {
            match set(name, value) {
                // Such as com.apple.*, which no program on Linux could read either.
                Err(Errno::OPNOTSUPP) => {
                    tracing::debug!(name = quoted(name), "skipped an attribute")
                }
                other => other?,
            }
        }
        Ok(())
    }

    fn user(&self) -> Uid {
        Uid::from_raw(self.uid as u32)
    }

    fn group(&self) -> Gid {
        Gid::from_raw(self.gid as u32)
    }

    fn times(&self) -> Timestamps {
        Timestamps { last_access: self.mtime, last_modification: self.mtime }
    }
}

/// A short path to an entry of an open directory, for the calls that have no `*at` form.
pub fn path_through(parent: &File, name: &[u8]) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", parent.as_raw_fd())).join(OsStr::from_bytes(name))
}
