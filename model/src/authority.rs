//! Evidence, and whether it lets a run go on from a checkpoint.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{Digest, Manifest, Name, Oversight, SavedState, SnapshotId, TurnNumber};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Authority {
    /// The kinds of evidence that a checkpoint needs. With none, any will do.
    pub required: Vec<Name>,
    /// Shell scripts that give evidence of these kinds.
    pub validations: BTreeMap<Name, String>,
    pub validation_timeout_ms: u64,
    /// How many checkpoints a recovery may pass over.
    pub max_back: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    pub kind: Name,
    pub passed: bool,
    /// It holds for any other turn that has the same subject.
    pub turn: TurnNumber,
    pub subject: Subject,
    /// The version of each outside thing that it rests on.
    pub references: BTreeMap<String, String>,
    pub expires_unix_ms: Option<u64>,
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Files(SnapshotId),
    /// Files, processes, sessions, jobs, and every agent's state.
    Whole(Digest),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Validity {
    Holds,
    Failed,
    Expired,
    Revoked,
    /// This outside thing has moved on.
    Stale(String),
}

/// How a recovery goes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Head,
    Earlier,
    /// From a checkpoint whose processes could not be saved.
    FilesOnly,
    Withheld,
}

impl Subject {
    /// Its files, and the whole of it.
    pub fn both_of(manifest: &Manifest) -> [Self; 2] {
        let state = SavedState { fingerprints: None, ..manifest.state.clone() };
        let whole =
            serde_json::to_vec(&(&state, &manifest.agents)).expect("its maps have string keys");
        [Self::Files(state.snapshot), Self::Whole(Digest::of(&whole))]
    }
}

impl Oversight {
    pub fn validity(&self, id: u64, now_unix_ms: u64) -> Validity {
        let evidence = &self.evidence[&id];
        match self.lapsed.get(&id) {
            _ if self.revoked.contains(&id) => Validity::Revoked,
            _ if !evidence.passed => Validity::Failed,
            _ if evidence.expires_unix_ms.is_some_and(|at| at <= now_unix_ms) => Validity::Expired,
            Some(name) => Validity::Stale(name.clone()),
            None => Validity::Holds,
        }
    }

    /// The newest evidence of a kind decides, unless it is revoked and there is other.
    pub fn deciding(&self, kind: &Name, subjects: &[Subject]) -> Option<u64> {
        let about = self
            .evidence
            .iter()
            .filter(|(_, it)| it.kind == *kind && subjects.contains(&it.subject));
        about.map(|(&id, _)| id).max_by_key(|id| (!self.revoked.contains(id), *id))
    }

    /// Why a run may not go on from a checkpoint.
    pub fn objection(
        &self,
        required: &[Name],
        subjects: &[Subject],
        now_unix_ms: u64,
    ) -> Option<String> {
        required.iter().find_map(|kind| match self.deciding(kind, subjects) {
            None => Some(format!("it has no evidence of {kind}")),
            Some(id) => {
                let validity = self.validity(id, now_unix_ms);
                (validity != Validity::Holds)
                    .then(|| format!("evidence {id}, of {kind}, {validity}"))
            }
        })
    }
}

impl fmt::Display for Validity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Holds => out.write_str("holds"),
            Self::Failed => out.write_str("is of a failure"),
            Self::Expired => out.write_str("has expired"),
            Self::Revoked => out.write_str("was revoked"),
            Self::Stale(name) => write!(out, "is for an older version of {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Entry;

    #[test]
    fn the_newest_evidence_about_that_very_state_decides() {
        let [this, other] = [1, 2].map(|id| Subject::Files([id; 12].into()));
        let (kind, mut oversight) = ("scan".parse::<Name>().unwrap(), Oversight::default());
        let given = |id, subject, passed| {
            let (references, note) = ([("mail".into(), "1".into())].into(), String::new());
            let (kind, turn, expires_unix_ms) = (kind.clone(), TurnNumber(1), Some(100));
            Entry::EvidenceGiven {
                id,
                evidence: Evidence {
                    kind,
                    passed,
                    turn,
                    subject,
                    references,
                    expires_unix_ms,
                    note,
                },
            }
        };
        let moved =
            |version: &str| Entry::ReferenceMoved { name: "mail".into(), version: version.into() };
        for (entry, now, expected) in [
            (given(1, other, true), 0, "it has no evidence of scan"),
            (given(2, this, true), 99, ""),
            (moved("1"), 100, "evidence 2, of scan, has expired"),
            (given(3, this, false), 0, "evidence 3, of scan, is of a failure"),
            (Entry::EvidenceRevoked { id: 3 }, 0, ""),
            (moved("2"), 0, "evidence 2, of scan, is for an older version of mail"),
            (Entry::EvidenceRevoked { id: 2 }, 0, "evidence 3, of scan, was revoked"),
            (given(4, this, true), 0, "evidence 4, of scan, is for an older version of mail"),
            (moved("1"), 0, "evidence 4, of scan, is for an older version of mail"),
        ] {
            oversight.apply(&entry);
            let objection = oversight.objection(std::slice::from_ref(&kind), &[this], now);
            assert_eq!(objection.unwrap_or_default(), expected);
        }
    }
}
