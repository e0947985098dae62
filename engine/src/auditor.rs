//! Compares the oracle's fingerprints: a restore with its cut, and a cut with the one before.

use std::time::Instant;

use turnpoint_model::{
    Audit, Comparison, Digest, Fingerprints, Ignored, MAX_LISTED_DIFFERENCES, SavedState, Verdict,
    excerpt,
};
use turnpoint_oracle::{Difference, Facts, Fingerprint, Glance};

use crate::{Blobs, Error, Plan, Result, Store};

pub struct Auditor<'a> {
    pub plan: &'a Plan,
    pub store: &'a Store,
    pub ignored: &'a Ignored,
}

/// A cut, as the oracle saw it.
pub struct Sight {
    pub fingerprint: Fingerprint,
    /// Those that have only been stirred by freezes: since the baseline, if there is one.
    pub sleepers: Glance,
}

impl Auditor<'_> {
    /// `None` if the cut has no fingerprint, or one of another format. What a freeze alters in
    /// `sleepers` is left out. The oracle's work began at `start`.
    pub fn compare(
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
    pub fn audit_restore(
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

/// For a caller that asked for a comparison.
pub fn required(compared: Option<Comparison>) -> Result<Comparison> {
    compared.ok_or_else(|| Error::Shim("its fingerprint is from another version".into()))
}
