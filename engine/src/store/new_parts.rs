//! What a cut has added to the store, until it is committed.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use turnpoint_filesystem::Mark;
use turnpoint_model::{ImageId, InstanceId, Parts, SavedState, SnapshotId};

use super::{MemoryFolder, Store};
use crate::{Result, random};

/// Snapshots and images that a cut has made. Those that it does not keep go when this is dropped.
pub struct NewParts {
    pub store: Arc<Store>,
    parts: Parts,
    /// It has the dump, until that is packed.
    memory: Option<MemoryFolder>,
}

impl NewParts {
    pub fn new(store: &Arc<Store>) -> Self {
        Self { store: store.clone(), parts: Parts::default(), memory: None }
    }

    pub fn snapshot(&mut self, instance: InstanceId) -> Result<(SnapshotId, Mark)> {
        let id = SnapshotId::from(random());
        Ok((id, self.snapshot_as(instance, id)?))
    }

    pub fn snapshot_as(&mut self, instance: InstanceId, id: SnapshotId) -> Result<Mark> {
        self.parts.snapshots.insert(id);
        Ok(self.store.files.snapshot(instance, id)?)
    }

    /// An empty folder for a dump of about this size, if that is known.
    pub fn image(&mut self, bytes: Option<u64>) -> Result<(ImageId, PathBuf)> {
        let id = ImageId::from(random());
        self.parts.images.insert(id);
        self.memory = bytes.and_then(MemoryFolder::if_room_for);
        Ok((id, self.store.images.begin(id, self.memory.as_ref())?))
    }

    pub fn keep(&mut self, state: &SavedState) {
        let kept = state.parts();
        self.parts.snapshots =
            BTreeSet::from_iter(self.parts.snapshots.difference(&kept.snapshots).copied());
        self.parts.images =
            BTreeSet::from_iter(self.parts.images.difference(&kept.images).copied());
    }
}

impl Drop for NewParts {
    fn drop(&mut self) {
        if let Err(error) = self.store.remove(&self.parts) {
            tracing::warn!(%error, "unused parts stay until the daemon next starts");
        }
    }
}
