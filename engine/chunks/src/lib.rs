//! The chunk store: process images, cut into pages that are compressed, and shared by content.
//!
//! ```text
//! IMAGE/recipe    the image's files, as runs of chunks
//! IMAGE/DIGEST    each pack that it has chunks in
//! IMAGE/dump      a folder, or a link to one, with CRIU's files until they are packed
//! ```
//!
//! Images share a pack by hard links. So each folder is whole by itself, removing one is always
//! safe, and the filesystem frees a pack with its last user. The crate touches only these folders.

mod choice;
mod hints;
mod open;
mod pack;
mod packing;
mod patch;
mod recipe;
mod transfer;
mod unpacking;

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use turnpoint_model::{Digest, Image, ImageId, Tenant};

use crate::{hints::Hints, recipe::Recipe};
pub use crate::{
    open::{FileId, OpenImage},
    patch::{Origin, Patch},
    transfer::Arrival,
};

/// A page. Only a file's last chunk is shorter.
pub const CHUNK_BYTES: usize = 4096;

/// Of a chunk's content.
pub type Hash = [u8; 32];

/// Each completes "the image …".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("has format {0}, from a newer Turnpoint; upgrade to use it")]
    Newer(u32),
    #[error("cannot be unpacked: {0}")]
    Io(#[from] io::Error),
}

pub struct Packed {
    /// Of its recipe, and so of all its content.
    pub digest: Digest,
    /// What it added to the store.
    pub bytes: u64,
    pub dump_bytes: u64,
}

pub struct Chunks {
    folder: PathBuf,
    hints: Mutex<HashMap<Tenant, Hints>>,
}

impl Chunks {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, hints: Mutex::default() }
    }

    /// Where a new image's files go, as a flat folder, before it is packed.
    pub fn dump_folder(&self, image: ImageId) -> PathBuf {
        self.folder(image).join("dump")
    }

    /// Replaces a dump by its chunks, durably. `like` is an image of the same tenant that is likely
    /// to have most of them. After a failure, remove the image's folder.
    pub fn pack(&self, tenant: &Tenant, image: ImageId, like: Option<Image>) -> io::Result<Packed> {
        self.pack_dump(tenant, image, like, packing::Dump::read(self.dump_folder(image), None)?)
    }

    /// The same for a dump with one more file.
    pub fn pack_with(&self, tenant: &Tenant, image: ImageId, patch: Patch) -> io::Result<Packed> {
        let dump = packing::Dump::read(self.dump_folder(image), Some(patch))?;
        self.pack_dump(tenant, image, None, dump)
    }

    fn pack_dump(
        &self,
        tenant: &Tenant,
        image: ImageId,
        like: Option<Image>,
        dump: packing::Dump,
    ) -> io::Result<Packed> {
        let mut offers = self.with_hints(tenant, |hints| hints.packs_with(dump.distinct()));
        if let Some(like) = like
            && let Ok(recipe) = Recipe::read(&self.folder(like.id), like.digest)
        {
            offers.extend(recipe.packs.into_iter().map(|pack| (pack, like.id)));
        }
        let offers = offers.into_iter().map(|(pack, holder)| (pack, self.folder(holder)));
        let (packed, placed) = dump.pack(&self.folder(image), offers)?;
        packing::sync(&self.folder)?;
        self.with_hints(tenant, |hints| hints.learn(image, placed));
        Ok(packed)
    }

    /// Writes an image's files into an empty folder. Every chunk is checked before it is written.
    pub fn unpack(&self, image: Image, to: &Path) -> Result<(), Error> {
        self.unpack_except(image, to, |_, _| false).map(drop)
    }

    /// `leave` is given each file's name and rough size. Returns whether it left any out.
    pub fn unpack_except(
        &self,
        image: Image,
        to: &Path,
        leave: impl Fn(&str, u64) -> bool,
    ) -> Result<bool, Error> {
        let folder = self.folder(image.id);
        let mut recipe = Recipe::read(&folder, image.digest)?;
        let all = recipe.files.len();
        recipe.files.retain(|file| !leave(&file.name, file.bytes()));
        unpacking::unpack(&folder, &recipe, Some(to)).map(|()| recipe.files.len() < all)
    }

    /// Each one's name and rough size.
    pub fn files(&self, image: Image) -> Result<Vec<(String, u64)>, Error> {
        let recipe = Recipe::read(&self.folder(image.id), image.digest)?;
        Ok(recipe.files.iter().map(|file| (file.name.clone(), file.bytes())).collect())
    }

    /// Roughly, when unpacked.
    pub fn bytes(&self, image: Image) -> Result<u64, Error> {
        Ok(self.files(image)?.iter().map(|(_, bytes)| bytes).sum())
    }

    /// Fails as [`unpack`](Self::unpack) would.
    pub fn check(&self, image: Image) -> Result<(), Error> {
        let folder = self.folder(image.id);
        unpacking::unpack(&folder, &Recipe::read(&folder, image.digest)?, None)
    }

    pub fn folder(&self, image: ImageId) -> PathBuf {
        self.folder.join(image.to_string())
    }

    fn with_hints<T>(&self, tenant: &Tenant, work: impl FnOnce(&mut Hints) -> T) -> T {
        let mut hints = self.hints.lock().unwrap_or_else(PoisonError::into_inner);
        work(hints.entry(tenant.clone()).or_default())
    }
}

/// Fails if the kernel has tried to write out one of a folder's files, and could not. Such a file may
/// have read as zeros, so call this after the last read of a folder that is never synced. Returns
/// their size.
pub fn confirm(folder: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(folder)? {
        let file = File::open(entry?.path())?;
        confirm_file(&file)?;
        bytes += file.metadata()?.len();
    }
    Ok(bytes)
}

pub fn confirm_file(file: &File) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    match unsafe {
        libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
    } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn unreadable(what: impl std::fmt::Display, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        // These say nothing of what is stored.
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Error::Io(cause),
        _ => Error::Damaged(format!("{what} cannot be read: {cause}")),
    }
}
