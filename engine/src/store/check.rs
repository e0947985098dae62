//! Reads a checkpoint's parts as a restore would, and runs nothing.

use std::{collections::HashMap, io::ErrorKind};

use turnpoint_model::{Digest, ImageId, Manifest, SandboxId, SavedState, SnapshotId};

use crate::{Error, Result, Store};

/// What is wrong with each part of one sandbox that has been read, since checkpoints share most.
#[derive(Default)]
pub struct Checked(HashMap<Part, Option<String>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Snapshot(SnapshotId),
    Image(ImageId),
    Blob(Digest),
}

impl Checked {
    fn part(&mut self, part: Part, read: impl FnOnce() -> Result<()>) -> Result<()> {
        let damage = match self.0.get(&part) {
            Some(damage) => damage.clone(),
            None => match read() {
                Err(Error::Corrupt(why)) => Some(why),
                other => other.map(|()| None)?,
            },
        };
        self.0.insert(part, damage.clone());
        damage.map_or(Ok(()), |why| Err(Error::Corrupt(why)))
    }
}

impl Store {
    /// Fails with `Corrupt` if it is damaged. The data of its files is left to the filesystem.
    pub fn check(
        &self,
        sandbox: SandboxId,
        manifest: &Manifest,
        checked: &mut Checked,
    ) -> Result<()> {
        let (snapshot, blobs) = (manifest.state.snapshot, self.blobs(sandbox));
        checked.part(Part::Snapshot(snapshot), || self.check_snapshot(snapshot))?;
        if let Some(image) = manifest.state.image {
            checked.part(Part::Image(image.id), || self.images.check(image))?;
        }
        // A restore does without fingerprints.
        let state = SavedState { fingerprints: None, ..manifest.state.clone() };
        let needed = Manifest { state, ..manifest.clone() };
        needed.blobs().try_for_each(|it| checked.part(Part::Blob(it), || blobs.get(it).map(drop)))
    }

    pub(crate) fn check_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        match self.files.mark(snapshot) {
            Err(turnpoint_filesystem::Error::Io { cause, .. })
                if cause.kind() == ErrorKind::NotFound =>
            {
                Err(Error::Corrupt(format!("the snapshot {snapshot} is gone")))
            }
            other => Ok(other.map(drop)?),
        }
    }
}
