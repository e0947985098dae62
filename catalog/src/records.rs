//! What goes into the catalog, and comes out.

use serde::{Deserialize, Serialize};
use turnpoint_model::{
    AgentId, CallId, Changes, CommandId, Cost, Digest, EffectId, Entry, Epoch, InstanceId,
    JournalPosition, Jump, Manifest, Message, Name, Rule, SandboxId, Spec, Tenant, Tenure,
    TurnNumber,
};

/// A sandbox, for as long as it is on one host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub tenant: Tenant,
    pub id: SandboxId,
    pub tenure: Tenure,
}

/// The right to change a sandbox, which lasts for one epoch.
#[derive(Clone, Debug)]
pub struct Lease {
    pub key: Key,
    pub epoch: Epoch,
}

#[derive(Clone, Debug)]
pub struct SandboxRecord {
    pub key: Key,
    pub name: Name,
    pub spec: Spec,
    pub created_unix_ms: u64,
    pub epoch: Epoch,
    pub head: TurnNumber,
    pub instance: InstanceId,
    pub running: bool,
    pub asleep: bool,
}

pub struct Checkpoint {
    pub manifest: Manifest,
    pub changes: Changes,
    pub checkpoint_ms: f64,
    pub frozen_ms: f64,
    pub cost: Cost,
}

pub struct Birth {
    pub sandbox: SandboxRecord,
    pub checkpoint: Checkpoint,
    pub entry: Entry,
    /// Commands that are running from the start, as in a fork.
    pub resumed: Vec<CommandId>,
    /// A fork's source, whose results it gets, and the lasting entries that follow `entry`.
    pub legacy: Option<(SandboxId, Vec<Entry>)>,
}

pub struct Restoration {
    pub turn: TurnNumber,
    pub instance: InstanceId,
    /// The old instance's unsaved work. The catalog fills in its turn number.
    pub left_behind: Option<Checkpoint>,
    pub resumed: Vec<CommandId>,
    /// The journal's last entry before that turn's cut.
    pub cut: JournalPosition,
    pub files_only: bool,
    /// The agent that asked for it, and so needs no telling.
    pub by: Option<AgentId>,
    /// It would have happened unasked.
    pub is_recovery: bool,
    /// Lasting entries, which come just before its own.
    pub effects: Vec<Entry>,
}

/// What goes into the same transaction as some lasting entries.
#[derive(Default)]
pub struct Beside {
    /// It fails with `Stale` under any other.
    pub epoch: Option<Epoch>,
    pub result: Option<(EffectId, Vec<u8>)>,
    /// How much of that instance's gateway's log they account for.
    pub logged: Option<(InstanceId, u64)>,
}

/// A restore that has happened.
#[derive(Clone, Debug)]
pub struct Rewind {
    pub jump: Jump,
    /// The turn that undoes it. A recovery has none.
    pub undo: Option<TurnNumber>,
    pub turn: TurnNumber,
    pub files_only: bool,
    pub left_behind: Option<TurnNumber>,
    pub resumed: Vec<CommandId>,
}

/// The stretch of the journal whose rewinds an agent is told of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Told {
    pub after: JournalPosition,
    pub until: JournalPosition,
}

impl Told {
    pub fn since(after: JournalPosition) -> Self {
        Self { after, until: JournalPosition(u64::MAX) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    pub number: TurnNumber,
    pub epoch: Epoch,
    pub agent: AgentId,
    pub agent_state: Option<Digest>,
    pub ended_unix_ms: u64,
    pub outcome: Outcome,
    pub exposed_ms: f64,
    pub waived: bool,
    pub left_behind: bool,
    pub pin: Option<Pin>,
    /// Its checkpoint has been removed.
    pub collected: bool,
    /// Its checkpoint is in the remote store.
    pub remote: bool,
    /// It counts as collected because its checkpoint went with a host.
    pub lost: bool,
}

/// It keeps a checkpoint from being removed.
#[derive(Clone, Debug, PartialEq)]
pub struct Pin {
    pub label: Option<Name>,
}

/// Enough to list a turn without reading its manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Pending,
    Failed(String),
    Durable {
        parent: Option<TurnNumber>,
        rule: Rule,
        checkpoint_ms: f64,
        frozen_ms: f64,
        #[serde(default)]
        cost: Cost,
    },
}

/// A model's whole answer.
pub struct Reply {
    pub call: CallId,
    pub agent: AgentId,
    pub request: Digest,
    pub bytes: Vec<u8>,
    /// The conversation, with the answer last.
    pub messages: Vec<Message>,
}

pub struct Logged {
    pub number: u64,
    pub agent: AgentId,
    /// The last that had ended by then.
    pub turn: TurnNumber,
    pub role: String,
    pub text: String,
}

pub struct JournalRecord {
    pub position: JournalPosition,
    pub unix_ms: u64,
    pub epoch: Epoch,
    pub entry: Entry,
}

/// Among which requests an id is unique, and so how long it is remembered.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Those that make or remove a sandbox of this name, for a week.
    Name(Name),
    Sandbox(SandboxId),
    Epoch(SandboxId, Epoch),
}

/// A request that has an id.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub scope: Scope,
    pub request_id: String,
    /// Of its method and arguments.
    pub fingerprint: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    Sandbox(SandboxId),
    Turn(TurnNumber),
    Command(CommandId),
    Restored(Told),
    Acknowledged(Told),
}

pub fn unix_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
