//! Copies a source that is a directory.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    path::Path,
};

use rustix::{
    buffer::spare_capacity,
    fs::{FileType, SeekFrom, Timespec},
    io::Errno,
};

use super::{
    bad_entry,
    builder::{Builder, failure},
    metadata::{Metadata, path_through},
    meter::{CHUNK_BYTES, Meter},
    unreadable_entry,
    walk::{Entry, Walk},
};
use crate::Result;

/// The kernel's limit on a list of attribute names, and on one value.
const XATTR_BUFFER_BYTES: usize = 64 << 10;

/// `adapt` gives each entry's metadata in the copy, or `None` to leave a directory's as it is.
pub fn copy(
    walk: Walk,
    builder: &mut Builder,
    meter: &Meter,
    adapt: impl Fn(&Entry, Metadata) -> Option<Metadata>,
) -> Result<()> {
    let mut first_names = HashMap::<_, Vec<u8>>::new();
    walk.for_each(|entry| {
        let (path, file_type) = (entry.path, entry.file_type());
        match file_type {
            FileType::Directory => {
                return adapt(entry, metadata(entry)?)
                    .map_or(Ok(()), |it| builder.directory(path, it));
            }
            FileType::RegularFile | FileType::Symlink | FileType::Fifo => {}
            _ => return Ok(()),
        }
        if entry.stat.stx_nlink > 1 {
            if let Some(first) = first_names.get(&entry.identity()) {
                return builder.hard_link(path, first);
            }
            first_names.insert(entry.identity(), path.to_owned());
        }
        let metadata = adapt(entry, metadata(entry)?).unwrap_or_default();
        match file_type {
            FileType::Fifo => builder.fifo(path, &metadata),
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(entry.parent, entry.name, Vec::new())
                    .map_err(|cause| unreadable_entry(path, cause))?;
                builder.symlink(path, target.as_bytes(), &metadata)
            }
            _ => builder.file(path, &metadata, |to| copy_data(entry, to, meter)),
        }
    })
}

fn metadata(entry: &Entry) -> Result<Metadata> {
    let stat = &entry.stat;
    let mut metadata = Metadata {
        mode: stat.stx_mode.into(),
        uid: stat.stx_uid.into(),
        gid: stat.stx_gid.into(),
        ..Metadata::default()
    };
    if !entry.covered {
        metadata.mtime =
            Timespec { tv_sec: stat.stx_mtime.tv_sec, tv_nsec: stat.stx_mtime.tv_nsec.into() };
        metadata.xattrs = xattrs(&path_through(entry.parent, entry.name.to_bytes()))
            .map_err(|cause| unreadable_entry(entry.path, cause))?;
    }
    Ok(metadata)
}

fn xattrs(path: &Path) -> rustix::io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = Vec::with_capacity(XATTR_BUFFER_BYTES);
    match rustix::fs::llistxattr(path, spare_capacity(&mut names)) {
        Err(Errno::OPNOTSUPP) => 0,
        other => other?,
    };
    let mut xattrs = Vec::new();
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let mut value = Vec::with_capacity(XATTR_BUFFER_BYTES);
        rustix::fs::lgetxattr(path, name, spare_capacity(&mut value))?;
        value.shrink_to_fit();
        xattrs.push((name.to_vec(), value));
    }
    Ok(xattrs)
}

/// Keeps holes: `/var/log/lastlog` can be terabytes of them.
fn copy_data(entry: &Entry, mut to: &File, meter: &Meter) -> Result<()> {
    let failed = |cause| failure(entry.path, cause);
    let from = entry.open()?;
    if !from.metadata().map_err(failed)?.is_file() {
        return Err(bad_entry(entry.path, "changed while it was being copied; try again"));
    }
    let size_bytes = entry.stat.stx_size;
    let mut position = 0;
    while position < size_bytes {
        let Some((start, end)) = next_data(&from, position).map_err(failed)? else { break };
        if start != position {
            to.seek(io::SeekFrom::Start(start)).map_err(failed)?;
        }
        // Within one btrfs filesystem this shares extents instead of copying them.
        let copied =
            io::copy(&mut (&from).take((end - start).min(CHUNK_BYTES)), &mut to).map_err(failed)?;
        if copied == 0 {
            return Err(bad_entry(entry.path, "changed while it was being copied; try again"));
        }
        meter.wrote(copied)?;
        position = start + copied;
    }
    if position != size_bytes {
        to.set_len(size_bytes).map_err(failed)?;
    }
    Ok(())
}

/// Seeks to the first data at or after `position`, and returns where it starts and ends.
fn next_data(file: &File, position: u64) -> io::Result<Option<(u64, u64)>> {
    let start = match rustix::fs::seek(file, SeekFrom::Data(position)) {
        Err(Errno::NXIO) => return Ok(None),
        other => other?,
    };
    let end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
    rustix::fs::seek(file, SeekFrom::Start(start))?;
    Ok(Some((start, end)))
}
