//! What an image is made of. It is stored as zstd-compressed JSON:
//!
//! ```text
//! {"format": 1, "packs": [DIGEST, …],
//!  "files": [{"name": "pages-1.img", "mode": 420, "runs": [[PACK, FIRST, COUNT], …]}, …]}
//! ```
//!
//! `PACK` is a place in `packs`, and `FIRST` a chunk's place in that pack. The format also covers
//! the packs.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};
use turnpoint_model::Digest;

use crate::{CHUNK_BYTES, Error, unreadable};

pub const NAME: &str = "recipe";
pub const FORMAT: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub format: u32,
    pub packs: Vec<Digest>,
    pub files: Vec<File>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub name: String,
    pub mode: u32,
    pub runs: Vec<Run>,
}

/// Chunks that follow each other both in a file and in a pack.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "[usize; 3]", into = "[usize; 3]")]
pub struct Run {
    pub pack: usize,
    pub first: usize,
    pub count: usize,
}

impl From<[usize; 3]> for Run {
    fn from([pack, first, count]: [usize; 3]) -> Self {
        Self { pack, first, count }
    }
}

impl From<Run> for [usize; 3] {
    fn from(Run { pack, first, count }: Run) -> Self {
        [pack, first, count]
    }
}

impl File {
    /// Rounded up to whole chunks.
    pub fn bytes(&self) -> u64 {
        self.runs.iter().map(|run| (run.count * CHUNK_BYTES) as u64).sum()
    }

    pub fn append(&mut self, pack: usize, chunk: usize) {
        match self.runs.last_mut() {
            Some(run) if (run.pack, run.first + run.count) == (pack, chunk) => run.count += 1,
            _ => self.runs.push(Run { pack, first: chunk, count: 1 }),
        }
    }
}

impl Recipe {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        zstd::bulk::compress(&serde_json::to_vec(self)?, zstd::DEFAULT_COMPRESSION_LEVEL)
    }

    pub fn read(image: &Path, digest: Digest) -> Result<Self, Error> {
        let bytes = fs::read(image.join(NAME)).map_err(|cause| unreadable("its recipe", cause))?;
        if Digest::of(&bytes) != digest {
            return Err(Error::Damaged("its recipe does not match its digest".into()));
        }
        Self::decode(&zstd::decode_all(&*bytes).map_err(|cause| unreadable("its recipe", cause))?)
    }

    fn decode(json: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }

        let damaged = |cause: serde_json::Error| unreadable("its recipe", cause.into());
        let Header { format } = serde_json::from_slice(json).map_err(damaged)?;
        if format > FORMAT {
            return Err(Error::Newer(format));
        }
        let recipe: Self = serde_json::from_slice(json).map_err(damaged)?;
        match recipe.files.iter().find(|file| file.name.contains('/')) {
            Some(file) => Err(Error::Damaged(format!("{:?} is no name for a file", file.name))),
            None => Ok(recipe),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, spelled out: a change that breaks this test needs a new format and a migration.
    const STORED: &str =
        r#"{"format":1,"packs":[],"files":[{"name":"a","mode":420,"runs":[[0,7,2],[1,9,1]]}]}"#;

    #[test]
    fn format_1_is_kept() {
        let mut file = File { name: "a".into(), mode: 0o644, runs: Vec::new() };
        [(0, 7), (0, 8), (1, 9)].into_iter().for_each(|(pack, chunk)| file.append(pack, chunk));
        let recipe = Recipe { format: 1, packs: Vec::new(), files: vec![file] };
        assert_eq!(zstd::decode_all(&*recipe.encode().unwrap()).unwrap(), STORED.as_bytes());
        assert_eq!(Recipe::decode(STORED.as_bytes()).unwrap(), recipe);
    }

    #[test]
    fn newer_is_not_damaged_and_a_path_is_no_name() {
        assert!(matches!(Recipe::decode(br#"{"format":2}"#), Err(Error::Newer(2))));
        let escaping = STORED.replace(r#""a""#, r#""../a""#);
        assert!(matches!(Recipe::decode(escaping.as_bytes()), Err(Error::Damaged(_))));
    }
}
