//! Has the oracle judge a sample of verdicts, and compare restores with their cuts.
//!
//! A verdict is judged from the fingerprints of its own cut and the one before. So a cut that is
//! drawn by lot is fingerprinted, and so is the next, which is judged.

use std::{fs, time::Instant};

use turnpoint_model::{
    Audit, Comparison, Digest, Fingerprints, Ignored, MAX_LISTED_DIFFERENCES, SavedState, Verdict,
    excerpt,
};
use turnpoint_oracle::{Difference, Facts, Fingerprint, Glance, Target};
use turnpoint_wire::shim::{FINGERPRINT_NAMES, Reply, Step};

use super::Container;
use crate::{Blobs, Context, Error, Result, random, shim::Dialogue};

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

/// A cut, as the oracle saw it.
pub struct Sight {
    pub fingerprint: Fingerprint,
    /// Those that have only been stirred by freezes: since the baseline, if there is one.
    pub sleepers: Glance,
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

    /// `None` if the cut has no fingerprint, or one of another format. What a freeze alters in
    /// `sleepers` is left out. The oracle's work began at `start`.
    pub(super) fn compare(
        &self,
        cut: &SavedState,
        restored: &Fingerprint,
        sleepers: &Glance,
        start: Instant,
    ) -> Result<Option<Comparison>> {
        let Some(Fingerprints { files, processes }) = cut.fingerprints else { return Ok(None) };
        let (sandbox, mut comparison) = (self.plan.sandbox, Comparison::default());
        let is_ignored = |subject: &[u8]| subject.starts_with(b"/") && self.ignored.covers(subject);
        for (digest, now) in [(Some(files), &restored.files), (processes, &restored.processes)] {
            let Some(digest) = digest else { continue };
            let stored = self.store.blobs(sandbox).get(digest)?;
            let Some(then) = Facts::decode(&stored).map(|facts| sleepers.blur(facts)) else {
                return Ok(None);
            };
            let differences = || then.differences(now).filter(|one| !is_ignored(one.subject));
            comparison.facts += then.count() as u64;
            comparison.unchecked += then.unknown() as u64;
            comparison.differing += differences().count() as u64;
            comparison.differences.extend(listed(differences()));
        }
        comparison.differences.truncate(MAX_LISTED_DIFFERENCES);
        comparison.oracle_ms = start.elapsed().as_secs_f64() * 1e3;
        Ok(Some(comparison))
    }

    /// The same for an instance that has not run since its restore, which is counted.
    pub(super) fn audit_restore(
        &self,
        cut: &SavedState,
        restored: &Fingerprint,
        start: Instant,
    ) -> Result<Option<Comparison>> {
        let Some(comparison) = self.compare(cut, restored, &Glance::default(), start)? else {
            return Ok(None);
        };
        // Its owner has given up that promise.
        if !self.plan.spec.policy.accept_inexact {
            let mut counts = self.store.counters.lock();
            counts.restores_audited += 1;
            if comparison.differing > 0 {
                counts.restores_inexact += 1;
                let (sandbox, differences) = (self.plan.sandbox, &comparison.differences);
                tracing::error!(%sandbox, ?differences, "a restore differs from its cut");
            }
        }
        Ok(Some(comparison))
    }
}

impl Sight {
    pub fn judge(&self, given: Verdict, baseline: &Fingerprint, ignored: &Ignored) -> Audit {
        let now = &self.fingerprint;
        let files = baseline.files.differences(&now.files);
        let files = listed(files.filter(|one| !ignored.covers(one.subject)));
        let processes = baseline.processes.differences(&now.processes);
        let processes = listed(processes.filter(|one| !self.sleepers.covers(one.subject)));
        let needed = Verdict::saving(!files.is_empty(), !processes.is_empty());
        let mut differences =
            if given.saves_files() { [processes, files] } else { [files, processes] }.concat();
        differences.truncate(MAX_LISTED_DIFFERENCES);
        Audit { given, needed, differences }
    }

    /// What a restore of this cut must give. If the parent's image was kept, `kept` has any
    /// fingerprint of it that still holds.
    pub fn store(&self, kept: Option<Option<Digest>>, blobs: &Blobs) -> Result<Fingerprints> {
        let Fingerprint { files, processes } = &self.fingerprint;
        let processes = match kept {
            None => blobs.put(&processes.encode())?,
            Some(Some(of_the_image)) => of_the_image,
            Some(None) => blobs.put(&self.sleepers.blur(processes.clone()).encode())?,
        };
        Ok(Fingerprints { files: blobs.put(&files.encode())?, processes: Some(processes) })
    }
}

/// Adds the time that `work` takes to a count of milliseconds.
pub fn timed<T>(total_ms: &mut f64, work: impl FnOnce() -> T) -> T {
    let (start, done) = (Instant::now(), work());
    *total_ms += start.elapsed().as_secs_f64() * 1e3;
    done
}

fn listed<'a>(differences: impl Iterator<Item = Difference<'a>>) -> Vec<String> {
    let shown = |one: Difference| excerpt(one.to_string().as_bytes(), 600);
    differences.take(MAX_LISTED_DIFFERENCES).map(shown).collect()
}
