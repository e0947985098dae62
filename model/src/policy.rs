//! What a sandbox's owner wants done when something goes wrong.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Recoveries in a row, after which a sandbox stays crashed.
pub const MAX_RECOVERIES: u32 = 5;
/// An instance that lives this long starts that count again.
pub const STEADY_LIFE: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// A crashed sandbox waits to be restored.
    pub manual_recovery: bool,
    /// Consent, given ahead, to restoring a checkpoint that lacks its processes.
    pub accept_files_only: bool,
    pub gate_deadline_ms: u64,
    /// The gate opens when a checkpoint fails or misses the deadline.
    pub fail_open: bool,
    /// Consent to a caller's saving less than a turn needs.
    pub accept_inexact: bool,
    /// Its forks may have no new declared or guarded effect.
    pub deny_fork_effects: bool,
    /// The gate stays shut until the checkpoint is in the remote store too.
    pub wait_for_remote: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            manual_recovery: false,
            accept_files_only: false,
            gate_deadline_ms: 300_000,
            fail_open: false,
            accept_inexact: false,
            deny_fork_effects: false,
            wait_for_remote: false,
        }
    }
}

/// How long to wait before a recovery that has `earlier` ones before it in a row; `None` to stop.
/// `jitter` is random, so that sandboxes which crashed together do not come back together.
pub fn backoff(earlier: u32, jitter: u8) -> Option<Duration> {
    match earlier {
        0 => Some(Duration::ZERO),
        MAX_RECOVERIES.. => None,
        _ => Some(FIRST_BACKOFF * (1 << (earlier - 1)) * (128 + u32::from(jitter)) / 256),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_within_their_jitter_and_then_stop() {
        let waits_ms = |jitter| {
            let waits = (0..99).map_while(|earlier| backoff(earlier, jitter));
            waits.map(|wait| wait.as_millis()).collect::<Vec<_>>()
        };
        assert_eq!(waits_ms(0), [0, 250, 500, 1000, 2000]);
        assert_eq!(waits_ms(255), [0, 748, 1496, 2992, 5984]);
    }
}
