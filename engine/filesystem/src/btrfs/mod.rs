//! The btrfs back end. Trees, snapshots and cached imports are all subvolumes of one pool:
//!
//! ```text
//! <state>/pool.img                 only if the state directory is not on btrfs
//! <state>/pool/bases/<digest>      read-only: a root tree as imported
//! <state>/pool/snapshots/<id>      read-only
//! <state>/pool/trees/<instance>    writable
//! ```
//!
//! A [`Mark`] is the transaction that made a snapshot. btrfs makes snapshots while it commits,
//! with every writer shut out, so a write is either in the snapshot or in a later transaction.
//!
//! One change never reaches a transaction: a `write` that fails before its first byte sets the
//! file's mtime in memory alone. The counter does not move, and a snapshot has the old mtime.

mod bases;
mod diff;
pub mod disk;
mod pool;
mod quota;
mod search;
mod subvolume;
mod write_out;

use std::{
    io,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
};

use turnpoint_model::{Digest, HeldFile, InstanceId, SandboxId, SnapshotId, Tenant};

pub use self::pool::{PoolOptions, exists, is_btrfs, purge};
use self::{
    diff::Comparison,
    pool::{Pool, SNAPSHOTS},
    quota::Quotas,
    subvolume::Subvolume,
    write_out::WriteOut,
};
use crate::{
    Diff, Error, Filesystem, Mark, Opened, Progress, Result, Tree,
    bases::Bases,
    context::Context,
    folders::{BASES, TREES, make_private_directory},
    import::{self, Fill, Furnisher, Meter, Stack},
};

pub struct Btrfs {
    state_dir: PathBuf,
    pool: Pool,
    bases: Bases,
    quotas: Quotas,
    write_out: WriteOut,
}

impl Btrfs {
    /// Finds, mounts or makes the pool, and drops any import that a crash left half done. The
    /// caller must be the state directory's only user. The pool stays mounted until [`purge`].
    pub fn open(state_dir: &Path, options: PoolOptions) -> Result<Self> {
        make_private_directory(state_dir)?;
        let state_dir = state_dir.canonicalize().on("find", state_dir)?;
        let pool = Pool::open(&state_dir, options)?;
        let bases = Bases::new(bases::list(&pool.path.join(BASES))?);
        let quotas = Quotas::of(&pool.path, pool.is_image())?;
        quotas.remove_empty_groups();
        Ok(Self { write_out: WriteOut::choose(&pool.path), state_dir, pool, bases, quotas })
    }

    /// In a microVM: the pool on its [`disk`], which is mounted there. No other tree shares it.
    pub fn of_disk(mounted: &Path) -> Result<Self> {
        let pool = Pool::open(mounted, PoolOptions::default())?;
        let (bases, quotas) = (Bases::new(Vec::new()), Quotas::of(&pool.path, true)?);
        Ok(Self { write_out: WriteOut::WholePool, state_dir: mounted.into(), pool, bases, quotas })
    }

    fn snapshot_path(&self, snapshot: SnapshotId) -> PathBuf {
        self.pool.path.join(SNAPSHOTS).join(snapshot.to_string())
    }

    fn tree_path(&self, instance: InstanceId) -> PathBuf {
        self.pool.path.join(TREES).join(instance.to_string())
    }

    fn import_cached(
        &self,
        digest: Digest,
        to: SnapshotId,
        progress: &Progress,
        fill: Fill,
    ) -> Result<()> {
        let attempt = || {
            let imported = self.bases.snapshot(self, digest, to, &|root| {
                fill(root, &Meter::new(progress, &|| self.pool.keep_headroom()))
            });
            self.pool.explain(imported)
        };
        let mut imported = attempt();
        if matches!(imported, Err(Error::NoSpace(_))) {
            // The cache may hold the space, or a sandbox that has just been removed.
            self.bases.trim(self, 0)?;
            self.pool.reclaim()?;
            progress.files.store(0, Ordering::Relaxed);
            progress.bytes.store(0, Ordering::Relaxed);
            imported = attempt();
        }
        if matches!(imported, Err(Error::NoSpace(_))) {
            // Running sandboxes need the space that the failed copy took.
            self.pool.reclaim()?;
        }
        imported
    }

    fn compare<T>(
        &self,
        old: SnapshotId,
        new: SnapshotId,
        question: impl FnOnce(&Comparison) -> io::Result<T>,
    ) -> Result<T> {
        let before = Subvolume::open_snapshot(self.snapshot_path(old))?;
        let after = Subvolume::open_snapshot(self.snapshot_path(new))?;
        let mark = before.info()?.created;
        let answer = if after.info()?.created < mark {
            Err(io::Error::new(io::ErrorKind::InvalidInput, "they are in the wrong order"))
        } else {
            question(&Comparison::new(&before.file, &after.file, mark))
        };
        answer.doing(|| format!("compare snapshot {old} with {new}"))
    }
}

impl Filesystem for Btrfs {
    fn import(
        &self,
        tenant: &Tenant,
        source: &Path,
        to: SnapshotId,
        progress: &Progress,
    ) -> Result<Digest> {
        let ours = [&*self.state_dir, &self.pool.path.join(BASES)];
        import::from_path(tenant, source, &ours, |digest, fill| {
            self.import_cached(digest, to, progress, fill)
        })
    }

    fn import_layers(
        &self,
        tenant: &Tenant,
        identity: &str,
        to: SnapshotId,
        progress: &Progress,
        fill: &dyn Fn(&Stack) -> Result<()>,
    ) -> Result<()> {
        import::from_layers(tenant, identity, fill, |digest, fill| {
            self.import_cached(digest, to, progress, fill)
        })
    }

    fn derive(
        &self,
        digest: Digest,
        to: SnapshotId,
        fill: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        self.import_cached(digest, to, &Progress::default(), &|folder, _| fill(folder))
    }

    fn furnish(
        &self,
        tree: InstanceId,
        progress: &Progress,
        work: &mut dyn FnMut(&Furnisher) -> Result<()>,
    ) -> Result<()> {
        let keep_headroom = || self.pool.keep_headroom();
        let meter = Meter::new(progress, &keep_headroom);
        self.pool.explain(work(&Furnisher::new(&self.tree_path(tree), &self.state_dir, &meter)?))
    }

    fn clone_tree(&self, from: SnapshotId, to: InstanceId) -> Result<Tree> {
        let snapshot = Subvolume::open_snapshot(self.snapshot_path(from))?;
        self.pool.insist(|| snapshot.writable_clone(self.tree_path(to)))?;
        self.tree(to)
    }

    fn tree(&self, instance: InstanceId) -> Result<Tree> {
        let tree = Subvolume::open(self.tree_path(instance))?;
        Ok(Tree { volume: tree.info()?.id, path: tree.path })
    }

    fn limit(&self, tree: InstanceId, sandbox: SandboxId, bytes: u64) -> Result<()> {
        self.quotas.limit(self.tree(tree)?.volume, sandbox, bytes)
    }

    fn start_reclaiming(&self) -> Result<()> {
        self.pool.start_reclaiming()
    }

    fn flush(&self, instance: InstanceId) -> Result<()> {
        self.pool.explain(Subvolume::open(self.tree_path(instance))?.sync())
    }

    fn snapshot(&self, instance: InstanceId, to: SnapshotId) -> Result<Mark> {
        let tree = Subvolume::open(self.tree_path(instance))?;
        Ok(self.pool.insist(|| tree.snapshot(self.snapshot_path(to)))?.info()?.created)
    }

    fn read(&self, snapshot: SnapshotId) -> Result<Opened<'_>> {
        let root = Subvolume::open_snapshot(self.snapshot_path(snapshot))?.file;
        Ok(Opened { root, _hold: Box::new(()) })
    }

    fn mark(&self, snapshot: SnapshotId) -> Result<Mark> {
        Ok(Subvolume::open(self.snapshot_path(snapshot))?.info()?.created)
    }

    fn moved_since(&self, instance: InstanceId, mark: Mark) -> Result<bool> {
        let tree = Subvolume::open(self.tree_path(instance))?;
        // The counter never falls, so only a "no" has to wait for the flush.
        if tree.info()?.changed > mark {
            return Ok(true);
        }
        self.pool.explain(self.write_out.run(&tree))?;
        Ok(tree.info()?.changed > mark)
    }

    fn differs(&self, old: SnapshotId, new: SnapshotId) -> Result<bool> {
        self.compare(old, new, |pair| Ok(pair.changes().try_next()?.is_some()))
    }

    fn diff(&self, old: SnapshotId, new: SnapshotId) -> Result<Diff> {
        self.compare(old, new, diff::list)
    }

    fn disturbed(
        &self,
        old: SnapshotId,
        new: SnapshotId,
        held: &[HeldFile],
    ) -> Result<Option<Vec<u8>>> {
        self.compare(old, new, |pair| diff::disturbed(pair, held))
    }

    fn touched(&self, old: SnapshotId, new: SnapshotId, held: &[HeldFile]) -> Result<bool> {
        self.compare(old, new, |pair| diff::touched(pair, held))
    }

    fn remove_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        self.pool.insist(|| subvolume::destroy(&self.snapshot_path(snapshot)))
    }

    fn remove_tree(&self, instance: InstanceId) -> Result<()> {
        self.pool.insist(|| subvolume::destroy(&self.tree_path(instance)))
    }

    fn snapshots(&self) -> Result<Vec<SnapshotId>> {
        subvolume::list(&self.pool.path.join(SNAPSHOTS))
    }

    fn trees(&self) -> Result<Vec<InstanceId>> {
        subvolume::list(&self.pool.path.join(TREES))
    }

    fn keep_headroom(&self) -> Result<()> {
        let kept = self.pool.keep_headroom();
        if matches!(kept, Err(Error::NoSpace(_))) {
            // The cache would keep a removed sandbox's files, and a user has no way to empty it.
            self.bases.trim(self, 0)?;
            self.pool.start_reclaiming()?;
        }
        kept
    }
}
