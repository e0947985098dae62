//! The parts of checkpoints, on their way to and from other hosts.

use std::{
    fs::File,
    io::{self, BufRead, Read, Write},
};

use turnpoint_chunks::Arrival;
use turnpoint_filesystem::stream::{self, Source};
use turnpoint_model::{Digest, Image, ImageId, SnapshotId, Tenant};

use crate::{Context, Result, Store, random};

impl Store {
    pub fn has_snapshot(&self, snapshot: SnapshotId) -> bool {
        self.files.mark(snapshot).is_ok()
    }

    pub fn has_image(&self, image: ImageId) -> bool {
        self.images.folder(image).exists()
    }

    /// A snapshot of a cached import, under an id that every host gives to the same files. `None` if that
    /// import is no longer cached.
    pub fn base(&self, tenant: &Tenant, import: Digest) -> Result<Option<SnapshotId>> {
        let copy = SnapshotId::from(random());
        match self
            .files
            .derive(import, copy, &|_| Err(turnpoint_filesystem::Error::Unfit(String::new())))
        {
            Err(turnpoint_filesystem::Error::Unfit(_)) => return Ok(None),
            other => other?,
        }
        let named = stream::identity(&*self.files, copy).and_then(|content| {
            let name = blake3::hash(format!("{} {content}", tenant.0).as_bytes());
            let base = SnapshotId::from(name.as_bytes().as_chunks().0[0]);
            if !self.has_snapshot(base) {
                stream::receive(&*self.files, Some(copy), base, &mut io::empty())?;
            }
            Ok(Some(base))
        });
        Ok(self.files.remove_snapshot(copy).and(named)?)
    }

    pub fn send_files(
        &self,
        source: Source,
        snapshot: SnapshotId,
        out: &mut dyn Write,
    ) -> Result<()> {
        self.check_snapshot(snapshot)?;
        Ok(stream::send(&*self.files, source, snapshot, out)?)
    }

    pub fn receive_files(
        &self,
        onto: Option<SnapshotId>,
        to: SnapshotId,
        streams: &mut dyn BufRead,
    ) -> Result<()> {
        Ok(stream::receive(&*self.files, onto, to, streams)?)
    }

    pub fn packs(&self, image: Image) -> Result<Vec<Digest>> {
        self.images.blame(image.id, self.images.chunks.packs(image))
    }

    /// Whether every chunk of one of its packs is sound. Fails if one that it needs is not.
    pub fn is_intact(&self, image: Image, pack: Digest) -> Result<bool> {
        let is_intact =
            self.images.blame(image.id, self.images.chunks.is_intact(image.id, pack))?;
        if is_intact { Ok(true) } else { self.images.check(image).map(|()| false) }
    }

    /// One of its packs, or else its recipe.
    pub fn open_part_of(&self, image: ImageId, pack: Option<Digest>) -> Result<File> {
        File::open(self.images.chunks.file(image, pack)).context("read the process image")
    }

    /// `parts` are its packs and its recipe, with their sizes. `open` is given the places of those that
    /// `like` cannot lend, and reads them one after another.
    pub fn receive_image<R: Read>(
        &self,
        (image, like): (Image, Option<ImageId>),
        parts: &[(Option<Digest>, u64)],
        open: impl FnOnce(&[usize]) -> R,
    ) -> Result<()> {
        let (chunks, action) = (&self.images.chunks, "receive the process image");
        let mut arrival: Arrival = chunks.expect(random().into()).context(action)?;
        let is_lent = |at: &usize| {
            like.zip(parts[*at].0).is_some_and(|(like, pack)| chunks.lend(like, pack, &arrival))
        };
        let lacking = Vec::from_iter((0..parts.len()).filter(|at| !is_lent(at)));
        let mut input = open(&lacking);
        lacking
            .iter()
            .try_for_each(|&at| arrival.add(parts[at].0, parts[at].1, &mut input))
            .context(action)?;
        self.images.blame(image.id, chunks.welcome(arrival, image))
    }
}
