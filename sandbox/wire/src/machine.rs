//! What is said of a microVM: by the daemon to its shim, and by either to the agent in its guest.

use std::path::PathBuf;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    frame::Message,
    shim::{Ledger, Network},
};

/// The vsock port on which the agent takes one [`Order`] for each connection.
pub const AGENT_PORT: u32 = 1;
/// The one on which it passes bytes to and from init.
pub const INIT_PORT: u32 = 2;

/// Sent on the shim's standard input, and answered there by `Running` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub directory: PathBuf,
    /// Its path below each hierarchy's root.
    pub cgroup: String,
    pub firecracker: PathBuf,
    pub jailer: Option<PathBuf>,
    /// The user and group that a jailed Firecracker runs as.
    pub user: u32,
    pub cpus: Option<f64>,
    pub memory_bytes: u64,
    pub disk: PathBuf,
    pub source: Source,
    pub ledger: Ledger,
    /// Whether the guest still has the ledger's open jobs.
    pub has_processes: bool,
    pub network: Option<Network>,
    /// How long the guest may take to answer.
    pub deadline_ms: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Source {
    Boot {
        kernel: PathBuf,
        initramfs: PathBuf,
        arguments: String,
        processors: u32,
    },
    /// It is left paused.
    Snapshot {
        state: PathBuf,
        memory: PathBuf,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order<T> {
    /// Thaw whatever a cut has left frozen.
    Release,
    /// One of the daemon's.
    Other(T),
}

/// All of it is untrusted.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answer<T>(pub Result<T, String>);

impl Message for Launch {}

impl<T: Serialize + DeserializeOwned> Message for Order<T> {
    const MAX_BYTES: usize = 8 << 20;
}

impl<T: Message> Message for Answer<T> {
    const MAX_BYTES: usize = T::MAX_BYTES + (64 << 10);
}

impl Message for () {
    const MAX_BYTES: usize = 0;
}

impl Message for bool {
    const MAX_BYTES: usize = 1;
}

impl Message for u64 {
    const MAX_BYTES: usize = 10;
}
