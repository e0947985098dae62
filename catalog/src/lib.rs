//! Sandboxes, checkpoints and the journal. Each method is one durable transaction.
//!
//! The crate touches only its database.

mod fleet;
mod postgres;
mod records;
mod sql;
mod sqlite;

use async_trait::async_trait;
pub use fleet::*;
pub use postgres::Address;
pub use records::*;
pub use sql::Database;
use turnpoint_model::{
    Action, AgentId, CallId, Changes, CommandId, CommandResult, Digest, EffectId, Entry,
    InstanceId, JournalPosition, Kept, Manifest, ManifestError, Message, Name, Parts, Tenant,
    Token, TurnNumber,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is a sandbox called {0} already")]
    Exists(Name),
    #[error("the sandbox was restored or removed meanwhile")]
    Stale,
    #[error("the sandbox has gone to another host")]
    Moved,
    #[error("{0}")]
    Refused(String),
    /// Nothing was changed.
    #[error("cannot reach the catalog: {0}")]
    Unreachable(String),
    #[error("turn {0} cannot be used: {1}")]
    Manifest(TurnNumber, ManifestError),
    #[error("the catalog was written by a newer Turnpoint; upgrade to open it")]
    Newer,
    #[error("cannot write the catalog: no space is left on the state directory's disk")]
    NoSpace,
    #[error("the catalog failed: {0}")]
    Database(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A method that takes a [`Lease`] does nothing, and fails with `Stale`, under an old epoch. One
/// that takes a [`Ticket`] records its answer in the same transaction. Every change to a sandbox fails
/// with `Moved` under an old tenure. A method that fails has changed nothing.
#[async_trait]
pub trait Catalog: Keeping + Sleeping + Overseeing + Admitting + Send + Sync {
    /// This host's, of every tenant, for a daemon that is starting.
    async fn sandboxes(&self) -> Result<Vec<SandboxRecord>>;

    /// Adds a running sandbox, whose first checkpoint is turn 0.
    async fn create_sandbox(&self, birth: Birth, ticket: Option<&Ticket>) -> Result<()>;

    /// Returns the parts that its checkpoints named.
    async fn remove_sandbox(&self, key: &Key, ticket: Option<&Ticket>) -> Result<Parts>;

    /// Records that `instance` has stopped, and its commands with it, unless that is known already.
    async fn mark_crashed(
        &self,
        key: &Key,
        instance: InstanceId,
        killed: bool,
        ticket: Option<&Ticket>,
    ) -> Result<()>;

    /// Moves the head, ends any sleep, and starts the next epoch. Returns what its caller is told by that.
    async fn restore(
        &self,
        lease: &Lease,
        restoration: Restoration,
        ticket: Option<&Ticket>,
    ) -> Result<Told>;

    /// The journal position up to which an agent knows of every rewind. One that is calling for the
    /// first time has nothing to be told.
    async fn greet(&self, key: &Key, agent: &AgentId) -> Result<JournalPosition>;

    /// Oldest first.
    async fn rewinds(&self, key: &Key, within: Told) -> Result<Vec<Rewind>>;

    /// Records that an agent knows of every rewind so far.
    async fn acknowledge(
        &self,
        lease: &Lease,
        agent: &AgentId,
        ticket: Option<&Ticket>,
    ) -> Result<Told>;

    /// Gives a turn its number. It is pending until it is committed or fails.
    async fn end_turn(
        &self,
        lease: &Lease,
        agent: &AgentId,
        state: Option<Digest>,
        ticket: Option<&Ticket>,
    ) -> Result<Turn>;

    /// Makes a turn durable, and the head.
    async fn commit_turn(&self, lease: &Lease, checkpoint: &Checkpoint) -> Result<()>;

    async fn fail_turn(&self, lease: &Lease, turn: TurnNumber, error: &str) -> Result<()>;

    async fn waive_turn(&self, lease: &Lease, turn: TurnNumber, agent: &AgentId) -> Result<()>;

    /// Keeps the longest wait, since waits at one gate overlap.
    async fn record_exposed(&self, lease: &Lease, turn: TurnNumber, exposed_ms: f64) -> Result<()>;

    async fn turn(&self, key: &Key, turn: TurnNumber) -> Result<Option<Turn>>;

    /// Oldest first.
    async fn turns(&self, key: &Key) -> Result<Vec<Turn>>;

    /// Verified against its digest.
    async fn manifest(&self, key: &Key, turn: TurnNumber) -> Result<Option<Manifest>>;

    async fn changes(&self, key: &Key, turn: TurnNumber) -> Result<Option<Changes>>;

    /// Those of `parts` that no checkpoint of this host's sandboxes names.
    async fn unreferenced(&self, parts: Parts) -> Result<Parts>;

    async fn start_command(
        &self,
        lease: &Lease,
        agent: &AgentId,
        action: Action,
        ticket: Option<&Ticket>,
    ) -> Result<CommandId>;

    /// Records a result, or with `None` a loss, unless one is on record already.
    async fn end_command(
        &self,
        lease: &Lease,
        command: CommandId,
        result: Option<CommandResult>,
    ) -> Result<()>;

    async fn command_result(&self, key: &Key, command: CommandId) -> Result<Option<CommandResult>>;

    /// The journal's entry for its start.
    async fn start_of(&self, key: &Key, command: CommandId) -> Result<Option<Entry>>;

    async fn running_commands(&self, key: &Key) -> Result<Vec<CommandId>>;

    async fn append(&self, lease: &Lease, entry: Entry, ticket: Option<&Ticket>) -> Result<()>;

    /// A page of bounded size, which is empty only at the end.
    async fn journal(&self, key: &Key, after: JournalPosition) -> Result<Vec<JournalRecord>>;

    async fn journal_end(&self, key: &Key) -> Result<JournalPosition>;

    /// The fingerprint of the request that had this id, and its answer.
    async fn receipt(
        &self,
        tenant: &Tenant,
        scope: &Scope,
        request_id: &str,
    ) -> Result<Option<(Digest, Answer)>>;
}

/// Which checkpoints stay.
#[async_trait]
pub trait Keeping {
    /// `None` takes any pin off. Fails with `Stale` if the turn has no checkpoint.
    async fn pin(&self, key: &Key, turn: TurnNumber, pin: Option<Pin>) -> Result<()>;

    async fn labelled(&self, key: &Key, label: &Name) -> Result<Option<TurnNumber>>;

    /// Oldest first.
    async fn kept(&self, key: &Key) -> Result<Vec<Kept>>;

    /// Removes these turns' checkpoints, and returns the parts that they named. The turns stay.
    /// Fails with `Stale` if one is needed.
    async fn collect(&self, lease: &Lease, turns: &[TurnNumber]) -> Result<Parts>;
}

/// A sleep undoes nothing, so the epoch, the head and the running commands stay as they are.
#[async_trait]
pub trait Sleeping {
    /// Fails with `Stale` if the instance is known to have crashed.
    async fn fall_asleep(&self, lease: &Lease, checkpoint: &Checkpoint) -> Result<()>;

    /// What it will wake from, verified against its digest.
    async fn sleep(&self, key: &Key) -> Result<Option<Checkpoint>>;

    async fn wake(&self, lease: &Lease, instance: InstanceId) -> Result<()>;
}

/// What no restore rolls back.
#[async_trait]
pub trait Overseeing {
    /// Appends entries that [`Self::lasting`] gives back, but for `Sent`. Returns the position before them.
    async fn record(&self, key: &Key, entries: &[Entry], beside: Beside)
    -> Result<JournalPosition>;

    /// Oldest first.
    async fn lasting(&self, key: &Key) -> Result<Vec<(JournalPosition, Entry)>>;

    /// Empty if it has none.
    async fn result(&self, key: &Key, effect: EffectId) -> Result<Vec<u8>>;

    /// See [`Beside::logged`].
    async fn logged(&self, key: &Key, instance: InstanceId) -> Result<u64>;

    /// The journal's entries for the ends of turns, oldest first.
    async fn turn_ends(&self, key: &Key) -> Result<Vec<JournalRecord>>;

    /// Its entry is a lasting one. Messages whose places the log has are left out, but for the last.
    async fn add_reply(&self, key: &Key, reply: Reply, entry: &Entry) -> Result<()>;

    /// The replies to this request that are not delivered, oldest first. A restore undoes the deliveries
    /// after its cut.
    async fn undelivered(&self, key: &Key, agent: &AgentId, request: Digest)
    -> Result<Vec<CallId>>;

    async fn reply(&self, key: &Key, call: CallId) -> Result<Option<Vec<u8>>>;

    async fn deliver(&self, lease: &Lease, call: CallId, replayed: bool) -> Result<()>;

    /// None of the replies so far is to be given again.
    async fn retire_replies(&self, key: &Key) -> Result<()>;

    async fn add_messages(&self, key: &Key, agent: &AgentId, messages: &[Message]) -> Result<()>;

    /// Those after a number that hold some text, in either case. It is a page of bounded size, which is
    /// empty only at the end.
    async fn messages(&self, key: &Key, after: u64, text: &str) -> Result<Vec<Logged>>;
}

/// Who may call the daemon over TCP.
#[async_trait]
pub trait Admitting {
    /// Of every tenant.
    async fn tokens(&self) -> Result<Vec<Token>>;

    async fn add_token(&self, token: &Token) -> Result<()>;

    async fn remove_token(&self, id: &str) -> Result<()>;
}
