//! The work inside the freeze.

use turnpoint_inspector::Findings;
use turnpoint_model::{
    Files, ImageId, Probed, Rule, SnapshotId, Stir, Testimony, Verdict, decide, excerpt, weigh,
};
use turnpoint_oracle::Fingerprint;
use turnpoint_wire::shim::{Pages, Reply, Step};

use super::{
    Container, Since,
    draft::{Draft, Processes},
    launch::share_init,
    ledger,
    notes::Notes,
};
use crate::{Error, Result, shim::Dialogue};

/// Stands for a held file whose path is not known.
const SOME_FILE: &str = "a file";

pub struct Cutter<'a> {
    pub container: &'a Container,
    pub findings: &'a Findings,
    pub draft: Draft,
    pub since: Since,
    /// The instance will end, so ignored paths count like any others.
    pub is_last: bool,
    pub marked_since: &'a mut Option<ImageId>,
}

impl Cutter<'_> {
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
            if keeps_image && self.changed_held_file(self.draft.snapshot)?.is_some() {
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
        let seen = self
            .findings
            .stir
            .or(self.since.unsaved)
            .or(ledger::streams_moved(ledger, parent).then_some(Stir::Streams));
        match (parent.image.is_some(), needs_image) {
            (false, false) => None,
            (false, true) => seen.or(Some(Stir::Started)),
            (true, false) => seen.or(Some(Stir::Ended)),
            (true, true) => seen,
        }
    }

    fn take_files(&mut self, needs_image: bool, stir: Option<Stir>) -> Result<Files> {
        let (files, probed) = (&self.container.store.files, self.findings.files);
        self.draft.has_older_changes = self.since.is_behind;
        // A new image may depend on an ignored file that no snapshot has yet.
        let moved = probed != Probed::Silent
            || self.since.is_behind && (self.is_last || needs_image && stir.is_some())
            || files.moved_since(self.container.plan.instance, self.since.mark)?;
        let testimony = weigh(probed, moved);
        if testimony == Testimony::Unchanged {
            return Ok(Files::Same);
        }
        let snapshot = self.snapshot()?;
        if testimony == Testimony::Unsure
            && !files.differs(self.draft.parent.snapshot, snapshot)?
            && !self.altered_held(snapshot)?
        {
            return Ok(Files::SameAgain);
        }
        let is_ignored = self.differs_only_where_ignored(snapshot)?;
        // What is held matters only if an image may be paired with other files than its own.
        let matters = needs_image && (is_ignored || stir.is_none());
        let held = if matters { self.changed_held_file(snapshot)? } else { None };
        if is_ignored && held.is_none() {
            self.since.is_behind = true;
            return Ok(Files::Ignored);
        }
        self.draft.snapshot = snapshot;
        Ok(Files::Changed { held })
    }

    fn differs_only_where_ignored(&self, snapshot: SnapshotId) -> Result<bool> {
        let Container { ignored, store, .. } = self.container;
        if ignored.is_empty() || self.is_last {
            return Ok(false);
        }
        let diff = store.files.diff(self.draft.parent.snapshot, snapshot)?;
        Ok(diff.paths_omitted == 0 && diff.paths.iter().all(|change| ignored.covers(&change.path)))
    }

    /// Either witness is enough.
    fn changed_held_file(&self, snapshot: SnapshotId) -> Result<Option<String>> {
        let parent = &self.draft.parent;
        let Some(held) = self.findings.held() else { return Ok(Some(SOME_FILE.into())) };
        let path = self.container.store.files.disturbed(parent.snapshot, snapshot, &held)?;
        if let Some(path) = path {
            return Ok(Some(excerpt(&path, 200)));
        }
        let unnamed =
            parent.image.is_some_and(|image| image.linked) || self.altered_held(snapshot)?;
        Ok(unnamed.then(|| SOME_FILE.into()))
    }

    /// A held file may have lost its name and got it back, which its holder can tell. Where the probes
    /// cannot say, its change time does.
    fn altered_held(&self, snapshot: SnapshotId) -> Result<bool> {
        let (files, findings) = (&self.container.store.files, self.findings);
        let touched = |held: Vec<_>| files.touched(self.draft.parent.snapshot, snapshot, &held);
        let is_blind = findings.files == Probed::Unknown && findings.has_survivors();
        Ok(findings.altered_held() || is_blind && findings.held().map_or(Ok(true), touched)?)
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
