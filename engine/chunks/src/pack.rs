//! A pack: an immutable file of chunks, any of which can be read by itself.
//!
//! ```text
//! chunks   a zstd frame each
//! table    0x184D2A50, the length of the rest,     so that zstd skips it
//!          for each chunk: its BLAKE3 hash, and the length and CRC-32 of its frame,
//!          the number of chunks
//! ```
//!
//! Numbers are 32 bits, little-endian. A pack is named by the digest of its table.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::{Path, PathBuf},
};

use turnpoint_model::Digest;
use zstd::bulk::{Compressor, Decompressor};

use crate::{CHUNK_BYTES, Error, Hash, unreadable};

const MAX_CHUNKS: usize = 16_384;
const SKIPPABLE_FRAME: u32 = 0x184D_2A50;
const ENTRY_BYTES: usize = size_of::<Hash>() + 8;
const LEVEL: i32 = 1;

pub struct Pack {
    pub name: Digest,
    pub hashes: Vec<Hash>,
    /// Of each frame, and of the table.
    offsets: Vec<u64>,
    checksums: Vec<u32>,
    file: File,
}

/// Buffers for reading, which one thread uses again and again.
#[derive(Default)]
pub struct Reader {
    decompressor: Decompressor<'static>,
    frames: Vec<u8>,
}

impl Pack {
    pub fn open(image: &Path, name: Digest) -> Result<Self, Error> {
        let read = || {
            let file = File::open(image.join(name.to_string()))?;
            let table = read_table(&file)?;
            io::Result::Ok((file, table))
        };
        let (file, table) = read().map_err(|cause| unreadable(format!("pack {name}"), cause))?;
        if Digest::of(&table) != name {
            return Err(Error::Damaged(format!("pack {name} does not match its digest")));
        }
        let (mut hashes, mut offsets, mut checksums) = (Vec::new(), vec![0], Vec::new());
        for &[hash @ .., a, b, c, d, e, f, g, h] in table[8..].as_chunks::<ENTRY_BYTES>().0 {
            offsets.push(offsets[hashes.len()] + u64::from(u32::from_le_bytes([a, b, c, d])));
            hashes.push(hash);
            checksums.push(u32::from_le_bytes([e, f, g, h]));
        }
        Ok(Self { name, hashes, offsets, checksums, file })
    }

    /// For each chunk, whether its frame is as it was written. This is far quicker than a read.
    pub fn intact(&self) -> Vec<bool> {
        let (mut file, mut frame) = (BufReader::with_capacity(1 << 18, &self.file), Vec::new());
        let mut is_readable = file.rewind().is_ok();
        let is_intact = |(ends, &checksum): (&[u64], &u32)| {
            frame.resize((ends[1] - ends[0]) as usize, 0);
            is_readable = is_readable && file.read_exact(&mut frame).is_ok();
            is_readable && crc32fast::hash(&frame) == checksum
        };
        self.offsets.windows(2).zip(&self.checksums).map(is_intact).collect()
    }

    /// Appends chunks to `content`, each checked against its hash.
    pub fn read(
        &self,
        chunks: Range<usize>,
        reader: &mut Reader,
        content: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let damaged = |chunk| {
            Error::Damaged(format!("chunk {chunk} of pack {} does not match its digest", self.name))
        };
        let offsets =
            self.offsets.get(chunks.start..=chunks.end).ok_or_else(|| damaged(chunks.end))?;
        let place = |offset: u64| (offset - offsets[0]) as usize;
        reader.frames.resize(place(offsets[chunks.len()]), 0);
        let read = self.file.read_exact_at(&mut reader.frames, offsets[0]);
        read.map_err(|cause| unreadable(format!("pack {}", self.name), cause))?;
        let mut page = [0; CHUNK_BYTES];
        for (chunk, ends) in chunks.zip(offsets.windows(2)) {
            let frame = &reader.frames[place(ends[0])..place(ends[1])];
            match reader.decompressor.decompress_to_buffer(frame, &mut page[..]) {
                Ok(length) if blake3::hash(&page[..length]) == self.hashes[chunk] => {
                    content.extend_from_slice(&page[..length]);
                }
                _ => return Err(damaged(chunk)),
            }
        }
        Ok(())
    }
}

fn read_table(file: &File) -> io::Result<Vec<u8>> {
    let (size, mut count) = (file.metadata()?.len(), [0; 4]);
    file.read_exact_at(&mut count, size.saturating_sub(4))?;
    // A wrong count shows as a wrong digest.
    let count = (u32::from_le_bytes(count) as usize).min(MAX_CHUNKS);
    let mut table = vec![0; (count * ENTRY_BYTES + 12).min(size as usize)];
    let start = size - table.len() as u64;
    file.read_exact_at(&mut table, start).map(|()| table)
}

pub struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    entries: Vec<u8>,
    compressor: Compressor<'static>,
    frame: Vec<u8>,
}

impl Writer {
    /// One at a time in an image.
    pub fn new(image: &Path) -> io::Result<Self> {
        let path = image.join("partial");
        Ok(Self {
            file: BufWriter::with_capacity(1 << 18, File::create_new(&path)?),
            path,
            entries: Vec::new(),
            compressor: Compressor::new(LEVEL)?,
            frame: Vec::with_capacity(zstd::zstd_safe::compress_bound(CHUNK_BYTES)),
        })
    }

    pub fn is_full(&self) -> bool {
        self.count() == MAX_CHUNKS
    }

    /// Returns the chunk's place.
    pub fn add(&mut self, hash: &Hash, chunk: &[u8]) -> io::Result<usize> {
        self.frame.clear();
        let length = self.compressor.compress_to_buffer(chunk, &mut self.frame)?;
        self.file.write_all(&self.frame)?;
        let numbers = [length as u32, crc32fast::hash(&self.frame)].map(u32::to_le_bytes);
        self.entries.extend(hash.iter().chain(numbers.as_flattened()));
        Ok(self.count() - 1)
    }

    /// Names the pack, and starts to write it out. It is durable once its file is synced.
    pub fn finish(mut self) -> io::Result<(Digest, File)> {
        let [magic, length, count] =
            [SKIPPABLE_FRAME, self.entries.len() as u32 + 4, self.count() as u32]
                .map(u32::to_le_bytes);
        let table = [&magic[..], &length, &self.entries, &count].concat();
        self.file.write_all(&table)?;
        let (name, file) = (Digest::of(&table), self.file.into_inner()?);
        fs::rename(&self.path, self.path.with_file_name(name.to_string()))?;
        // SAFETY: the call takes no pointers.
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        Ok((name, file))
    }

    fn count(&self) -> usize {
        self.entries.len() / ENTRY_BYTES
    }
}
