//! Reads any part of an image, without unpacking the rest.

use std::{ops::Range, path::Path};

use turnpoint_model::Digest;

use crate::{
    Error, Hash,
    pack::{Pack, Reader},
    recipe::{Recipe, Run},
};

/// It holds its packs open, so it can be read to the end though the image is removed.
pub struct OpenImage {
    packs: Vec<Pack>,
    files: Vec<File>,
    reader: Reader,
}

struct File {
    name: String,
    /// Each with the place in the file of its first chunk.
    runs: Vec<(usize, Run)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileId(usize);

impl OpenImage {
    pub fn open(folder: &Path, digest: Digest) -> Result<Self, Error> {
        let recipe = Recipe::read(folder, digest)?;
        let packs = recipe.packs.iter().map(|&name| Pack::open(folder, name));
        let packs = packs.collect::<Result<_, _>>()?;
        let files = recipe.files.into_iter().map(|file| {
            let place = |next: &mut usize, run: Run| {
                Some((std::mem::replace(next, *next + run.count), run))
            };
            File { name: file.name, runs: file.runs.into_iter().scan(0, place).collect() }
        });
        Ok(Self { packs, files: files.collect(), reader: Reader::default() })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| &*file.name)
    }

    /// With its number of chunks.
    pub fn find(&self, name: &str) -> Option<(FileId, usize)> {
        let at = self.files.iter().position(|file| file.name == name)?;
        Some((FileId(at), self.files[at].runs.last().map_or(0, |(start, run)| start + run.count)))
    }

    pub(crate) fn pack_names(&self) -> impl Iterator<Item = Digest> {
        self.packs.iter().map(|pack| pack.name)
    }

    /// Of a file's chunks, up to the first that no pack has.
    pub fn hashes(&self, name: &str) -> Vec<Hash> {
        let runs = self.files.iter().filter(|file| file.name == name).flat_map(|file| &file.runs);
        let of_run = |(_, run): &(usize, Run)| {
            self.packs.get(run.pack)?.hashes.get(run.first..run.first + run.count)
        };
        runs.map_while(of_run).flatten().copied().collect()
    }

    /// All of a file.
    pub fn whole(&mut self, name: &str) -> Result<Vec<u8>, Error> {
        let found = self.find(name).ok_or_else(|| Error::Damaged(format!("it has no {name}")));
        let ((file, chunks), mut content) = (found?, Vec::new());
        self.read(file, 0..chunks, &mut content).map(|()| content)
    }

    /// Appends chunks of a file to `content`, each checked against its hash.
    pub fn read(
        &mut self,
        file: FileId,
        mut chunks: Range<usize>,
        content: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let runs = &self.files[file.0].runs;
        let before = runs.partition_point(|(start, run)| start + run.count <= chunks.start);
        let mut runs = runs[before..].iter();
        while !chunks.is_empty() {
            let lacking = || Error::Damaged("its recipe lacks a chunk".into());
            let (start, run) = runs.next().ok_or_else(lacking)?;
            let skipped = chunks.start - start;
            let (first, count) = (run.first + skipped, chunks.len().min(run.count - skipped));
            let pack = self.packs.get(run.pack).ok_or_else(lacking)?;
            pack.read(first..first + count, &mut self.reader, content)?;
            chunks.start += count;
        }
        Ok(())
    }
}
