//! What a sandbox has done to the world, which no restore takes back.
//!
//! ```text
//! Open ──► Done ──► Compensating ──► Compensated
//!  │ └───► NotDone
//!  └─────► InDoubt ──► Done or NotDone
//! ```
//!
//! An effect is *owed* while the world may have it and the sandbox's present state knows nothing of
//! it. Until it is asked for again, accepted or compensated, any new effect of its group may be a retry.

mod backoff;
mod ledger;
mod questions;
mod ruling;
#[cfg(test)]
mod tests;

use std::fmt;

pub use backoff::*;
pub use ledger::*;
pub use questions::*;
pub use ruling::*;
use serde::{Deserialize, Serialize};

use crate::{AgentId, Digest, EffectId, Epoch, JournalPosition, excerpt};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EffectKind {
    Read,
    Idempotent,
    Compensable,
    Irreversible,
    /// A request to a guarded endpoint.
    Guarded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub kind: EffectKind,
    /// Only effects of one group are taken for each other's retries. A guarded one's is its endpoint.
    pub group: String,
    /// A guarded one's is its method and address, which need not be unique.
    pub key: String,
    /// A guarded one's is the start of its body.
    pub arguments: String,
    /// Equal for a repeat.
    pub fingerprint: Digest,
    pub agent: AgentId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compensation: Option<Compensation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub request_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compensation {
    pub script: String,
    pub attempts: u32,
    /// Before the second attempt.
    pub backoff_ms: u64,
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Effect {
    pub intent: Intent,
    pub unix_ms: u64,
    pub state: EffectState,
    pub is_owed: bool,
    /// It stands, whatever the sandbox knows of it.
    pub is_accepted: bool,
    /// It began more than once, so a failure says nothing of the first time.
    #[serde(skip)]
    was_retried: bool,
    /// A route was stated for it since it was last delivered.
    #[serde(skip)]
    is_routed: bool,
    /// Where in the journal its result was handed over.
    #[serde(skip)]
    pub deliveries: Vec<JournalPosition>,
    /// Of its compensation.
    #[serde(skip)]
    pub runs: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EffectState {
    Open,
    InDoubt { why: String, escalates: bool },
    Done,
    NotDone,
    Compensating(Progress),
    Compensated,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub failures: Vec<String>,
    /// That of an attempt whose end is not on record.
    pub running: Option<Epoch>,
    /// It waits for a person.
    pub is_stuck: bool,
}

/// How a restore or a fork deals with the effects that it goes back past.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EffectRoute {
    Replay,
    Accept,
    Compensate,
}

/// Leave for one effect of this group, with these arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approval {
    pub group: String,
    pub arguments: String,
    pub expires_unix_ms: Option<u64>,
    pub note: String,
    #[serde(skip)]
    pub spent_on: Option<EffectId>,
}

/// All of its text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Traffic {
    /// The address has no query.
    Request {
        method: String,
        url: String,
    },
    Opaque {
        target: String,
    },
    /// More than the gateway lists for one turn.
    Unlisted,
}

impl Intent {
    pub fn summary(&self) -> String {
        const SHOWN_BYTES: usize = 1000;
        let [key, arguments] =
            [&self.key, &self.arguments].map(|it| excerpt(it.as_bytes(), SHOWN_BYTES));
        format!("{key} {arguments}").trim_end().into()
    }
}

impl Effect {
    pub fn describe(&self, id: EffectId) -> String {
        format!("effect {id} ({}): {}", self.state.name(), self.intent.summary())
    }

    /// Whether the world has it, or may have.
    pub fn may_stand(&self) -> bool {
        use EffectState::*;
        self.intent.kind != EffectKind::Read && matches!(self.state, Open | InDoubt { .. } | Done)
    }
}

impl EffectState {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::InDoubt { .. } => "in_doubt",
            Self::Done => "done",
            Self::NotDone => "not_done",
            Self::Compensating(_) => "compensating",
            Self::Compensated => "compensated",
        }
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Request { method, url } => write!(out, "{method} {url}"),
            Self::Opaque { target } => write!(out, "opaque traffic to {target}"),
            Self::Unlisted => out.write_str("more traffic, which is not listed"),
        }
    }
}
