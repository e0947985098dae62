//! The cut: one frozen instant, at which the verdict is settled and all that it calls for is taken.

use std::{
    sync::{MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use turnpoint_filesystem::Mark;
use turnpoint_inspector::Findings;
use turnpoint_model::{
    Files, Probed, Rule, SavedState, SnapshotId, Stir, Testimony, decide, excerpt, weigh,
};
use turnpoint_wire::shim::{Ledger, Reply, Request, Step};

use super::{
    Container, Tracking,
    draft::{Draft, NewParts, Processes},
    launch::share_init,
    ledger,
    notes::Notes,
};
use crate::{Context, Error, Instance, Result, Shim, Unstored, shim::Dialogue};

/// Stands for a held file whose path is not known.
const SOME_FILE: &str = "a file";

/// The sandbox stays frozen until the dialogue is told to thaw, or is dropped.
pub fn freeze(shim: &Shim) -> Result<Dialogue> {
    let mut frozen = shim.dial()?;
    frozen.ask(&Request::Freeze)?;
    Ok(frozen)
}

impl Instance for Container {
    fn init_pid(&self) -> u32 {
        self.init_pid
    }

    fn shim(&self) -> &Shim {
        &self.shim
    }

    fn cut_if_unchanged(&self, parent: &SavedState) -> Result<Option<Unstored>> {
        let (tracking, Some(mark)) = self.tracking_since(parent) else { return Ok(None) };
        // The order matters. With no command open, and then no process astir, nothing is left that
        // could write after the counter is read.
        let ledger = ledger::fetch(&self.shim, parent)?;
        if ledger::streams_moved(&ledger, parent)
            || !tracking.tracker.is_still()
            || self.store.files.moved_since(self.plan.instance, mark)?
        {
            return Ok(None);
        }
        let draft = self.unchanged(parent, ledger);
        Ok(Some(Box::new(|| draft.store())))
    }

    fn cut(&self, parent: &SavedState) -> Result<Unstored> {
        let files = &self.store.files;
        let (mut tracking, mark) = self.tracking_since(parent);
        let mark = mark.map_or_else(|| files.mark(parent.snapshot), Ok)?;
        // If this cut fails at any point, the next one assumes nothing.
        tracking.since = None;
        files.flush(self.plan.instance)?;
        tracking.tracker.prepare().context("track the sandbox")?;

        let start = Instant::now();
        let mut frozen = freeze(&self.shim)?;
        let mut findings = tracking.tracker.inspect().context("inspect the sandbox")?;
        let draft = self.unchanged(parent, ledger::fetch(&self.shim, parent)?);
        let mut cutter =
            Cutter { container: self, frozen: &mut frozen, findings: &findings, draft, mark };
        let taken = cutter.take();
        let Cutter { mut draft, mark, .. } = cutter;
        if let Err(Error::Unsaveable(what)) = taken {
            // With no baseline, every later cut tries the processes again.
            (draft.rule, draft.processes) = (Rule::Unsaveable(what), Processes::None);
            draft.frozen = start.elapsed();
        } else {
            taken?;
            tracking.tracker.reset(&mut findings).context("track the sandbox")?;
            frozen.ask(&Step::Thaw)?;
            draft.frozen = start.elapsed();
            tracking.tracker.settle(matches!(draft.processes, Processes::Dumped { .. }));
            tracking.since = Some((draft.snapshot, draft.image(), mark));
        }
        draft.findings = Some(findings);
        Ok(Box::new(|| draft.store()))
    }
}

impl Container {
    /// The counter at the tracker's baseline, if that baseline is `parent`. If it is not, some cut
    /// was never committed, and what it saw counts as unseen.
    fn tracking_since(&self, parent: &SavedState) -> (MutexGuard<'_, Tracking>, Option<Mark>) {
        let mut tracking = self.tracking.lock().unwrap_or_else(PoisonError::into_inner);
        let saved = (parent.snapshot, parent.image.map(|image| image.id));
        let mark = tracking.since.filter(|since| (since.0, since.1) == saved).map(|since| since.2);
        if mark.is_none() {
            tracking.tracker.forget_baseline();
        }
        (tracking, mark)
    }

    fn unchanged(&self, parent: &SavedState, ledger: Ledger) -> Draft {
        Draft {
            sandbox: self.plan.sandbox,
            parent: parent.clone(),
            parts: NewParts::new(&self.store),
            rule: Rule::NothingChanged,
            snapshot: parent.snapshot,
            processes: Processes::AsInParent,
            ledger,
            findings: None,
            frozen: Duration::ZERO,
        }
    }
}

/// The work inside the freeze.
struct Cutter<'a> {
    container: &'a Container,
    frozen: &'a mut Dialogue,
    findings: &'a Findings,
    draft: Draft,
    mark: Mark,
}

impl Cutter<'_> {
    fn take(&mut self) -> Result<()> {
        let needs_image = self.needs_image();
        let stir = self.stir(needs_image);
        // The old image matters only if it may be kept.
        let files = self.take_files(needs_image && stir.is_none())?;
        self.draft.rule = decide(files, stir);
        if self.draft.rule.verdict().saves_processes() {
            self.draft.processes = if needs_image { self.dump()? } else { Processes::None };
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
        let seen =
            self.findings.stir.or(ledger::streams_moved(ledger, parent).then_some(Stir::Streams));
        match (parent.image.is_some(), needs_image) {
            (false, false) => None,
            (false, true) => seen.or(Some(Stir::Started)),
            (true, false) => seen.or(Some(Stir::Ended)),
            (true, true) => seen,
        }
    }

    fn take_files(&mut self, image_may_stay: bool) -> Result<Files> {
        let (files, probed) = (&self.container.store.files, self.findings.files);
        let moved = probed != Probed::Silent
            || files.moved_since(self.container.plan.instance, self.mark)?;
        let testimony = weigh(probed, moved);
        if testimony == Testimony::Unchanged {
            return Ok(Files::Same);
        }
        let snapshot = self.snapshot()?;
        if testimony == Testimony::Unsure && !files.differs(self.draft.parent.snapshot, snapshot)? {
            return Ok(Files::SameAgain);
        }
        self.draft.snapshot = snapshot;
        Ok(Files::Changed { held: if image_may_stay { self.changed_held_file()? } else { None } })
    }

    /// Either witness is enough.
    fn changed_held_file(&self) -> Result<Option<String>> {
        let Draft { parent, snapshot, .. } = &self.draft;
        let Some(held) = self.findings.held() else { return Ok(Some(SOME_FILE.into())) };
        let path = self.container.store.files.disturbed(parent.snapshot, *snapshot, &held)?;
        let unnamed =
            self.findings.altered_held() || parent.image.is_some_and(|image| image.linked);
        Ok(path.map(|path| excerpt(&path, 200)).or(unnamed.then(|| SOME_FILE.into())))
    }

    fn snapshot(&mut self) -> Result<SnapshotId> {
        let snapshot;
        (snapshot, self.mark) = self.draft.parts.snapshot(self.container.plan.instance)?;
        Ok(snapshot)
    }

    fn dump(&mut self) -> Result<Processes> {
        if let Some(name) = &self.findings.stranger {
            return Err(Error::Unsaveable(format!(
                "{name} was put into the sandbox from outside; end it, or start it with `turnpoint exec`"
            )));
        }
        let Container { store, plan, pristine, .. } = self.container;
        let (id, image) = self.draft.parts.image()?;
        share_init(&store.state.instance(plan.instance), &image)?;
        Notes { pristine: *pristine, waits: self.findings.waits.clone() }.write(&image)?;
        let linked = match self.frozen.ask(&Step::Dump { image })? {
            Reply::Dumped { linked } => linked,
            other => return Err(Error::unexpected(&other)),
        };
        if linked {
            self.draft.snapshot = self.snapshot()?;
            self.draft.rule = self.draft.rule.clone().with_link();
        }
        // The snapshot may have the dump's link by now, so it cannot stand by itself.
        self.frozen.ask(&Step::FinishDump).map_err(|error| match error {
            Error::Unsaveable(_) => Error::Shim(error.to_string()),
            other => other,
        })?;
        Ok(Processes::Dumped { id, linked })
    }
}
