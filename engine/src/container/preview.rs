//! Says what a cut would find, for a caller that chooses its own verdicts.

use turnpoint_model::{Changes, Rule, SavedState};

use super::{Container, Tracking, cutter::Cutter};
use crate::{Context, Result, weighing::Since};

impl Container {
    pub(super) fn look_ahead(&self, parent: &SavedState) -> Result<(Rule, Changes)> {
        let files = &self.store.files;
        let mut tracking = self.tracking_since(parent);
        let Tracking { tracker, since, line, .. } = &mut *tracking;
        let since = since.map_or_else(|| Since::saved(parent, &**files), Ok)?;
        let (ledger, findings) = line.read(&self.shim, parent, || tracker.peek())?;
        let findings = findings.context("inspect the sandbox")?;

        let draft = self.unchanged(parent, ledger);
        let mut cutter = Cutter {
            marked_since: &mut None,
            container: self,
            findings: &findings,
            draft,
            since,
            is_last: false,
        };
        cutter.decide()?;
        let (draft, mut changes) = (cutter.draft, Changes::default());
        if draft.snapshot != parent.snapshot {
            let diff = files.diff(parent.snapshot, draft.snapshot)?;
            (changes.paths, changes.paths_omitted) = (diff.paths, diff.paths_omitted);
        }
        changes.processes = findings.processes;
        Ok((draft.rule, changes))
    }
}
