//! A microVM's images, between Firecracker's files and the chunk store. Each is whole by itself:
//!
//! ```text
//! memory       the guest's pages that are not zeros, with no gaps
//! pages.json   which those are
//! state        Firecracker's record of its processors and devices
//! fit.json     what a host needs to restore it
//! ```

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use turnpoint_chunks::{CHUNK_BYTES, Error as Unreadable, OpenImage, Packed, Patch};
use turnpoint_model::{Digest, ImageId, Tenant};

use super::pages::{self, Pages};
use crate::{Context, Error, Result, Store, state_dir::remove};

pub const MEMORY: &str = "memory";
pub const STATE: &str = "state";
const PAGES: &str = "pages.json";
const DIGEST: &str = "digest";
const MAX_STATE_BYTES: u64 = 64 << 20;

/// An image, with its folder. One that has been copied outlasts any checkpoint.
pub struct Stored {
    pub folder: PathBuf,
    pub digest: Digest,
}

impl Stored {
    pub fn copy_at(folder: PathBuf) -> io::Result<Self> {
        let digest = fs::read_to_string(folder.join(DIGEST))?.parse().map_err(io::Error::other)?;
        Ok(Self { folder, digest })
    }

    /// By hard links. It replaces any other copy that is there, at once.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        let partial = folder.with_added_extension("partial");
        remove(&partial)?;
        let copy = || {
            fs::create_dir(&partial)?;
            for entry in fs::read_dir(&self.folder)? {
                let (from, to) = entry.map(|it| (it.path(), partial.join(it.file_name())))?;
                if !to.ends_with(DIGEST) {
                    fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop))?;
                }
            }
            fs::write(partial.join(DIGEST), self.digest.to_string())?;
            let how = if folder.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
            io::Result::Ok(renameat_with(CWD, &partial, CWD, folder, how)?)
        };
        copy().context("link to the microVM's image").and(remove(&partial))
    }

    pub fn open(&self) -> std::result::Result<OpenImage, Unreadable> {
        OpenImage::open(&self.folder, self.digest)
    }
}

/// What Firecracker has written.
pub struct Dump {
    pub state: File,
    /// The pages that the guest has written since `base`, or since it booted; the others are holes.
    pub diff: File,
    pub base: Option<Stored>,
    pub memory_bytes: u64,
}

impl Dump {
    /// `folder` is the new image's dump folder, with its other files.
    pub fn pack(
        &self,
        store: &Store,
        tenant: &Tenant,
        id: ImageId,
        folder: &Path,
    ) -> Result<Packed> {
        let action = "store the microVM's memory";
        let mut state = Vec::new();
        (&self.state).take(MAX_STATE_BYTES).read_to_end(&mut state).context(action)?;
        if state.len() as u64 == MAX_STATE_BYTES
            || self.diff.metadata().context(action)?.len() != self.memory_bytes
        {
            return Err(Error::Shim("Firecracker wrote a snapshot of the wrong size".into()));
        }
        let written =
            pages::written(&self.diff).context(action)?.iter().map(|it| it.len()).sum::<usize>();
        let is_whole = (written * CHUNK_BYTES) as u64 == self.memory_bytes;
        let (mut earlier, mut known) = (None, Pages::default());
        if let Some(base) = self.base.as_ref().filter(|_| !is_whole) {
            let opened = base.open().and_then(|mut image| Ok((read_pages(&mut image)?, image)));
            let (pages, image) =
                opened.map_err(|error| Error::Shim(format!("the microVM's last image {error}")))?;
            (earlier, known) = (Some((image, &*base.folder)), pages);
        }
        let (pages, chunks) = known.after(&self.diff).context(action)?;
        let pages = serde_json::to_vec(&pages).context(action)?;
        fs::write(folder.join(STATE), state)
            .and_then(|()| fs::write(folder.join(PAGES), pages))
            .context(action)?;
        let packed = store.images.pack_with(
            tenant,
            id,
            Patch { name: MEMORY, chunks, source: &self.diff, earlier },
        )?;
        Ok(Packed { dump_bytes: (written * CHUNK_BYTES) as u64, ..packed })
    }
}

pub fn read_pages(image: &mut OpenImage) -> std::result::Result<Pages, Unreadable> {
    serde_json::from_slice(&image.whole(PAGES)?)
        .map_err(|cause| Unreadable::Damaged(cause.to_string()))
}
