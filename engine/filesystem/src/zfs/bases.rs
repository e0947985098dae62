//! Cached imports, each in a dataset of its own.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use turnpoint_model::{Digest, SnapshotId};
use turnpoint_zfs::Request;

use super::{
    Pool,
    index::Thing,
    lineage::{Dataset, Key},
};
use crate::{Result, bases::Shelf, context::Context};

impl Pool {
    /// A new dataset that `fill` has filled. After a failure it is retired.
    pub fn fill_base(&self, fill: &dyn Fn(&Path) -> Result<()>) -> Result<Key> {
        let key = Key::Base(fastrand::u64(..));
        let name = self.index.change(|state| {
            state.lineage.add(key, Dataset::default());
            state.name(key)
        });
        let made = self.home.helpers.run(Request::Create(name.clone()));
        let filled =
            made.and_then(|()| self.mounts.mount(key, &name)).doing(|| format!("make {name}"));
        let filled = filled.and_then(|root| {
            DirBuilder::new().mode(0o755).create(&root).on("create", &root)?;
            fill(&root)
        });
        filled.and(self.mounts.unmount(key)).map(|()| key).inspect_err(|_| self.retire(key))
    }

    fn base(&self, digest: Digest) -> Option<Key> {
        self.index.lock().imports.iter().find(|import| import.0 == digest).map(|import| import.1)
    }

    pub fn snapshot_base(&self, key: Key, to: SnapshotId) -> Result<()> {
        let held = self.index.hold([Thing::Dataset(key)]);
        held.and_then(|(_hold, [name])| self.take_snapshot(key, &name, to))
            .doing(|| format!("take snapshot {to}"))
    }
}

impl Shelf for Pool {
    fn has(&self, digest: Digest) -> bool {
        let name = self.base(digest).map(|key| self.index.lock().import_name(key, digest));
        name.is_some_and(|name| self.home.helpers.get(&name, []).is_ok())
    }

    fn build(&self, digest: Digest, fill: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
        self.destroy(digest)?;
        let key = self.fill_base(fill)?;
        let name = self.index.lock().import_name(key, digest);
        let sealed = self.home.helpers.run(Request::Snapshot(name.clone()));
        sealed.inspect_err(|_| self.retire(key)).doing(|| format!("make {name}"))?;
        self.index.lock().imports.push((digest, key));
        Ok(())
    }

    fn snapshot(&self, digest: Digest, to: SnapshotId) -> Result<()> {
        let key = self.base(digest).ok_or(rustix::io::Errno::NOENT);
        self.snapshot_base(key.doing(|| format!("find the import {digest}"))?, to)
    }

    fn destroy(&self, digest: Digest) -> Result<()> {
        let Some(key) = self.base(digest) else { return Ok(()) };
        let name = self.index.lock().import_name(key, digest);
        // Someone's hold on it must not stop other imports.
        if let Err(cause) = self.home.helpers.run(Request::DestroySnapshots(vec![name.clone()])) {
            tracing::warn!(snapshot = name, %cause, "an import stays until the next start");
        }
        self.index.lock().imports.retain(|import| import.1 != key);
        self.retire(key);
        Ok(())
    }
}
