//! Where the parts of checkpoints are kept. Which of them are still needed is the catalog's to say.

mod blobs;
mod check;
mod export;
mod images;
mod memory;
mod new_parts;
mod transfer;

pub use blobs::Blobs;
pub use check::Checked;
pub use export::{Export, Import};
pub(crate) use images::Images;
pub(crate) use memory::MemoryFolder;
pub(crate) use new_parts::NewParts;
use turnpoint_filesystem::Filesystem;
use turnpoint_model::{Parts, SandboxId};

use crate::{
    Result, StateDir,
    state_dir::{BLOBS, IMAGES},
};

pub struct Store {
    pub state: StateDir,
    pub files: Box<dyn Filesystem>,
    pub(crate) images: Images,
    pub counters: crate::Counters,
}

impl Store {
    pub fn blobs(&self, sandbox: SandboxId) -> Blobs {
        Blobs(self.state.blobs(sandbox))
    }

    pub fn sandboxes_with_blobs(&self) -> Result<Vec<SandboxId>> {
        self.state.list(BLOBS)
    }

    pub fn parts(&self) -> Result<Parts> {
        let (snapshots, images) = (self.files.snapshots()?, self.state.list(IMAGES)?);
        Ok(Parts {
            snapshots: snapshots.into_iter().collect(),
            images: images.into_iter().collect(),
        })
    }

    pub fn remove(&self, parts: &Parts) -> Result<()> {
        parts.images.iter().try_for_each(|&image| self.images.remove(image))?;
        Ok(parts.snapshots.iter().try_for_each(|&snapshot| self.files.remove_snapshot(snapshot))?)
    }
}
