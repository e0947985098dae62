//! The work inside the freeze.

use turnpoint_inspector::Findings;
use turnpoint_model::{Files, ImageId, Probed, Rule, SnapshotId, Stir, Verdict, decide};
use turnpoint_oracle::Fingerprint;
use turnpoint_wire::shim::{Pages, Reply, Step};

use super::{
    Container,
    draft::{Draft, Processes},
    launch::share_init,
    notes::Notes,
};
use crate::{
    Error, Result, ledger,
    shim::Dialogue,
    weighing::{self, Since, Weighing},
};

pub struct Cutter<'a> {
    pub container: &'a Container,
    pub findings: &'a Findings,
    pub draft: Draft,
    pub since: Since,
    /// The instance will end, so ignored paths count like any others.
    pub is_last: bool,
    pub marked_since: &'a mut Option<ImageId>,
}

impl<'a> Cutter<'a> {
    /// For a verdict that is to be judged, `audit` is the last cut's fingerprint, and whether the
    /// sandbox had seemed still before the freeze.
    pub fn take(
        &mut self,
        audit: Option<(&Fingerprint, bool)>,
        frozen: &mut Dialogue,
    ) -> Result<()> {
        self.decide()?;
        if let Some((baseline, was_still)) = audit {
            self.judge(baseline, was_still)?;
        }
        self.take_processes(frozen)
    }

    /// Settles the rule, and takes any snapshot that it calls for.
    pub fn decide(&mut self) -> Result<()> {
        let needs_image = self.needs_image();
        let stir = self.stir(needs_image);
        let files = self.take_files(needs_image, stir)?;
        self.draft.rule = decide(files, stir);
        Ok(())
    }

    /// Saves what the caller chose. What that leaves out stays pending for later cuts.
    pub fn take_chosen(&mut self, verdict: Verdict, frozen: &mut Dialogue) -> Result<()> {
        let needs_image = self.needs_image();
        self.since.unsaved = self.stir(needs_image);
        (self.draft.rule, self.draft.has_older_changes) =
            (Rule::Chosen(verdict), self.since.is_behind);
        if verdict.saves_files() {
            self.draft.snapshot = self.snapshot()?;
            let keeps_image =
                verdict == Verdict::Filesystem && needs_image && self.since.unsaved.is_none();
            if keeps_image && self.weighing().changed_held_file(self.draft.snapshot)?.is_some() {
                self.since.unsaved = Some(Stir::Reached);
            }
        } else {
            self.since.is_behind |= self.findings.files != Probed::Silent;
            if needs_image && self.findings.altered_held() {
                self.since.unsaved.get_or_insert(Stir::Reached);
            }
        }
        self.take_processes(frozen)
    }

    fn take_processes(&mut self, frozen: &mut Dialogue) -> Result<()> {
        if let Some(path) = self.findings.moved_share() {
            return Err(Error::Unsaveable(format!(
                "the shared folder at {path} was moved with its parent; move that back"
            )));
        }
        if self.draft.rule.verdict().saves_processes() {
            self.since.unsaved = None;
            self.draft.processes =
                if self.needs_image() { self.dump(frozen)? } else { Processes::None };
        }
        Ok(())
    }

    /// Whether a fresh init would not do.
    fn needs_image(&self) -> bool {
        self.findings.has_survivors()
            || self.draft.ledger.jobs.iter().any(|job| job.open)
            || self.findings.inherited() != self.container.pristine
    }

    fn stir(&self, needs_image: bool) -> Option<Stir> {
        let Draft { parent, ledger, .. } = &self.draft;
        let streams_moved = ledger::streams_moved(ledger, parent);
        weighing::stir(self.findings, &self.since, streams_moved, needs_image)
    }

    fn weighing(&self) -> Weighing<'a> {
        let Container { store, plan, ignored, .. } = self.container;
        Weighing {
            files: &*store.files,
            tree: plan.instance,
            ignored,
            findings: self.findings,
            parent: self.draft.parent.snapshot,
            parent_is_linked: self.draft.parent.image.is_some_and(|image| image.linked),
            is_last: self.is_last,
        }
    }

    fn take_files(&mut self, needs_image: bool, stir: Option<Stir>) -> Result<Files> {
        let (weighing, draft) = (self.weighing(), &mut self.draft);
        draft.has_older_changes = self.since.is_behind;
        let take = || draft.parts.snapshot(weighing.tree);
        let (files, snapshot) = weighing.files(&mut self.since, needs_image, stir, take)?;
        if let (Files::Changed { .. }, Some(snapshot)) = (&files, snapshot) {
            draft.snapshot = snapshot;
        }
        Ok(files)
    }

    /// A miss is put right while the sandbox is still frozen.
    fn judge(&mut self, baseline: &Fingerprint, was_still: bool) -> Result<()> {
        let Some(sight) = &self.draft.sight else { return Ok(()) };
        // Only a process that woke can have changed anything since the sandbox seemed still.
        let has_woken = self.findings.has_restartable()
            || matches!(self.findings.stir, Some(Stir::Started | Stir::Ended | Stir::Ran));
        let given = if was_still && !has_woken { Verdict::None } else { self.draft.rule.verdict() };
        let audit = sight.judge(given, baseline, &self.container.ignored);
        if audit.is_miss() {
            (self.draft.snapshot, self.draft.rule) = (self.snapshot()?, Rule::Overruled);
        }
        self.draft.audit = Some(audit);
        Ok(())
    }

    fn snapshot(&mut self) -> Result<SnapshotId> {
        let snapshot;
        (snapshot, self.since.mark) = self.draft.parts.snapshot(self.container.plan.instance)?;
        self.since.is_behind = false;
        Ok(snapshot)
    }

    fn dump(&mut self, frozen: &mut Dialogue) -> Result<Processes> {
        if let Some(name) = &self.findings.stranger {
            return Err(Error::Unsaveable(format!(
                "{name} was put into the sandbox from outside; end it, or start it with `turnpoint exec`"
            )));
        }
        let Container { store, plan, pristine, soft_dirty, .. } = self.container;
        let (id, image) = self.draft.parts.image(self.container.dump_bytes())?;
        share_init(&store.state.instance(plan.instance), &image)?;
        Notes { pristine: *pristine, waits: self.findings.waits.clone() }.write(&image)?;
        let marked_since = self.marked_since.take();
        let outline = store.state.instance(plan.instance).join("parent");
        let rest = self.draft.parent.image.filter(|&last| {
            Some(last.id) == marked_since
                && !store.images.is_known_damaged(last.id)
                && store.images.outline(last, &outline).is_ok()
        });
        let pages = match (soft_dirty, rest) {
            (false, _) => Pages::All,
            (true, None) => Pages::AllAndTrack,
            (true, Some(_)) => Pages::WrittenSince(outline),
        };
        let linked = match frozen.ask(&Step::Dump { image, pages })? {
            Reply::Dumped { linked } => linked,
            other => return Err(Error::unexpected(&other)),
        };
        if linked {
            self.draft.snapshot = self.snapshot()?;
            self.draft.rule = self.draft.rule.clone().with_link();
        }
        // The snapshot may have the dump's link by now, so it cannot stand by itself.
        frozen.ask(&Step::FinishDump).map_err(|error| match error {
            Error::Unsaveable(_) => Error::Shim(error.to_string()),
            other => other,
        })?;
        *self.marked_since = soft_dirty.then_some(id);
        Ok(Processes::Dumped { id, linked, rest })
    }
}
