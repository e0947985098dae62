//! How the inspector and restores have fared since the daemon started.

use std::sync::{Mutex, MutexGuard, PoisonError};

use turnpoint_model::{Changes, SandboxId};

#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// Changed files that only the filesystem's own record showed.
    pub missed_by_probes: u64,
    pub verdicts_audited: u64,
    pub verdicts_missed: u64,
    pub verdicts_needless: u64,
    pub restores_audited: u64,
    pub restores_inexact: u64,
    /// Fingerprints that could not be taken.
    pub audits_failed: u64,
}

#[derive(Default)]
pub struct Counters(Mutex<Counts>);

impl Counters {
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add(&self, sandbox: SandboxId, changes: &Changes) {
        let mut counts = self.lock();
        counts.missed_by_probes += changes.missed_by_probes;
        let Some(audit) = &changes.audit else { return };
        counts.verdicts_audited += 1;
        counts.verdicts_needless += u64::from(audit.is_needless());
        if audit.is_miss() {
            counts.verdicts_missed += 1;
            tracing::error!(%sandbox, ?audit, "a verdict missed a change, which the audit has saved");
        }
    }
}
