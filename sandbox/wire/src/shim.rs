//! Between the daemon and a shim. Each request has a connection of its own, though one that
//! asked for the ledger may ask again.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    ByteBuf,
    frame::Message,
    init::{Command, Stream, TerminalSize},
};

/// The shim's socket, in its instance's directory.
pub const SOCKET_NAME: &str = "shim.sock";
/// The copy of init, in an instance's directory and in each of its images.
pub const INIT_NAME: &str = "init";
/// A file in a stored image's folder, which says that a lazy restore of it went wrong.
pub const EAGER_NAME: &str = "eager";
/// The facts of a fingerprint, in an instance's directory.
pub const FINGERPRINT_NAMES: [&str; 2] = ["files.facts", "processes.facts"];

/// Sent on the shim's standard input, while its files are still being prepared. It has no answer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Prelude {
    /// Its path below each hierarchy's root.
    pub cgroup: String,
    pub criu: PathBuf,
    /// Whether the launch will have an image.
    pub restores: bool,
}

/// Sent next, and answered there by `Running` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub directory: PathBuf,
    pub tree: PathBuf,
    pub hostname: String,
    pub id_base: u32,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub pids: u32,
    /// With an image, the instance is left frozen until a `Freeze` request thaws it.
    pub image: Option<PathBuf>,
    /// Where to find the files of pages that were left out of `image`.
    pub stored: Option<Stored>,
    /// The processes' pages are still being put into `image`, until [`Paged`] is sent.
    pub pages_follow: bool,
    /// Nobody waits for it, so it has time to get ready for its first command.
    pub is_standby: bool,
    pub ledger: Ledger,
    pub network: Option<Network>,
    pub shares: Vec<Share>,
    /// The user and group in the sandbox whom a shared folder's owner appears as.
    pub owner: (u32, u32),
    /// In place of that, every id in a shared folder is the same inside.
    pub keeps_ids: bool,
}

/// It has no answer of its own.
#[derive(Debug, Serialize, Deserialize)]
pub struct Paged;

/// An image in the chunk store.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stored {
    pub folder: PathBuf,
    pub digest: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Network {
    pub outbound: bool,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub guard: Vec<String>,
    pub intercept: Vec<String>,
    /// A certificate and its key, if HTTPS is intercepted.
    pub signer: Option<(String, String)>,
    /// With none, the host's are asked.
    pub resolvers: Vec<SocketAddr>,
    /// A network namespace that is the outside, in place of the host's. Its own rules then decide.
    pub pod: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub host: String,
    pub path: String,
    pub read_only: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// `Running`; the connection then stays open for as long as the instance lives.
    Watch,
    /// `Admitted`; then, for a job that is not in the background, as `Attach` from offset 0.
    Start {
        command: u64,
        spec: Box<Command>,
        options: JobOptions,
    },
    /// `Admitted`, any `Output`, then `Exit` if it has ended, or else `Done`.
    Attach {
        command: u64,
        offset: u64,
        follow: bool,
    },
    /// `Exit`, once it has ended.
    Wait {
        command: u64,
    },
    /// `Admitted`, then `InputTaken`.
    Input {
        command: u64,
        data: ByteBuf,
        close: bool,
    },
    Signal {
        command: u64,
        signal: i32,
    },
    Resize {
        command: u64,
        size: TerminalSize,
    },
    Jobs,
    /// For an instance that has run nothing yet. `Done`.
    Rename {
        hostname: String,
    },
    /// `known` lists the commands and versions whose records the daemon has.
    Ledger {
        known: Vec<(u64, u64)>,
    },
    /// `Done` once it is frozen; [`Step`]s follow. Hanging up lets any dump finish, and thaws.
    ///
    /// A microVM's shim only parks init, or says `Silent`. The daemon then freezes and pauses the
    /// guest itself, and the shim undoes both at any step, or when the daemon hangs up.
    Freeze,
    /// Starts the restartable jobs that a restore gave back. `Done`.
    Relaunch,
    /// `Admitted`. The daemon then sends one byte with a TCP connection's descriptor, which is joined
    /// to this port of the sandbox. `Done`.
    LetIn {
        port: u16,
    },
    /// `NetworkFailures`.
    NetworkFailures,
    /// For a microVM whose guest is silent: as `Freeze`, but init is not asked to park.
    Hold,
}

/// What may be done to a frozen instance.
#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// `Dumped`, while any link that the dump needs is still in the filesystem.
    Dump { image: PathBuf, pages: Pages },
    /// Lets the dump clean up. `Done` once the instance is frozen again.
    FinishDump,
    /// `Done` once init has answered, which shows that it was alive throughout.
    Thaw,
    /// The same, but restartable jobs stay frozen until the daemon hangs up.
    ThawInit,
    /// `Done` once the oracle's facts are written, or `Refused`; it stays frozen either way.
    Fingerprint,
}

/// Which a dump is to have.
#[derive(Debug, Serialize, Deserialize)]
pub enum Pages {
    All,
    /// And the kernel is to mark those that are written from now on.
    AllAndTrack,
    /// The same, but only those that are marked. The folder has the last dump's maps of its pages.
    WrittenSince(PathBuf),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Running {
        init_pid: u32,
    },
    /// Init will see this request before any later one, and before any later cut.
    Admitted,
    Output {
        stream: Stream,
        offset: u64,
        data: ByteBuf,
    },
    Exit(Exit),
    InputTaken {
        accepted: bool,
    },
    Jobs(Vec<JobStatus>),
    Ledger(Ledger),
    Dumped {
        linked: bool,
    },
    Done,
    NoSuchCommand,
    /// A limit was reached.
    Refused(String),
    Failed(String),
    /// The dump met something that it cannot save. The sandbox has been thawed.
    Unsaveable(String),
    /// When, what, and why.
    NetworkFailures(Vec<(u64, String, String)>),
    /// A microVM's guest did not answer in time.
    Silent,
}

impl Message for Prelude {}
impl Message for Launch {}
impl Message for Paged {}
impl Message for Request {}
impl Message for Step {}
impl Message for Reply {}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobOptions {
    pub summary: String,
    pub session: Option<String>,
    pub timeout_ms: Option<u64>,
    pub background: bool,
    /// It is in no process image, and is started again after a restore.
    pub restartable: bool,
    /// Its output may show them, so no checkpoint has that.
    pub has_secrets: bool,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Command,
    /// It calls a model through the relay.
    Agent,
    /// Its output is for the daemon alone, and is not kept.
    Relay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub input_bytes: u64,
    pub output_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub command: u64,
    pub summary: String,
    pub background: bool,
    pub restartable: bool,
    pub terminal: bool,
    /// An upload or download, which a restore ends.
    pub transfer: bool,
    pub role: Role,
    pub exit: Option<Exit>,
    pub output_bytes: u64,
    /// How much of that it had when this instance began.
    pub restored_bytes: u64,
}

/// The part of a checkpoint that the shim holds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub sessions: Vec<(String, ByteBuf)>,
    pub jobs: Vec<SavedJob>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedJob {
    pub command: u64,
    pub version: u64,
    pub open: bool,
    pub remaining_ms: Option<u64>,
    /// `None` if the daemon has it already.
    pub record: Option<ByteBuf>,
}
