//! Process images, between CRIU's plain files and the chunk store.

use std::{
    cell::RefCell,
    collections::HashSet,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use turnpoint_chunks::{Chunks, OpenImage, Packed, Patch};
use turnpoint_model::{Image, ImageId, Tenant};
use turnpoint_wire::shim::{EAGER_NAME, Stored};

use super::memory::MemoryFolder;
use crate::{Context, Error, Result, state_dir::remove};

/// A process with less memory is restored at once.
const LAZY_BYTES: u64 = 24 << 20;
const SMALL_BYTES: u64 = 64 << 20;

pub struct Images {
    pub(super) chunks: Chunks,
    /// As far as reads have shown.
    damaged: Mutex<HashSet<ImageId>>,
}

/// An instance's own copy of an image's files.
pub struct Unpacked {
    pub path: PathBuf,
    memory: Option<MemoryFolder>,
    /// Set if files were left for a lazy restore.
    pub stored: Option<Stored>,
    /// It lacks what [`Images::unpack_pages`] adds.
    pub pages_follow: bool,
}

impl Images {
    pub fn new(folder: PathBuf) -> Self {
        Self { chunks: Chunks::new(folder), damaged: Mutex::default() }
    }

    /// An empty folder for a dump, which is `memory` if that is given. It must last until the pack.
    pub fn begin(&self, image: ImageId, memory: Option<&MemoryFolder>) -> Result<PathBuf> {
        let dump = self.chunks.dump_folder(image);
        let made = fs::create_dir(self.chunks.folder(image)).and_then(|()| match memory {
            Some(memory) => symlink(memory.path(), &dump),
            None => make_folder(&dump),
        });
        made.context("make a folder for the process image").map(|()| dump)
    }

    /// Makes a folder that CRIU can take for the parent of a dump. It reads none of its pages.
    pub fn outline(&self, image: Image, to: &Path) -> Result<()> {
        remove(to)?;
        fs::create_dir(to).context("make a folder for the process image")?;
        let left = RefCell::new(Vec::new());
        let leave = |name: &str, _| {
            left.borrow_mut().extend(is_pages(name).then(|| to.join(name)));
            !name.starts_with("pagemap-") && name != "inventory.img"
        };
        self.blame(image.id, self.chunks.unpack_except(image, to, leave))?;
        left.take().iter().try_for_each(|it| fs::write(it, "")).context("outline the last image")
    }

    /// Makes a dump whole that was made on such an outline.
    pub fn fill(&self, image: ImageId, parent: Image) -> Result<()> {
        let opened = OpenImage::open(&self.chunks.folder(parent.id), parent.digest);
        let (dump, mut parent) = (self.chunks.dump_folder(image), self.blame(parent.id, opened)?);
        turnpoint_shim::fill_from_parent(&dump, &mut parent).context("store the process image")
    }

    pub fn pack(&self, tenant: &Tenant, image: ImageId, parent: Option<Image>) -> Result<Packed> {
        self.chunks.pack(tenant, image, parent).context("store the process image")
    }

    pub fn pack_with(&self, tenant: &Tenant, image: ImageId, patch: Patch) -> Result<Packed> {
        self.chunks.pack_with(tenant, image, patch).context("store the microVM's memory")
    }

    pub fn folder(&self, image: ImageId) -> PathBuf {
        self.chunks.folder(image)
    }

    /// A small image goes into memory. A large one goes into the instance's folder, if there is room:
    /// a full disk must not block the way back.
    pub fn unpack(&self, image: Image, instance: &Path, lazily: bool) -> Result<Unpacked> {
        let (folder, files) = (self.chunks.folder(image.id), self.chunks.files(image));
        let files = self.blame(image.id, files)?;
        let lazily =
            lazily && !self.is_known_damaged(image.id) && !folder.join(EAGER_NAME).exists();
        let can_wait = |name: &str, bytes| lazily && is_pages(name) && bytes >= LAZY_BYTES;
        let is_lazy = files.iter().any(|(name, bytes)| can_wait(name, *bytes));
        let is_small = !is_lazy && files.iter().map(|it| it.1).sum::<u64>() <= SMALL_BYTES;
        // CRIU reads System V segments as it makes the namespaces.
        let pages_follow = is_small && !files.iter().any(|it| it.0.starts_with("pagemap-shmem-"));
        let fill = |path: PathBuf, memory| {
            let leave = |name: &str, bytes| can_wait(name, bytes) || pages_follow && is_pages(name);
            self.blame(image.id, self.chunks.unpack_except(image, &path, leave))?;
            let stored = is_lazy
                .then(|| Stored { folder: folder.clone(), digest: image.digest.to_string() });
            Ok(Unpacked { path, memory, stored, pages_follow })
        };
        let action = "make a folder for the process image";
        if !is_small {
            let path = instance.join("image");
            match make_folder(&path).context(action).and_then(|()| fill(path.clone(), None)) {
                Err(error) if error.is_no_space() => remove(&path)?,
                other => return other,
            }
        }
        let memory = MemoryFolder::new().context(action)?;
        fill(memory.path(), Some(memory))
    }

    /// For a copy whose pages follow. No file has its name before it is whole.
    pub fn unpack_pages(&self, image: Image, copy: &Path) -> Result<()> {
        let (partial, action) = (copy.join("partial"), "unpack the process image");
        fs::create_dir(&partial).context(action)?;
        self.blame(image.id, self.chunks.unpack_except(image, &partial, |it, _| !is_pages(it)))?;
        let files = fs::read_dir(&partial).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let rename = |file: &fs::DirEntry| fs::rename(file.path(), copy.join(file.file_name()));
        files.and_then(|files| files.iter().try_for_each(rename)).context(action)
    }

    pub fn check(&self, image: Image) -> Result<()> {
        self.blame(image.id, self.chunks.check(image))
    }

    pub fn bytes(&self, image: Image) -> Result<u64> {
        self.blame(image.id, self.chunks.bytes(image))
    }

    pub fn is_known_damaged(&self, image: ImageId) -> bool {
        self.damaged().contains(&image)
    }

    pub fn remove(&self, image: ImageId) -> Result<()> {
        self.damaged().remove(&image);
        remove(&self.chunks.folder(image))
    }

    /// Words the failure of a read, and remembers damage.
    pub fn blame<T>(
        &self,
        id: ImageId,
        read: std::result::Result<T, turnpoint_chunks::Error>,
    ) -> Result<T> {
        use turnpoint_chunks::Error::{Damaged, Io, Newer};

        let image = format!("the process image {}", self.chunks.folder(id).display());
        read.map_err(|error| match error {
            Damaged(_) => {
                self.damaged().insert(id);
                Error::Corrupt(format!("{image} {error}"))
            }
            Newer(_) => Error::Newer(format!("{image} {error}")),
            Io(cause) => Error::Io { action: format!("unpack {image}"), cause },
        })
    }

    fn damaged(&self) -> MutexGuard<'_, HashSet<ImageId>> {
        self.damaged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Unpacked {
    /// Call once it has been restored from, and before anything runs.
    pub fn finish(self) -> Result<()> {
        if self.memory.is_some() {
            return Ok(());
        }
        turnpoint_chunks::confirm(&self.path).context("unpack the process image")?;
        remove(&self.path)
    }
}

fn is_pages(name: &str) -> bool {
    name.starts_with("pages-")
}

/// Restored tasks read it as the sandbox's root, through a descriptor that CRIU gives them.
fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
}
