//! What the daemon and its ZFS helper say to each other: one line of JSON at a time.
//!
//! `turnpoint-zfs DATASET [LOCK]` takes a shared lock on the file `LOCK`, and prints [`GREETING`]. It
//! then answers each [`Request`] on its input with a [`Reply`], until that input ends. It changes
//! nothing outside `DATASET`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// It changes whenever the messages do.
pub const GREETING: &str = "turnpoint-zfs 1";

/// Each change is durable once it is answered.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Create(String),
    Clone {
        name: String,
        origin: String,
    },
    Snapshot(String),
    /// All or none. Those that are gone already are passed over.
    DestroySnapshots(Vec<String>),
    Destroy(String),
    Rename {
        name: String,
        to: String,
    },
    Promote(String),
    /// To this snapshot, which must be its dataset's newest.
    RollBack(String),
    /// Waits for all that the whole pool has buffered.
    Sync,
    /// Writes an incremental stream to a pipe.
    Send {
        name: String,
        from: String,
        pipe: PathBuf,
    },
    /// The reply has a value for each property, which is empty if it is not set.
    Get {
        name: String,
        properties: Vec<String>,
    },
    /// The reply has the full names of its children.
    Children(String),
    /// The reply has the full names of its snapshots, oldest first.
    Snapshots(String),
}

/// A failure is an `errno`.
pub type Reply = Result<Vec<String>, i32>;

impl Request {
    /// Whether all that it could change is `dataset`, or beneath it.
    pub fn keeps_within(&self, dataset: &str) -> bool {
        let is_within = |name: &String| {
            let rest = name.strip_prefix(dataset);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '@']))
        };
        match self {
            Self::Create(name)
            | Self::Snapshot(name)
            | Self::Destroy(name)
            | Self::Promote(name)
            | Self::RollBack(name) => is_within(name),
            Self::Clone { name, origin: other } | Self::Rename { name, to: other } => {
                is_within(name) && is_within(other)
            }
            Self::DestroySnapshots(names) => names.iter().all(is_within),
            Self::Sync
            | Self::Send { .. }
            | Self::Get { .. }
            | Self::Children(_)
            | Self::Snapshots(_) => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_keeps_within_the_dataset() {
        for (name, expected) in [
            ("tank/ours", true),
            ("tank/ours/tree", true),
            ("tank/ours@snapshot", true),
            ("tank", false),
            ("tank/ours-too", false),
            ("other/tank/ours", false),
        ] {
            for request in [
                Request::Destroy(name.into()),
                Request::DestroySnapshots(vec!["tank/ours@a".into(), name.into()]),
                Request::Rename { name: "tank/ours/a".into(), to: name.into() },
            ] {
                assert_eq!(request.keeps_within("tank/ours"), expected, "{request:?}");
            }
        }
    }
}
