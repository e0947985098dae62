//! A large file of which only some chunks are new. The others are known by their hashes in an earlier
//! image, and are read only if they have to be stored again.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use turnpoint_model::Digest;

use crate::{CHUNK_BYTES, Hash, OpenImage};

pub struct Patch<'a> {
    /// In the new image, and in the earlier one.
    pub name: &'a str,
    pub chunks: Vec<Origin>,
    pub source: &'a File,
    /// With its folder.
    pub earlier: Option<(OpenImage, &'a Path)>,
}

/// Where a whole chunk is, by its place there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Source(usize),
    Earlier(usize),
}

impl Patch<'_> {
    pub(crate) fn hashes(&mut self) -> io::Result<Vec<Hash>> {
        let known = self.earlier.as_ref().map(|(image, _)| image.hashes(self.name));
        let (known, mut content) = (known.unwrap_or_default(), Vec::new());
        let hashes = (0..self.chunks.len()).map(|chunk| match self.chunks[chunk] {
            Origin::Earlier(place) => known.get(place).copied().ok_or_else(lacking),
            Origin::Source(_) => {
                self.read(chunk, &mut content).map(|()| blake3::hash(&content).into())
            }
        });
        hashes.collect()
    }

    pub(crate) fn offers(&self) -> Vec<(Digest, std::path::PathBuf)> {
        let Some((image, folder)) = &self.earlier else { return Vec::new() };
        image.pack_names().map(|pack| (pack, folder.to_path_buf())).collect()
    }

    /// It replaces `content`.
    pub(crate) fn read(&mut self, chunk: usize, content: &mut Vec<u8>) -> io::Result<()> {
        match self.chunks[chunk] {
            Origin::Source(place) => {
                content.resize(CHUNK_BYTES, 0);
                self.source.read_exact_at(content, (place * CHUNK_BYTES) as u64)
            }
            Origin::Earlier(place) => {
                let (image, _) = self.earlier.as_mut().ok_or_else(lacking)?;
                let (file, _) = image.find(self.name).ok_or_else(lacking)?;
                content.clear();
                let read = image.read(file, place..place + 1, content);
                read.map_err(|error| io::Error::other(format!("the earlier image {error}")))
            }
        }
    }
}

fn lacking() -> io::Error {
    io::Error::other("the earlier image lacks a chunk")
}
