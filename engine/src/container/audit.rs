//! Draws the verdicts that the oracle judges, and takes its fingerprints.
//!
//! A verdict is judged from the fingerprints of its own cut and the one before. So a cut that is
//! drawn by lot is fingerprinted, and so is the next, which is judged.

use std::fs;

use turnpoint_oracle::{Facts, Fingerprint, Glance, Target};
use turnpoint_wire::shim::{FINGERPRINT_NAMES, Reply, Step};

use super::Container;
use crate::{Context, Error, Result, auditor::Auditor, random, shim::Dialogue};

pub struct Sampling {
    share: f64,
    /// Whether the next cut has been drawn.
    pub is_drawn: bool,
    /// The last cut, and its sleepers just after the thaw.
    pub baseline: Option<(Fingerprint, Glance)>,
    /// For a caller that asks for glances: the sleepers that only freezes have stirred since the last
    /// image was taken, as they were after the last thaw.
    pub undisturbed: Option<Glance>,
    /// The turn would have been `none` with no freeze, had the oracle not needed one.
    pub was_still: bool,
}

impl Sampling {
    pub fn new(share: f64) -> Self {
        let mut sampling =
            Self { share, is_drawn: false, baseline: None, undisturbed: None, was_still: false };
        sampling.next(|| None);
        sampling
    }

    pub fn is_due(&self) -> bool {
        self.is_drawn || self.baseline.is_some()
    }

    /// Call after each cut.
    pub fn next(&mut self, baseline: impl FnOnce() -> Option<(Fingerprint, Glance)>) {
        self.baseline = self.is_drawn.then(baseline).flatten();
        self.is_drawn = f64::from(u32::from_ne_bytes(random())) < self.share * 2f64.powi(32);
    }
}

impl Container {
    pub(super) fn glance(&self) -> Glance {
        Glance::take(&Target { init: self.init_pid as i32, cgroup: &self.cgroup })
    }

    /// The inner error says why the oracle could not, which is no reason to fail a cut.
    pub(super) fn fingerprint(
        &self,
        frozen: &mut Dialogue,
    ) -> Result<std::result::Result<Fingerprint, String>> {
        if let Reply::Refused(why) = frozen.ask(&Step::Fingerprint)? {
            tracing::warn!(sandbox = %self.plan.sandbox, error = why, "an audit was skipped");
            self.store.counters.lock().audits_failed += 1;
            return Ok(Err(why));
        }
        let [files, processes] = FINGERPRINT_NAMES.map(|name| {
            let path = self.store.state.instance(self.plan.instance).join(name);
            let bytes = fs::read(&path).and_then(|bytes| fs::remove_file(&path).map(|()| bytes));
            Ok::<_, Error>(Facts::decode(&bytes.context("read a fingerprint")?))
        });
        let fingerprint =
            files?.zip(processes?).map(|(files, processes)| Fingerprint { files, processes });
        Ok(fingerprint.ok_or_else(|| "the sandbox was started by another version".into()))
    }

    pub(super) fn auditor(&self) -> Auditor<'_> {
        Auditor { plan: &self.plan, store: &self.store, ignored: &self.ignored }
    }
}
