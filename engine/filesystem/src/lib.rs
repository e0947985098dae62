//! Where sandboxes' files live: a snapshotting filesystem, and the import of root trees into it.
//!
//! Every call blocks. The crate changes only what is inside the state directory, and the loop
//! device, mounts and ZFS datasets that it made.

mod bases;
mod btrfs;
mod context;
mod folders;
mod import;
mod listing;
pub mod stream;
mod sys;
mod zfs;

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use rustix::fs::FileType;
use turnpoint_model::{
    Digest, HeldFile, Inode, InstanceId, PathChange, SandboxId, SnapshotId, Tenant,
};

pub use crate::{
    btrfs::{Btrfs, PoolOptions, disk, is_btrfs},
    import::{Furnisher, Stack, decompressed},
    zfs::{Zfs, check as check_zfs},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's root tree is missing, malformed or hostile.
    #[error("{0}")]
    BadRoot(String),
    #[error("{0}")]
    NoSpace(String),
    /// The host or the state directory is not as it has to be.
    #[error("{0}")]
    Unfit(String),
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
    /// How btrfs's inodes name this tree, for the probes' filter. On ZFS it is 0.
    pub volume: u64,
}

/// A snapshot's files, for reading.
pub struct Opened<'a> {
    root: File,
    /// Keeps them there.
    _hold: Box<dyn Send + 'a>,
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

    /// The same for whatever `fill` puts in an empty directory, unless `digest` is cached.
    fn derive(
        &self,
        digest: Digest,
        to: SnapshotId,
        fill: &dyn Fn(&Path) -> Result<()>,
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

    fn read(&self, snapshot: SnapshotId) -> Result<Opened<'_>>;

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

    /// Whether a regular file or symlink among `held` has a new change time. It may be as it was all
    /// the same, but have lost its name and got it back, which its holder can tell.
    fn touched(&self, old: SnapshotId, new: SnapshotId, held: &[HeldFile]) -> Result<bool>;

    /// Succeeds if it is gone already.
    fn remove_snapshot(&self, snapshot: SnapshotId) -> Result<()>;

    /// Succeeds if it is gone already.
    fn remove_tree(&self, instance: InstanceId) -> Result<()>;

    fn snapshots(&self) -> Result<Vec<SnapshotId>>;

    fn trees(&self) -> Result<Vec<InstanceId>>;

    /// Grows the pool if it is filling up. Cheap when it is not; call it often.
    fn keep_headroom(&self) -> Result<()>;
}

/// The ZFS dataset under which a state directory's files go: the one that is `named`, or else the one
/// that it has used so far. With `None` they go on btrfs.
pub fn zfs_dataset(state_dir: &Path, named: Option<String>) -> Result<Option<String>> {
    let shown = context::shown(state_dir);
    let kept = match (zfs::chosen_dataset(state_dir)?, named) {
        (Some(chosen), Some(named)) if chosen != named => format!("under {chosen}"),
        (None, Some(_)) if btrfs::exists(state_dir) => "on btrfs".into(),
        (chosen, named) => return Ok(chosen.or(named)),
    };
    Err(Error::Unfit(format!(
        "{shown} keeps its files {kept}; leave out `--zfs`, or choose another state directory"
    )))
}

/// Removes every tree and snapshot of a state directory, and all that held them. Succeeds if there
/// are none.
pub fn purge(state_dir: &Path) -> Result<()> {
    match zfs::chosen_dataset(state_dir)? {
        Some(_) => zfs::purge(state_dir),
        None => btrfs::purge(state_dir),
    }
}

/// Whether a checkpoint promises to keep the mtime of such a file.
fn keeps_mtime(kind: FileType) -> bool {
    use FileType::{BlockDevice, CharacterDevice, Directory, Fifo};

    !matches!(kind, Directory | Fifo | CharacterDevice | BlockDevice)
}
