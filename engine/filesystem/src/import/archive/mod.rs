//! Unpacks a source that is a tar archive.

pub mod compression;
mod pax;
mod tap;

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::FileExt,
};

use rustix::fs::Timespec;
use tar::{Entry, EntryType, Header};
use turnpoint_model::excerpt;

use self::{pax::Pax, tap::Tap};
use super::{
    Meter, bad_entry,
    builder::{Builder, failure},
    layer::Layer,
    metadata::Metadata,
    quoted,
};
use crate::{Error, Result};

const BUFFER_BYTES: usize = 128 << 10;
static ZEROS: [u8; BUFFER_BYTES] = [0; BUFFER_BYTES];

struct Unpacker<'a, 'b> {
    builder: &'a mut Builder<'b>,
    meter: &'a Meter<'a>,
    buffer: Vec<u8>,
    /// The device nodes that were skipped, so that hard links to them are too.
    devices: HashSet<Vec<u8>>,
    layer: Option<Layer>,
}

pub fn unpack(mut file: &File, builder: &mut Builder, meter: &Meter) -> Result<()> {
    if file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
        return Err(Error::BadRoot(
            "it is an empty file; give a directory or a tar archive".into(),
        ));
    }
    let tar = file.rewind().and_then(|()| compression::decompressed(file));
    unpack_stream(&mut tar.map_err(|cause| broken(None, &cause))?, builder, meter, None)
}

pub fn unpack_stream(
    tar: &mut dyn Read,
    builder: &mut Builder,
    meter: &Meter,
    layer: Option<Layer>,
) -> Result<()> {
    let tap = Tap::new(tar);
    let mut archive = tar::Archive::new(&tap);
    let mut entries = archive.entries().map_err(|cause| broken(None, &cause))?;
    let mut unpacker =
        Unpacker { builder, meter, buffer: vec![0; BUFFER_BYTES], devices: HashSet::new(), layer };
    let mut last = None;
    loop {
        let next = tap.with_pax_records(|| entries.next().transpose());
        let (entry, records) = next.map_err(|cause| broken(last.as_deref(), &cause))?;
        let Some(mut entry) = entry else { break };
        let mut pax = pax::parse(&records)
            .ok_or_else(|| bad_entry(&entry.path_bytes(), "has a malformed pax header"))?;
        let path = pax.path.take().unwrap_or_else(|| entry.path_bytes().into_owned());
        unpacker.add(&path, &mut entry, pax)?;
        io::copy(&mut entry, &mut io::sink()).map_err(|cause| broken(Some(&path), &cause))?;
        last = Some(path);
    }
    // Some builders leave the marker out of a layer, whose digest shows that it is whole.
    if tap.ran_out() && unpacker.layer.is_none() {
        return Err(broken(last.as_deref(), &io::Error::other("it has no end marker")));
    }
    // A decompressor verifies its checksum only at the very end.
    io::copy(&mut &tap, &mut io::sink()).map(drop).map_err(|cause| broken(last.as_deref(), &cause))
}

impl Unpacker<'_, '_> {
    fn add(&mut self, path: &[u8], entry: &mut Entry<impl Read>, mut pax: Pax) -> Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader || kind.as_byte() == b'V' {
            return Ok(()); // A comment or a volume label.
        }
        if let Some(layer) = &mut self.layer
            && layer.takes(path, self.builder)?
        {
            return Ok(());
        }
        if pax.sparse || pax.size_bytes.is_some_and(|size_bytes| size_bytes != entry.size()) {
            let why =
                "is in a pax form that is not supported; unpack the archive and give the directory";
            return Err(bad_entry(path, why));
        }
        let target = pax.link_target.take().or_else(|| entry.link_name_bytes().map(Into::into));
        let target = target.unwrap_or_default();
        let metadata = metadata(entry.header(), pax).map_err(|cause| broken(Some(path), &cause))?;
        match kind {
            EntryType::Directory => self.builder.directory(path, metadata),
            // How a directory was written before it had a type of its own.
            EntryType::Regular if path.ends_with(b"/") => self.builder.directory(path, metadata),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.builder.file(path, &metadata, |to| {
                    copy_data(path, entry, to, &mut self.buffer, self.meter)
                })
            }
            EntryType::Symlink => self.builder.symlink(path, &target, &metadata),
            EntryType::Link if self.devices.contains(&target) => Ok(()),
            EntryType::Link => self.builder.hard_link(path, &target),
            EntryType::Fifo => self.builder.fifo(path, &metadata),
            EntryType::Char | EntryType::Block => {
                self.devices.insert(path.to_owned());
                Ok(())
            }
            _ => Err(bad_entry(
                path,
                format_args!("has the unknown type {}", quoted(&[kind.as_byte()])),
            )),
        }
    }
}

fn metadata(header: &Header, pax: Pax) -> io::Result<Metadata> {
    Ok(Metadata {
        mode: header.mode()?,
        uid: pax.uid.map_or_else(|| header.uid(), Ok)?,
        gid: pax.gid.map_or_else(|| header.gid(), Ok)?,
        mtime: match pax.mtime {
            Some(mtime) => mtime,
            None => Timespec { tv_sec: header.mtime()?.cast_signed(), tv_nsec: 0 },
        },
        xattrs: pax.xattrs,
    })
}

fn copy_data(
    path: &[u8],
    entry: &mut Entry<impl Read>,
    to: &File,
    buffer: &mut [u8],
    meter: &Meter,
) -> Result<()> {
    let (size_bytes, sparse) = (entry.size(), entry.header().entry_type() == EntryType::GNUSparse);
    if sparse {
        to.set_len(size_bytes).map_err(|cause| failure(path, cause))?;
    }
    let mut position = 0;
    while position < size_bytes {
        let chunk = &mut buffer[..(size_bytes - position).min(BUFFER_BYTES as u64) as usize];
        entry.read_exact(chunk).map_err(|cause| broken(Some(path), &cause))?;
        if !sparse || *chunk != ZEROS[..chunk.len()] {
            to.write_all_at(chunk, position).map_err(|cause| failure(path, cause))?;
            meter.wrote(chunk.len() as u64)?;
        }
        position += chunk.len() as u64;
    }
    Ok(())
}

/// `at` is the last entry that was recognised, if any was.
fn broken(at: Option<&[u8]>, cause: &io::Error) -> Error {
    // The `tar` crate quotes the archive's own bytes.
    let cause = excerpt(cause.to_string().as_bytes(), 100);
    Error::BadRoot(match at {
        Some(path) => format!(
            "it is truncated or corrupt at {} ({cause}); make or fetch it again",
            quoted(path)
        ),
        None => {
            format!("it is not a tar archive (plain, gzip, xz or zstd), or is truncated ({cause})")
        }
    })
}
