//! One file of any kind, held by a descriptor that reads nothing and follows no link.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd},
};

use rustix::{
    fs::{
        self as raw, AtFlags, Dir, FileType, Gid, Mode, OFlags, Statx, StatxFlags, Timespec,
        Timestamps, Uid, XattrFlags,
    },
    io::Errno,
};
use serde_bytes::ByteBuf;

use super::steps::{Attributes, Kind, malformed};

/// The kernel's limit, for a value and for the list of names.
const XATTR_BYTES: usize = 64 << 10;
/// It is the host's doing.
const LABEL: &[u8] = b"security.selinux";

pub struct Node {
    handle: File,
    pub stat: Statx,
}

impl Node {
    /// `None` if there is no such entry.
    pub fn find(directory: &File, name: &[u8]) -> io::Result<Option<Self>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = match raw::openat(directory, name, flags, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            other => File::from(other?),
        };
        Ok(Some(Self {
            stat: raw::statx(&handle, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?,
            handle,
        }))
    }

    pub fn open(directory: &File, name: &[u8]) -> io::Result<Self> {
        Self::find(directory, name)?.ok_or_else(|| malformed("a file is missing"))
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.stx_mode.into())
    }

    pub fn is_directory(&self) -> bool {
        self.file_type() == FileType::Directory
    }

    pub fn kind(&self) -> io::Result<Kind> {
        Ok(match self.file_type() {
            FileType::Directory => Kind::Directory,
            FileType::RegularFile => Kind::File,
            FileType::Symlink => {
                Kind::Symlink(raw::readlinkat(&self.handle, "", Vec::new())?.into_bytes().into())
            }
            FileType::Fifo => Kind::Fifo,
            FileType::Socket => Kind::Socket,
            FileType::CharacterDevice
                if self.stat.stx_rdev_major | self.stat.stx_rdev_minor == 0 =>
            {
                Kind::Whiteout
            }
            _ => return Err(malformed("it has a device, which no sandbox can make")),
        })
    }

    /// Of a regular file.
    pub fn content(&self, is_written: bool) -> io::Result<File> {
        match self.file_type() {
            FileType::RegularFile => File::options().read(true).write(is_written).open(self.path()),
            _ => Err(malformed("only a regular file has data")),
        }
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        let (stat, mut xattrs) = (&self.stat, BTreeMap::new());
        for name in self.xattr_names()? {
            let mut value = vec![0; XATTR_BYTES];
            let length = raw::getxattr(self.path(), &name[..], &mut value[..])?;
            xattrs.insert(name, value[..length].to_vec().into());
        }
        Ok(Attributes {
            permissions: u32::from(stat.stx_mode) & 0o7777,
            owner: (stat.stx_uid, stat.stx_gid),
            mtime: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
            xattrs,
        })
    }

    /// The owner comes first, since changing it clears setuid bits and capabilities.
    pub fn describe(
        &self,
        Attributes { permissions, owner, mtime, xattrs }: &Attributes,
    ) -> io::Result<()> {
        let path = self.path();
        if owner.0.max(owner.1) == u32::MAX {
            return Err(malformed("a file has no owner"));
        }
        raw::chown(&path, Some(Uid::from_raw(owner.0)), Some(Gid::from_raw(owner.1)))?;
        // A new file may have inherited some.
        for name in self.xattr_names()?.iter().filter(|it| !xattrs.contains_key(*it)) {
            raw::removexattr(&path, &name[..])?;
        }
        for (name, value) in xattrs {
            match raw::setxattr(&path, &name[..], value, XattrFlags::empty()) {
                // It says how to store the file, and means nothing to ZFS.
                Err(Errno::OPNOTSUPP) if name.starts_with(b"btrfs.") => {}
                other => other?,
            }
        }
        if self.file_type() != FileType::Symlink {
            raw::chmod(&path, Mode::from_raw_mode(*permissions))?;
        }
        let time = Timespec { tv_sec: mtime.0, tv_nsec: mtime.1.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(raw::utimensat(raw::CWD, &path, &times, AtFlags::empty())?)
    }

    /// It leads to this very inode, even if that is a symlink.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd())
    }

    fn xattr_names(&self) -> io::Result<Vec<ByteBuf>> {
        let mut names = vec![0; raw::listxattr_query(self.path())?];
        let length =
            if names.is_empty() { 0 } else { raw::listxattr(self.path(), &mut names[..])? };
        let names =
            names[..length].split(|&byte| byte == 0).filter(|it| ![&b""[..], LABEL].contains(it));
        Ok(names.map(|it| it.to_vec().into()).collect())
    }
}

pub fn open_directory(parent: impl AsFd, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(raw::openat(parent, name, flags, Mode::empty())?.into())
}

pub fn names_in(directory: &File) -> io::Result<Vec<Vec<u8>>> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !matches!(&name[..], b"." | b".."));
    Ok(names)
}
