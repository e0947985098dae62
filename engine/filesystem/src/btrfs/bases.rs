//! Cached imports. A tree is built in `<digest>.partial` and gets its real name from a snapshot, which
//! is atomic and durable.

use std::path::{Path, PathBuf};

use turnpoint_model::{Digest, SnapshotId};

use super::{
    Btrfs,
    subvolume::{self, Subvolume},
};
use crate::{Result, bases::Shelf, folders::BASES};

/// Oldest first. It drops any that a crash left half done.
pub fn list(directory: &Path) -> Result<Vec<Digest>> {
    let mut found = Vec::new();
    for name in subvolume::list::<String>(directory)? {
        let path = directory.join(&name);
        match name.parse::<Digest>() {
            Ok(digest) => found.push((Subvolume::open(path)?.info()?.created, digest)),
            Err(_) if name.ends_with(".partial") => subvolume::destroy(&path)?,
            Err(_) => {}
        }
    }
    found.sort();
    Ok(found.into_iter().map(|(_, digest)| digest).collect())
}

impl Btrfs {
    fn base_path(&self, digest: Digest) -> PathBuf {
        self.pool.path.join(BASES).join(digest.to_string())
    }
}

impl Shelf for Btrfs {
    fn has(&self, digest: Digest) -> bool {
        Subvolume::open_snapshot(self.base_path(digest)).is_ok()
    }

    fn build(&self, digest: Digest, fill: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
        let path = self.base_path(digest);
        let partial = path.with_extension("partial");
        subvolume::destroy(&path)?;
        subvolume::destroy(&partial)?;
        let built = Subvolume::create(partial.clone())
            .and_then(|staging| fill(&staging.path).and_then(|()| staging.snapshot(path)));
        if let Err(error) = subvolume::destroy(&partial) {
            tracing::warn!(%error, "an import's working copy stays until the next start");
        }
        built.map(drop)
    }

    fn snapshot(&self, digest: Digest, to: SnapshotId) -> Result<()> {
        Subvolume::open_snapshot(self.base_path(digest))?.snapshot(self.snapshot_path(to)).map(drop)
    }

    fn destroy(&self, digest: Digest) -> Result<()> {
        subvolume::destroy(&self.base_path(digest))
    }
}
