//! What a turn changed, as `diff` shows it.

use serde::{Deserialize, Serialize};

use crate::{Audit, Inode};

/// How many changed paths a turn lists. The rest are saved all the same, and counted.
pub const MAX_LISTED_PATHS: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    pub paths: Vec<PathChange>,
    pub paths_omitted: u64,
    pub processes: Vec<ProcessChange>,
    /// Changed files that only the filesystem's own record showed.
    pub missed_by_probes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<Audit>,
}

/// What a checkpoint added to the store, and what the queue and the oracle added to its time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// Of file data that its snapshot has, and its parent's has not.
    pub file_bytes: u64,
    pub process_bytes: u64,
    #[serde(default)]
    pub queued_ms: f64,
    pub oracle_frozen_ms: f64,
    pub oracle_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathChange {
    /// Absolute within the sandbox, and untrusted.
    pub path: Vec<u8>,
    pub kind: PathChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathChangeKind {
    Added,
    Modified,
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessChange {
    /// As the sandbox sees it.
    pub pid: u32,
    /// Already made printable.
    pub name: String,
    pub kind: ProcessChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessChangeKind {
    Started,
    Ran,
    Reached,
    Ended,
}

/// A file that a survivor has open, mapped, bound, watched, or as its directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldFile {
    pub inode: Inode,
    /// A change among a directory's entries matters only to a process that watches it.
    pub watched: bool,
}
