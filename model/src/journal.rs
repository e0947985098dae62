//! The journal's entries. The journal lives outside the sandbox and is never rolled back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    AgentId, Approval, CallId, CommandId, Decision, Digest, Effect, EffectId, EffectRoute, Epoch,
    Escalation, Evidence, Intent, Name, Remedy, Route, Symptom, Traffic, TurnNumber, Verdict,
    excerpt,
};

/// Stored as a JSON object whose `kind` is the variant's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Entry {
    Created {
        /// The root tree's path, or the OCI image.
        rootfs: String,
    },
    Forked {
        from: Name,
        turn: TurnNumber,
        #[serde(default)]
        files_only: bool,
    },
    /// From a file, which was exported from that sandbox.
    Imported {
        from: Name,
        turn: TurnNumber,
        files_only: bool,
    },
    CommandStarted {
        command: CommandId,
        agent: AgentId,
        action: Action,
    },
    CommandEnded {
        command: CommandId,
        result: CommandResult,
    },
    /// Its instance went away first.
    CommandLost {
        command: CommandId,
    },
    Input {
        command: CommandId,
        bytes: u64,
        close: bool,
        /// In base64, if the sandbox records input.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        data: Option<String>,
    },
    Signal {
        command: CommandId,
        signal: i32,
    },
    TurnEnded {
        turn: TurnNumber,
        agent: AgentId,
    },
    TurnDurable {
        turn: TurnNumber,
        verdict: Verdict,
    },
    /// Its checkpoint is in the remote store, and so outlives the host.
    TurnRemote {
        turn: TurnNumber,
    },
    TurnFailed {
        turn: TurnNumber,
        error: String,
    },
    /// A call came to the gate before this turn was durable, and began to wait.
    GateHeld {
        turn: TurnNumber,
        agent: AgentId,
    },
    GateWaived {
        turn: TurnNumber,
        agent: AgentId,
    },
    Crashed {
        killed: bool,
    },
    Restored {
        turn: TurnNumber,
        left_behind: Option<TurnNumber>,
        /// The agent that asked for it; `None` if the sandbox recovered by itself.
        #[serde(default)]
        by: Option<AgentId>,
    },
    /// The agent now knows of every restore before this.
    Acknowledged {
        agent: AgentId,
    },
    RecoveryStopped {
        why: String,
    },
    /// It was saved as it stood, and its instance ended.
    Slept,
    Woke,
    /// Another host has it from here on.
    Moved {
        from: Name,
        to: Name,
        head: TurnNumber,
        /// Their checkpoints were on the old host alone.
        lost: Vec<TurnNumber>,
    },
    /// Their checkpoints were removed.
    Collected {
        turns: Vec<TurnNumber>,
    },
    /// Its reply is stored beside the journal.
    ModelAnswered {
        call: CallId,
        agent: AgentId,
        model: String,
        tokens: u64,
        retries: u32,
    },
    /// A stream that broke has the status that it began with.
    ModelFailed {
        call: CallId,
        agent: AgentId,
        model: String,
        status: u16,
        tokens: u64,
        retries: u32,
    },
    ModelDelivered {
        call: CallId,
        replayed: bool,
    },
    EvidenceGiven {
        id: u64,
        evidence: Evidence,
    },
    EvidenceRevoked {
        id: u64,
    },
    ReferenceMoved {
        name: String,
        version: String,
    },
    /// With no text, it is taken off.
    NotePinned {
        name: Name,
        text: Option<String>,
    },
    /// Where a run may go on from, and why not from any later turn.
    Decided {
        route: Route,
        turn: Option<TurnNumber>,
        why: String,
        findings: Vec<String>,
    },
    OutOfMemory {
        kills: u64,
    },
    WatchTripped {
        symptom: Symptom,
        spent: u64,
        remedy: Remedy,
        why: String,
    },
    TakenOver {
        agent: AgentId,
        seat: u64,
    },
    Escalated {
        id: u64,
        escalation: Escalation,
    },
    EscalationAnnounced {
        id: u64,
    },
    EscalationResolved {
        id: u64,
        answer: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        decision: Option<Decision>,
    },
    /// The request that it had held has gone the way that was decided.
    DecisionUsed {
        id: u64,
    },
    /// It is on record before anything is done. An idempotent one may begin again.
    EffectBegan {
        effect: EffectId,
        unix_ms: u64,
        intent: Box<Intent>,
    },
    /// Any result is stored beside the journal.
    EffectEnded {
        effect: EffectId,
        happened: bool,
    },
    EffectDoubted {
        effect: EffectId,
        why: String,
        escalates: bool,
    },
    /// The sandbox, or the agent, has its result.
    EffectDelivered {
        effect: EffectId,
    },
    /// This key, with that fingerprint, was judged to be a retry of it.
    EffectAliased {
        effect: EffectId,
        key: String,
        fingerprint: Digest,
    },
    /// From the sandbox that this one was forked from.
    EffectInherited {
        effect: EffectId,
        record: Box<Effect>,
    },
    /// Their agent was taken over, and its state is from before them.
    EffectsForgotten {
        effects: Vec<EffectId>,
    },
    EffectsAccepted {
        effects: Vec<EffectId>,
    },
    /// A restore or a fork went to a state that knows nothing of these.
    WentPast {
        effects: Vec<EffectId>,
        route: EffectRoute,
    },
    CompensationOrdered {
        effects: Vec<EffectId>,
    },
    CompensationStarted {
        effect: EffectId,
        epoch: Epoch,
    },
    CompensationFailed {
        effect: EffectId,
        why: String,
        is_last: bool,
    },
    Compensated {
        effect: EffectId,
    },
    BreakerOpened {
        group: String,
    },
    ApprovalGiven {
        id: String,
        approval: Approval,
    },
    /// Traffic that may have changed something, and was neither declared nor guarded.
    Sent {
        unix_ms: u64,
        traffic: Traffic,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Exec {
        argv: Vec<Word>,
        directory: Option<String>,
        environment: BTreeMap<String, String>,
        /// Their names alone.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        secrets: Vec<String>,
        user: Option<String>,
        session: Option<Name>,
        timeout_ms: Option<u64>,
        background: bool,
        terminal: bool,
    },
    Upload {
        path: String,
        #[serde(default)]
        mode: Option<u32>,
        #[serde(default)]
        archive: bool,
    },
    Download {
        path: String,
        #[serde(default)]
        archive: bool,
    },
}

impl Action {
    /// Short, and safe to print.
    pub fn summary(&self) -> String {
        let named = |verb: &str, path: &String| {
            Self::summary_of(&[verb.into(), path.clone()].map(Word::Text))
        };
        match self {
            Self::Upload { path, .. } => named("upload", path),
            Self::Download { path, .. } => named("download", path),
            Self::Exec { argv, .. } => Self::summary_of(argv),
        }
    }

    pub fn summary_of(argv: &[Word]) -> String {
        const MAX_BYTES: usize = 200;
        let words = Vec::from_iter(argv.iter().map(|word| match word {
            Word::Text(text) => text.as_bytes(),
            Word::Bytes(bytes) => bytes,
        }));
        excerpt(&words.join(&b' '), MAX_BYTES)
    }
}

/// An argument, kept exactly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Word {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Vec<u8>> for Word {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandResult {
    pub code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub input_bytes: u64,
    pub output_bytes: u64,
}
