//! A cut between its thaw and its commit.

use std::time::Duration;

use turnpoint_inspector::Findings;
use turnpoint_model::{
    Audit, Changes, Cost, Image, ImageId, Rule, SandboxId, SavedState, SnapshotId, Tenant,
};
use turnpoint_wire::shim::Ledger;

use crate::{
    Cut, Result,
    auditor::{Sight, timed},
    ledger,
    store::NewParts,
};

pub enum Processes {
    AsInParent,
    /// Nothing is alive but init.
    None,
    Dumped {
        id: ImageId,
        linked: bool,
        /// The image that has the pages which it lacks.
        rest: Option<Image>,
    },
}

pub struct Draft {
    pub tenant: Tenant,
    pub sandbox: SandboxId,
    pub parent: SavedState,
    pub parts: NewParts,
    pub rule: Rule,
    pub snapshot: SnapshotId,
    pub processes: Processes,
    pub ledger: Ledger,
    /// `None` if there was no freeze.
    pub findings: Option<Findings>,
    /// Its snapshot may have changes that the probes reported in earlier turns.
    pub has_older_changes: bool,
    pub sight: Option<Sight>,
    pub audit: Option<Audit>,
    pub frozen: Duration,
    pub cost: Cost,
}

impl Draft {
    pub fn image(&self) -> Option<ImageId> {
        match self.processes {
            Processes::AsInParent => self.parent.image.map(|image| image.id),
            Processes::None => None,
            Processes::Dumped { id, .. } => Some(id),
        }
    }

    /// Puts it all on disk, and lists what changed.
    pub fn store(mut self) -> Result<Cut> {
        let (store, mut cost, mut dump_bytes) = (&self.parts.store, self.cost, 0);
        cost.oracle_ms += cost.oracle_frozen_ms;
        let image = match self.processes {
            Processes::AsInParent => self.parent.image,
            Processes::None => None,
            Processes::Dumped { id, linked, rest } => {
                rest.map_or(Ok(()), |parent| store.images.fill(id, parent))?;
                let packed = store.images.pack(&self.tenant, id, self.parent.image)?;
                (cost.process_bytes, dump_bytes) = (packed.bytes, packed.dump_bytes);
                Some(Image { id, digest: packed.digest, linked, unflushed: false })
            }
        };
        let blobs = store.blobs(self.sandbox);
        let keeps_image = matches!(self.processes, Processes::AsInParent);
        // Only a verdict that the caller chose can leave an image behind its jobs.
        let keeps_jobs = keeps_image
            && matches!(self.rule, Rule::Chosen(_))
            && ledger::streams_moved(&self.ledger, &self.parent);
        let (sessions, jobs) = ledger::store(self.ledger, &self.parent.jobs, &blobs)?;
        let jobs = if keeps_jobs { self.parent.jobs.clone() } else { jobs };
        // Unless this turn was judged, the parent's fingerprint would hide a change that it missed.
        let judged = self.audit.as_ref().and(self.parent.fingerprints).and_then(|it| it.processes);
        let kept = keeps_image.then_some(judged);
        let fingerprints = self
            .sight
            .map(|sight| timed(&mut cost.oracle_ms, || sight.store(kept, &blobs)))
            .transpose()?;
        let mut changes = Changes { audit: self.audit, ..Changes::default() };
        if let Some(findings) = self.findings {
            if self.snapshot != self.parent.snapshot {
                let diff = store.files.diff(self.parent.snapshot, self.snapshot)?;
                // A dump makes and removes its link from outside the sandbox.
                let has_link = [self.parent.image, image].iter().flatten().any(|it| it.linked);
                if !self.has_older_changes && !has_link {
                    changes.missed_by_probes = findings.missed(&diff.files);
                }
                cost.file_bytes = diff.new_bytes;
                (changes.paths, changes.paths_omitted) = (diff.paths, diff.paths_omitted);
            }
            changes.processes = findings.processes;
        }
        store.counters.add(self.sandbox, &changes);
        let mut state = SavedState { snapshot: self.snapshot, image, sessions, jobs, fingerprints };
        if self.rule.is_files_only() {
            state.leave_out_processes();
        }
        self.parts.keep(&state);
        Ok(Cut { state, rule: self.rule, changes, frozen: self.frozen, cost, dump_bytes })
    }
}
