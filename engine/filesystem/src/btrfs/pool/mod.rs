//! The btrfs filesystem that holds the subvolumes: the host's own, or one in an image file.

mod growth;
mod image;
mod loop_device;
mod purge;

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use linux_raw_sys::btrfs::{BTRFS_ORPHAN_ITEM_KEY, BTRFS_ORPHAN_OBJECTID};

use self::image::Image;
pub use self::{image::mkfs, loop_device::LoopDevice, purge::purge};
use super::search::{Key, Searcher};
use crate::{
    Error, Result,
    context::{Context, explain_full, shown},
    folders::{BASES, POOL, TREES, is_mount_point, make_private_directory},
    sys::btrfs as sys,
};

pub const SNAPSHOTS: &str = "snapshots";

/// With less than this free, a pool that cannot grow counts as full.
const FULL_BELOW_BYTES: u64 = 8 << 20;
const RECLAIM_PATIENCE: Duration = Duration::from_secs(10);

/// The size of the image. Neither applies when the state directory is on btrfs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolOptions {
    /// The size of a new image. The pool grows so as to keep at least half this much free.
    pub initial_bytes: u64,
    /// The size at which it stops growing for files. It may add 64 MiB so that snapshots and
    /// removals still work. An image that is larger already is not shrunk.
    pub max_bytes: Option<u64>,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self { initial_bytes: 4 << 30, max_bytes: None }
    }
}

/// Whether `path` is on btrfs, or would be if it were made.
pub fn is_btrfs(path: &Path) -> bool {
    let Ok(path) = std::path::absolute(path) else { return false };
    let nearest = path.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    nearest.is_some_and(|stats| stats.f_type as u32 == linux_raw_sys::general::BTRFS_SUPER_MAGIC)
}

pub struct Pool {
    pub path: PathBuf,
    root: File,
    image: Option<Image>,
}

/// Whether a state directory has kept files on btrfs.
pub fn exists(state_dir: &Path) -> bool {
    state_dir.join(image::NAME).exists() || state_dir.join(POOL).join(SNAPSHOTS).exists()
}

impl Pool {
    pub fn open(state_dir: &Path, options: PoolOptions) -> Result<Self> {
        let path = state_dir.join(POOL);
        let image_path = state_dir.join(image::NAME);
        let has_image = image_path.try_exists().on("look for", &image_path)?;
        let image = if has_image || !is_btrfs(&path) {
            if !has_image {
                image::create(&image_path, options)?;
            }
            Some(Image::mount(image_path, &path, options)?)
        } else {
            None
        };
        for directory in [BASES, SNAPSHOTS, TREES] {
            make_private_directory(&path.join(directory))?;
        }
        // Trees hold setuid programs that sandboxes wrote.
        fs::set_permissions(&path, Permissions::from_mode(0o700)).on("restrict", &path)?;
        Ok(Self { root: File::open(&path).on("open", &path)?, path, image })
    }

    pub fn is_image(&self) -> bool {
        self.image.is_some()
    }

    /// Grows the image if it is filling up. Fails with `NoSpace` only when the pool is full.
    pub fn keep_headroom(&self) -> Result<()> {
        if let Some(image) = &self.image {
            image.grow_if_needed(&self.root)?;
        }
        if available_bytes(&self.root).on("measure", &self.path)? < FULL_BELOW_BYTES {
            return Err(Error::NoSpace(self.why_full()));
        }
        Ok(())
    }

    /// Runs work that needs only metadata, for which a sandbox's files may have left no room.
    pub fn insist<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            match (self.explain(work()), &self.image) {
                (Err(Error::NoSpace(_)), Some(image)) if image.grow_for_metadata(&self.root) => {}
                (result, _) => return result,
            }
        }
    }

    /// Turns "no space left on device" into an error that says what to do.
    pub fn explain<T>(&self, result: Result<T>) -> Result<T> {
        explain_full(result, || self.why_full())
    }

    fn why_full(&self) -> String {
        let pool = shown(&self.path);
        match self.image.as_ref().and_then(|image| image.limit_reached(&self.root)) {
            Some(max_bytes) => format!(
                "the pool {pool} is full, at its limit of {} MiB; free space by removing \
                 sandboxes, or raise the limit with `serve --pool-max`",
                max_bytes >> 20
            ),
            None => format!(
                "the pool {pool} is full, and so is the disk that holds it; free space on that \
                 disk, or remove sandboxes"
            ),
        }
    }

    /// Has btrfs free removed subvolumes now, instead of after its next periodic commit.
    pub fn start_reclaiming(&self) -> Result<()> {
        self.explain(sys::sync_and_clean(&self.root).on("flush", &self.path))
    }

    /// Waits for the space of removed subvolumes, but not for ever: one that is still open is
    /// not freed until it is closed.
    pub fn reclaim(&self) -> Result<()> {
        let deadline = Instant::now() + RECLAIM_PATIENCE;
        let roots = Searcher::of_roots(&self.root);
        let orphans = i64::from(BTRFS_ORPHAN_OBJECTID).cast_unsigned();
        let removed = Key::span(orphans, BTRFS_ORPHAN_ITEM_KEY..=BTRFS_ORPHAN_ITEM_KEY);
        loop {
            let done = roots.items(removed.clone()).try_next().on("inspect", &self.path)?.is_none();
            // Freed extents become usable only with the commit that follows.
            self.start_reclaiming()?;
            if done || Instant::now() > deadline {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}

fn available_bytes(filesystem: &File) -> io::Result<u64> {
    let stats = rustix::fs::fstatvfs(filesystem)?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}
