//! A checkpoint's manifest. It is stored as JSON beside the BLAKE3 digest of those bytes:
//!
//! ```text
//! {"format": 1, "turn": 3, "parent": 2, "snapshot": ID, "image": {…} or null, "sessions": {…},
//!  "jobs": […], "agents": {…}, "journal_position": 17, "rule": …}
//! ```
//!
//! A part that did not change is named by the same id or digest as in the parent.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{AgentId, CommandId, Digest, ImageId, JournalPosition, Rule, SnapshotId, TurnNumber};

pub const MANIFEST_FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub turn: TurnNumber,
    pub parent: Option<TurnNumber>,
    #[serde(flatten)]
    pub state: SavedState,
    /// Each agent's own state, as of its last turn that gave any.
    pub agents: BTreeMap<AgentId, Digest>,
    /// The journal's last entry before the cut.
    pub journal_position: JournalPosition,
    pub rule: Rule,
}

/// All that it takes to make an instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedState {
    pub snapshot: SnapshotId,
    /// `None` when nothing was alive but init.
    pub image: Option<Image>,
    pub sessions: BTreeMap<String, Digest>,
    pub jobs: Vec<Job>,
    /// Only a cut that was audited has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprints: Option<Fingerprints>,
}

/// Of the blobs that hold the oracle's facts about a cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprints {
    pub files: Digest,
    /// `None` if the processes are left out.
    pub processes: Option<Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub id: ImageId,
    /// Of all its files.
    pub digest: Digest,
    /// It fits no other snapshot: it needs a link that its dump left there, or is a microVM's.
    pub linked: bool,
    /// It may have writes to files that its snapshot lacks, which is then of no use alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unflushed: bool,
}

/// Stored things that checkpoints may share, even those of different sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts {
    pub snapshots: BTreeSet<SnapshotId>,
    pub images: BTreeSet<ImageId>,
}

impl SavedState {
    /// A tree with nothing running in it.
    pub fn of_files(snapshot: SnapshotId) -> Self {
        Self {
            snapshot,
            image: None,
            sessions: BTreeMap::new(),
            jobs: Vec::new(),
            fingerprints: None,
        }
    }

    /// Returns whether there were any.
    pub fn leave_out_processes(&mut self) -> bool {
        self.fingerprints.iter_mut().for_each(|fingerprints| fingerprints.processes = None);
        self.image.take().is_some()
    }

    /// Whether both would make the same instance.
    pub fn is_like(&self, other: &Self) -> bool {
        Self { fingerprints: other.fingerprints, ..self.clone() } == *other
    }

    pub fn parts(&self) -> Parts {
        Parts {
            snapshots: [self.snapshot].into(),
            images: self.image.iter().map(|image| image.id).collect(),
        }
    }
}

/// A background job, or a command that was still running at the cut.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub command: CommandId,
    /// Rises whenever the job's input, output or state moves on.
    pub version: u64,
    /// Whether init still had its process or its streams, as it never has a restartable job's.
    pub open: bool,
    /// What was left of its timeout.
    pub remaining_ms: Option<u64>,
    /// Of the blob that holds the rest, with the end of its output.
    pub record: Digest,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum ManifestError {
    #[error("its manifest has format {0}, from a newer Turnpoint; upgrade to use it")]
    Newer(u32),
    #[error("its manifest is corrupt: {0}")]
    Corrupt(String),
}

impl Manifest {
    pub fn encode(&self) -> (Vec<u8>, Digest) {
        let bytes = serde_json::to_vec(self).expect("every map in a manifest has string keys");
        let digest = Digest::of(&bytes);
        (bytes, digest)
    }

    pub fn decode(bytes: &[u8], digest: Digest) -> Result<Self, ManifestError> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }

        let corrupt = |error: serde_json::Error| ManifestError::Corrupt(error.to_string());
        if Digest::of(bytes) != digest {
            return Err(ManifestError::Corrupt("it does not match its digest".into()));
        }
        match serde_json::from_slice::<Header>(bytes).map_err(corrupt)?.format {
            format if format > MANIFEST_FORMAT => Err(ManifestError::Newer(format)),
            _ => serde_json::from_slice(bytes).map_err(corrupt),
        }
    }

    /// Every blob that it names.
    pub fn blobs(&self) -> impl Iterator<Item = Digest> {
        let jobs = self.state.jobs.iter().map(|job| job.record);
        let fingerprints = self.state.fingerprints.iter();
        let fingerprints = fingerprints.flat_map(|it| [Some(it.files), it.processes]).flatten();
        self.agents
            .values()
            .chain(self.state.sessions.values())
            .copied()
            .chain(jobs)
            .chain(fingerprints)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Stir;

    /// Format 1, spelled out: a change that breaks this test needs a new format and a migration.
    const STORED: &str = concat!(
        r#"{"format":1,"turn":3,"parent":2,"snapshot":"010101010101010101010101","#,
        r#""image":null,"sessions":{},"jobs":[],"agents":{},"journal_position":17,"#,
        r#""rule":{"both_changed":"ran"}}"#
    );

    fn decode(text: &str) -> Result<Manifest, ManifestError> {
        Manifest::decode(text.as_bytes(), Digest::of(text.as_bytes()))
    }

    #[test]
    fn format_1_reads_and_writes_the_same_bytes() {
        let manifest = decode(STORED).unwrap();
        assert_eq!(manifest.rule, Rule::BothChanged(Stir::Ran));
        assert_eq!(manifest.encode().0, STORED.as_bytes());
    }

    #[test]
    fn newer_is_not_corrupt() {
        assert_eq!(decode(r#"{"format":2,"other":true}"#), Err(ManifestError::Newer(2)));
        let altered = STORED.replace("17", "18");
        let refused = Manifest::decode(altered.as_bytes(), Digest::of(STORED.as_bytes()));
        assert!(matches!(refused, Err(ManifestError::Corrupt(_))));
    }
}
