//! Where datasets are mounted:
//!
//! ```text
//! <state>/pool                      a tmpfs, whose mounts reach the shims' namespaces
//! <state>/pool/trees/<instance>     a tree's dataset
//! <state>/pool/bases/<number>       one that is being imported into
//! ```
//!
//! The files are in the folder `root` of each. That keeps `.zfs`, and with it all earlier snapshots,
//! out of a sandbox's reach.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};

use super::lineage::Key;
use crate::{
    Result,
    context::{Context, unless_missing},
    folders::{BASES, POOL, TREES, is_mount_point, make_private_directory},
};

pub const ROOT: &str = "root";

pub struct Mounts(PathBuf);

impl Mounts {
    pub fn of(state_dir: &Path) -> Self {
        Self(state_dir.join(POOL))
    }

    /// Also unmounts any import that a crash left half done.
    pub fn prepare(&self) -> Result<()> {
        let pool = &self.0;
        make_private_directory(pool)?;
        if !is_mount_point(pool) {
            mount("turnpoint", pool, "tmpfs", MountFlags::NODEV, c"mode=700").on("mount", pool)?;
        }
        mount_change(pool, MountPropagationFlags::SHARED).on("share", pool)?;
        [BASES, TREES].into_iter().try_for_each(|it| make_private_directory(&pool.join(it)))?;
        self.clear(BASES)
    }

    pub fn bases(&self) -> PathBuf {
        self.0.join(BASES)
    }

    pub fn point(&self, key: Key) -> PathBuf {
        match key {
            Key::Tree(instance) => self.0.join(TREES).join(instance.to_string()),
            Key::Base(number) => self.bases().join(number.to_string()),
        }
    }

    /// Returns the folder that has its files. Succeeds if it is mounted already.
    pub fn mount(&self, key: Key, dataset: &str) -> io::Result<PathBuf> {
        let point = self.point(key);
        if !is_mount_point(&point) {
            fs::create_dir_all(&point)?;
            mount(dataset, &point, "zfs", MountFlags::NOATIME | MountFlags::NODEV, None)?;
        }
        Ok(point.join(ROOT))
    }

    pub fn unmount(&self, key: Key) -> Result<()> {
        remove(&self.point(key))
    }

    pub fn purge(&self) -> Result<()> {
        [BASES, TREES].into_iter().try_for_each(|folder| self.clear(folder))?;
        remove(&self.0)
    }

    fn clear(&self, folder: &str) -> Result<()> {
        let points = fs::read_dir(self.0.join(folder)).into_iter().flatten().flatten();
        points.map(|entry| entry.path()).try_for_each(|point| remove(&point))
    }
}

fn remove(point: &Path) -> Result<()> {
    while is_mount_point(point) {
        unmount(point, UnmountFlags::DETACH).on("unmount", point)?;
    }
    // This also detaches the copies of the mount in other namespaces.
    unless_missing(fs::remove_dir(point)).on("remove", point)
}
