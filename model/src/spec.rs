//! What is fixed when a sandbox is created. Its forks get the same, but for the host's port numbers.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Authority, Digest, Name, Policy, Retention, Watch};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub runtime: RuntimeKind,
    pub hostname: String,
    /// The host's user and group id for the sandbox's root; the next 65,535 follow it.
    pub id_base: u32,
    pub limits: Limits,
    pub policy: Policy,
    /// Patterns for [`crate::Ignored`].
    pub ignored: Vec<String>,
    /// The OCI image that it was made from, as it was asked for, and its id.
    pub origin: Option<(String, String)>,
    pub defaults: Defaults,
    /// The default user, by number.
    pub owner: Owner,
    pub network: Option<Network>,
    pub shares: Vec<Share>,
    pub labels: BTreeMap<String, String>,
    /// It is removed this long after it was made.
    pub lifetime_ms: Option<u64>,
    /// Its journal keeps uploads and commands' input, and not only their sizes.
    pub record_input: bool,
    pub retention: Retention,
    /// It is put to sleep once it has been idle for this long.
    pub sleep_after_ms: Option<u64>,
    pub authority: Authority,
    pub watches: Vec<Watch>,
    /// It may have no new declared or guarded effect.
    pub effects_denied: bool,
    /// The id of the token that made it, if one did.
    pub made_by: Option<String>,
    /// The path of its [`crate::Berth`], if it runs only for as long as a container of containerd's does.
    pub berth: Option<String>,
    /// Files in its shares have the same owners inside as on the host.
    pub keeps_ids: bool,
    /// Of the import that its first files were made from.
    pub base: Option<Digest>,
    /// The host that keeps its last remote checkpoint at hand, and is the first to take it over.
    pub standby_host: Option<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuntimeKind {
    #[default]
    Container,
    Microvm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub pids: u32,
    pub disk_bytes: Option<u64>,
}

/// What a command gets unless it, or its session, says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub environment: Vec<(String, String)>,
    pub user: Option<String>,
    pub directory: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    /// Without this, its link serves only its published ports.
    pub outbound: bool,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub ports: Vec<Port>,
    #[serde(default)]
    pub guard: Vec<String>,
    #[serde(default)]
    pub intercept: Vec<String>,
    /// Only if HTTPS is intercepted.
    #[serde(default)]
    pub signer: Option<Signer>,
}

/// A certificate authority that only one sandbox and its forks trust. Both are PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Signer {
    pub certificate: String,
    pub key: String,
}

impl std::fmt::Debug for Signer {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Signer")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub host: SocketAddr,
    pub sandbox: u16,
}

/// A folder of the host's that is mounted in the sandbox, and is in no checkpoint. Neither path has
/// a symlink in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub host: String,
    pub path: String,
    pub read_only: bool,
}
