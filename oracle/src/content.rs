//! Digests of content. Zeros are left out, so a hole equals a page that was written with them.

use std::{fs::File, io, os::unix::fs::FileExt};

use blake3::Hasher;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

const BLOCK_BYTES: u64 = 64 << 10;
static ZEROS: [u8; BLOCK_BYTES as usize] = [0; _];

pub fn of_bytes(bytes: &[u8]) -> String {
    format!("{} bytes {}", bytes.len(), finish(Hasher::new().update(bytes)))
}

/// This moves the file's position, so it must be the oracle's own.
pub fn of_file(file: &File, length: u64) -> io::Result<String> {
    let (mut hasher, mut offset) = (Hasher::new(), 0);
    let mut buffer = vec![0; length.min(BLOCK_BYTES) as usize];
    while offset < length {
        let block = &mut buffer[..(length - offset).min(BLOCK_BYTES) as usize];
        file.read_exact_at(block, offset)?;
        if *block != ZEROS[..block.len()] {
            hasher.update(&offset.to_le_bytes()).update(blake3::hash(block).as_bytes());
            offset += BLOCK_BYTES;
        } else {
            offset = match seek(file, SeekFrom::Data(offset + BLOCK_BYTES)) {
                Err(Errno::NXIO) => break,
                data => data? / BLOCK_BYTES * BLOCK_BYTES,
            };
        }
    }
    Ok(format!("{length} bytes {}", finish(&hasher)))
}

pub fn finish(hasher: &Hasher) -> String {
    hasher.finalize().to_hex()[..32].into()
}
