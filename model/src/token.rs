//! What a token's holder may reach, and how much it may make.

use serde::{Deserialize, Serialize};

use crate::{Digest, Limits, Name, SandboxId, Tenant};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    /// Of its secret.
    pub digest: Digest,
    pub tenant: Tenant,
    pub reach: Reach,
    pub quota: Quota,
    pub expires_unix_ms: Option<u64>,
    pub note: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    Tenant,
    /// And the forks that the token makes; not a later sandbox of that name.
    Sandbox {
        id: SandboxId,
        name: Name,
    },
    Metrics,
}

/// All but the first are for each sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub sandboxes: Option<u32>,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    pub pids: Option<u32>,
}

impl Quota {
    /// The first of the limits that allows more than this does.
    pub fn passed_by(&self, limits: &Limits) -> Option<&'static str> {
        fn passes<T: PartialOrd>(limit: Option<T>, most: Option<T>) -> bool {
            most.is_some() && (limit.is_none() || limit > most)
        }
        let each = [
            ("cores", passes(limits.cpus, self.cpus)),
            ("memory", passes(limits.memory_bytes, self.memory_bytes)),
            ("disk", passes(limits.disk_bytes, self.disk_bytes)),
            ("processes", passes(Some(limits.pids), self.pids)),
        ];
        each.into_iter().find(|it| it.1).map(|it| it.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_limit_is_more_than_any_quota() {
        let quota = Quota { memory_bytes: Some(8), ..Quota::default() };
        let passed = [None, Some(9), Some(8)]
            .map(|memory_bytes| quota.passed_by(&Limits { memory_bytes, ..Limits::default() }));
        assert_eq!(passed, [Some("memory"), Some("memory"), None]);
    }
}
