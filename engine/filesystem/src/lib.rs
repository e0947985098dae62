//! Where sandboxes' files live: a snapshotting filesystem, and the import of root trees into it.
//!
//! Every call blocks. The crate changes only what is inside the state directory, and the loop
//! device and mount of its own pool.

mod btrfs;
mod context;
mod import;
mod sys;

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use turnpoint_model::{
    Digest, HeldFile, Inode, InstanceId, PathChange, SandboxId, SnapshotId, Tenant,
};

pub use crate::{
    btrfs::{Btrfs, PoolOptions, is_btrfs, purge},
    import::{Furnisher, Stack, decompressed},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's root tree is missing, malformed or hostile.
    #[error("{0}")]
    BadRoot(String),
    #[error("{0}")]
    NoSpace(String),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
}

pub type Result<T> = std::result::Result<T, Error>;

/// A moment in the filesystem's own history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// An instance's writable tree.
#[derive(Clone, Debug)]
pub struct Tree {
    pub path: PathBuf,
    /// How the kernel's inodes name this tree, for the probes' filter.
    pub volume: u64,
}

/// How much of a root tree has been copied so far.
#[derive(Debug, Default)]
pub struct Progress {
    pub files: AtomicU64,
    pub bytes: AtomicU64,
    /// From a registry.
    pub fetched_bytes: AtomicU64,
}

/// What differs between two snapshots, in all that a checkpoint promises to keep.
#[derive(Debug, Default)]
pub struct Diff {
    /// Sorted, and no more than `MAX_LISTED_PATHS`.
    pub paths: Vec<PathChange>,
    pub paths_omitted: u64,
    /// Every file that was added, modified, renamed or removed, other than a directory or a socket.
    /// A restore makes sockets anew, before the probes are watching.
    pub files: BTreeSet<Inode>,
    /// Of the data that was written in between, and is still there.
    pub new_bytes: u64,
}

/// A filesystem that can snapshot and clone trees, and tell by itself what changed in them.
pub trait Filesystem: Send + Sync {
    /// Makes snapshot `to` hold a directory or tar archive, made ready to be a sandbox's root. A
    /// source that is unchanged since this tenant last imported it is not copied again, and has the
    /// same digest as then.
    fn import(
        &self,
        tenant: &Tenant,
        source: &Path,
        to: SnapshotId,
        progress: &Progress,
    ) -> Result<Digest>;

    /// The same for a tree that `fill` builds from layers, unless one with that `identity` is cached.
    fn import_layers(
        &self,
        tenant: &Tenant,
        identity: &str,
        to: SnapshotId,
        progress: &Progress,
        fill: &dyn Fn(&Stack) -> Result<()>,
    ) -> Result<()>;

    /// Lets `work` add to a tree that no instance is running in.
    fn furnish(
        &self,
        tree: InstanceId,
        progress: &Progress,
        work: &mut dyn FnMut(&Furnisher) -> Result<()>,
    ) -> Result<()>;

    /// Makes an instance's tree from a snapshot. Refuses one that is missing or was made writable.
    fn clone_tree(&self, from: SnapshotId, to: InstanceId) -> Result<Tree>;

    /// Finds a tree that exists already.
    fn tree(&self, instance: InstanceId) -> Result<Tree>;

    /// Puts a tree under its sandbox's quota, which covers all that the sandbox has written and
    /// that is still kept anywhere.
    fn limit(&self, tree: InstanceId, sandbox: SandboxId, bytes: u64) -> Result<()>;

    /// Has the space of what was removed come back soon.
    fn start_reclaiming(&self) -> Result<()>;

    /// Writes out what is buffered, so that a snapshot just after has little to wait for.
    fn flush(&self, instance: InstanceId) -> Result<()>;

    /// Takes a read-only snapshot, buffered writes included. It is durable on return.
    fn snapshot(&self, instance: InstanceId, to: SnapshotId) -> Result<Mark>;

    /// When a snapshot was taken.
    fn mark(&self, snapshot: SnapshotId) -> Result<Mark>;

    /// The second witness: whether anything at all was written to the tree after `mark`, buffered
    /// writes included. It may say yes needlessly, but never no wrongly.
    fn moved_since(&self, instance: InstanceId, mark: Mark) -> Result<bool>;

    /// Whether [`Self::diff`] would find anything. Stops at the first difference.
    fn differs(&self, old: SnapshotId, new: SnapshotId) -> Result<bool>;

    /// Compares a snapshot with a later one of the same tree, or of a clone of it.
    fn diff(&self, old: SnapshotId, new: SnapshotId) -> Result<Diff>;

    /// The path of one of `held` that was changed, moved (itself or with a directory above it) or
    /// removed between the snapshots, if any was.
    fn disturbed(
        &self,
        old: SnapshotId,
        new: SnapshotId,
        held: &[HeldFile],
    ) -> Result<Option<Vec<u8>>>;

    /// Succeeds if it is gone already.
    fn remove_snapshot(&self, snapshot: SnapshotId) -> Result<()>;

    /// Succeeds if it is gone already.
    fn remove_tree(&self, instance: InstanceId) -> Result<()>;

    fn snapshots(&self) -> Result<Vec<SnapshotId>>;

    fn trees(&self) -> Result<Vec<InstanceId>>;

    /// Grows the pool if it is filling up. Cheap when it is not; call it often.
    fn keep_headroom(&self) -> Result<()>;
}
