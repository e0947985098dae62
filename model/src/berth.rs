//! What a container of containerd's gives its sandbox. Unlike the spec, it is new with each container.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Defaults, Spec};

/// It is a JSON file, which holds only for as long as its writer keeps it locked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Berth {
    /// The namespace in which the gateway connects and listens.
    pub network: PathBuf,
    pub resolvers: Vec<SocketAddr>,
    /// Where each of the spec's shares now is, in their order.
    pub shares: Vec<String>,
    pub defaults: Defaults,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub pids: Option<u32>,
}

impl Berth {
    pub fn apply(&self, spec: &mut Spec) {
        spec.shares
            .iter_mut()
            .zip(&self.shares)
            .for_each(|(share, host)| share.host.clone_from(host));
        (spec.limits.cpus, spec.limits.memory_bytes) = (self.cpus, self.memory_bytes);
        spec.limits.pids = self.pids.unwrap_or(spec.limits.pids);
        spec.defaults.clone_from(&self.defaults);
    }
}
