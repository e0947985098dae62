//! Process images, between CRIU's plain files and the chunk store.

use std::{
    cell::RefCell,
    collections::HashSet,
    fs, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};
use turnpoint_chunks::{Chunks, OpenImage, Packed};
use turnpoint_model::{Image, ImageId, Tenant};
use turnpoint_wire::shim::{EAGER_NAME, Stored};

use crate::{Context, Error, Result, state_dir::remove};

/// A process with less memory is restored at once.
const LAZY_BYTES: u64 = 24 << 20;

pub struct Images {
    chunks: Chunks,
    /// As far as reads have shown.
    damaged: Mutex<HashSet<ImageId>>,
}

/// An instance's own copy of an image's files.
pub struct Unpacked {
    pub path: PathBuf,
    /// A tmpfs that is mounted nowhere, and so goes with this.
    memory: Option<OwnedFd>,
    /// Set if files were left for a lazy restore.
    pub stored: Option<Stored>,
}

impl Images {
    pub fn new(folder: PathBuf) -> Self {
        Self { chunks: Chunks::new(folder), damaged: Mutex::default() }
    }

    /// An empty folder for a dump.
    pub fn begin(&self, image: ImageId) -> Result<PathBuf> {
        let dump = self.chunks.dump_folder(image);
        let made = fs::create_dir(self.chunks.folder(image)).and_then(|()| make_folder(&dump));
        made.context("make a folder for the process image").map(|()| dump)
    }

    /// Makes a folder that CRIU can take for the parent of a dump. It reads none of its pages.
    pub fn outline(&self, image: Image, to: &Path) -> Result<()> {
        remove(to)?;
        fs::create_dir(to).context("make a folder for the process image")?;
        let left = RefCell::new(Vec::new());
        let leave = |name: &str, _| {
            left.borrow_mut().extend(name.starts_with("pages-").then(|| to.join(name)));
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

    /// Into an instance's folder; or into memory, since a full disk must not block the way back.
    pub fn unpack(&self, image: Image, instance: &Path, lazily: bool) -> Result<Unpacked> {
        let folder = self.chunks.folder(image.id);
        let lazily =
            lazily && !self.is_known_damaged(image.id) && !folder.join(EAGER_NAME).exists();
        let can_wait =
            |name: &str, bytes| lazily && name.starts_with("pages-") && bytes >= LAZY_BYTES;
        let fill = |copy: io::Result<Unpacked>| -> Result<Unpacked> {
            let copy = copy.context("make a folder for the process image")?;
            let is_lazy =
                self.blame(image.id, self.chunks.unpack_except(image, &copy.path, can_wait))?;
            let stored = is_lazy
                .then(|| Stored { folder: folder.clone(), digest: image.digest.to_string() });
            Ok(Unpacked { stored, ..copy })
        };
        let path = instance.join("image");
        match fill(make_folder(&path).map(|()| Unpacked {
            path: path.clone(),
            memory: None,
            stored: None,
        })) {
            Err(error) if error.is_no_space() => {
                remove(&path).and_then(|()| fill(Unpacked::in_memory()))
            }
            other => other,
        }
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

    fn blame<T>(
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
    fn in_memory() -> io::Result<Self> {
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&tmpfs, "mode", "755")?;
        fsconfig_create(&tmpfs)?;
        let root = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), root.as_raw_fd());
        Ok(Self { path: path.into(), memory: Some(root), stored: None })
    }

    /// Call once it has been restored from, and before anything runs.
    pub fn finish(self) -> Result<()> {
        if self.memory.is_some() {
            return Ok(());
        }
        turnpoint_chunks::confirm(&self.path).context("unpack the process image")?;
        remove(&self.path)
    }
}

/// Restored tasks read it as the sandbox's root, through a descriptor that CRIU gives them.
fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
}
