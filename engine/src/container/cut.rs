//! The cut: one frozen instant, at which the verdict is settled and all that it calls for is taken.

use std::{
    sync::{MutexGuard, PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use turnpoint_model::{Changes, Comparison, Cost, Rule, SavedState, Scrutiny, Verdict, Wish};
use turnpoint_oracle::Glance;
use turnpoint_wire::shim::{Ledger, Step};

use super::{
    Container, Tracking,
    cutter::Cutter,
    draft::{Draft, Processes},
};
use crate::{
    Context, Error, Instance, Result, Shim, Stillness, Unstored, activity,
    auditor::{self, Sight, timed},
    ledger,
    shim::Dialogue,
    store::{MemoryFolder, NewParts},
    weighing::Since,
};

/// As CRIU and the shim word it.
const NO_SPACE: &str = "No space left on device";

impl Instance for Container {
    fn init_pid(&self) -> u32 {
        self.init_pid
    }

    fn shim(&self) -> &Shim {
        &self.shim
    }

    fn comparison(&self) -> Option<&Comparison> {
        self.comparison.as_ref()
    }

    fn cut_if_unchanged(&self, parent: &SavedState) -> Result<Option<Unstored>> {
        let mut tracking = self.tracking_since(parent);
        let Some(since) = tracking.since.filter(|since| since.unsaved.is_none()) else {
            return Ok(None);
        };
        // The order matters. With no command open, and no process astir from before that answer until
        // after it, nothing is left that could write once the counter is read.
        let Tracking { tracker, line, .. } = &mut *tracking;
        let (ledger, stillness) = line.read(&self.shim, parent, || tracker.stillness())?;
        let is_still = !ledger::streams_moved(&ledger, parent)
            && stillness.is_some_and(|stillness| tracker.has_lasted(stillness))
            && !self.store.files.moved_since(self.plan.instance, since.mark)?;
        tracking.sampling.was_still = is_still && tracking.sampling.is_due();
        if !is_still || tracking.sampling.is_due() {
            return Ok(None);
        }
        tracking.sampling.next(|| None);
        let draft = self.unchanged(parent, ledger);
        Ok(Some(Box::new(|| draft.store())))
    }

    fn cut_nothing(&self, parent: &SavedState) -> Result<Unstored> {
        let (ledger, ()) = self.tracking_since(parent).line.read(&self.shim, parent, || ())?;
        let draft = Draft { rule: Rule::Chosen(Verdict::None), ..self.unchanged(parent, ledger) };
        Ok(Box::new(|| draft.store()))
    }

    fn preview(&self, parent: &SavedState) -> Result<(Rule, Changes)> {
        self.look_ahead(parent)
    }

    fn compare_with(&self, cut: &SavedState) -> Result<Comparison> {
        let mut tracking = self.tracking.lock().unwrap_or_else(PoisonError::into_inner);
        tracking.sampling.undisturbed = None;
        let (start, sleepers) = (Instant::now(), self.glance());
        let mut frozen = self.shim.freeze()?;
        let now = self.fingerprint(&mut frozen)?.map_err(Error::Shim)?;
        frozen.ask(&Step::Thaw)?;
        let compared = self.auditor().compare(cut, &now, &sleepers, start)?;
        auditor::required(compared)
    }

    fn cut(&self, parent: &SavedState, wish: Wish) -> Result<Unstored> {
        let (draft, _) = self.frozen_cut(parent, wish, false)?;
        Ok(Box::new(|| draft.store()))
    }

    fn last_cut(&self, parent: &SavedState) -> Result<(Unstored, Stillness)> {
        let (draft, frozen) = self.frozen_cut(parent, Wish::default(), true)?;
        Ok((Box::new(|| draft.store()), Box::new(frozen)))
    }

    fn cpu_time(&self) -> Result<Duration> {
        // Its restartable jobs are beside it.
        activity::cpu_time(&self.cgroup.join("..")).context("read the sandbox's processor time")
    }

    fn oom_kills(&self) -> Result<u64> {
        activity::oom_kills(&self.cgroup.join(".."), self.init_pid)
            .context("count the sandbox's kills")
    }

    fn is_connected(&self) -> Result<bool> {
        activity::is_connected(self.init_pid).context("list the sandbox's connections")
    }
}

impl Container {
    /// About how much memory a dump would take, unless it is to go to disk.
    pub(super) fn dump_bytes(&self) -> Option<u64> {
        activity::memory_bytes(&self.cgroup).filter(|_| !self.dumps_to_disk.load(Relaxed))
    }

    fn frozen_cut(
        &self,
        parent: &SavedState,
        wish: Wish,
        is_last: bool,
    ) -> Result<(Draft, Dialogue)> {
        match self.try_cut(parent, wish, is_last) {
            Err(Error::Shim(why))
                if why.contains(NO_SPACE) && !self.dumps_to_disk.swap(true, Relaxed) =>
            {
                self.try_cut(parent, wish, is_last)
            }
            other => other,
        }
    }

    fn try_cut(&self, parent: &SavedState, wish: Wish, is_last: bool) -> Result<(Draft, Dialogue)> {
        let files = &self.store.files;
        let mut tracking = self.tracking_since(parent);
        let Tracking { tracker, since: last, sampling, line, marked_since } = &mut *tracking;
        // If this cut fails at any point, the next one assumes nothing.
        let since = last.take().map_or_else(|| Since::saved(parent, &**files), Ok)?;
        if wish.save.map_or_else(|| tracker.seems_stirred(), Verdict::saves_processes) {
            self.dump_bytes().into_iter().for_each(MemoryFolder::make_room_for);
        }
        files.flush(self.plan.instance)?;
        let mut cost = Cost::default();
        let wants_sight = wish.scrutiny >= Scrutiny::Fingerprint || sampling.is_due();
        let is_watched = wish.scrutiny >= Scrutiny::Glance;
        let (baseline, earlier) = sampling.baseline.take().unzip();
        let undisturbed = sampling.undisturbed.take().filter(|_| is_watched);
        let sleepers = match wants_sight || is_watched {
            true => timed(&mut cost.oracle_ms, || self.glance()),
            false => Glance::default(),
        };
        let sleepers =
            sleepers.unchanged_since(earlier.as_ref()).unchanged_since(undisturbed.as_ref());
        let was_still = std::mem::take(&mut sampling.was_still);
        tracker.prepare().context("track the sandbox")?;

        let start = Instant::now();
        let mut frozen = self.shim.freeze()?;
        let mut findings = tracker.inspect().context("inspect the sandbox")?;
        let fingerprint = wants_sight
            .then(|| timed(&mut cost.oracle_frozen_ms, || self.fingerprint(&mut frozen)));
        let sight = match fingerprint.transpose()? {
            Some(Err(why)) if wish.scrutiny == Scrutiny::FingerprintOrFail => {
                return Err(Error::Shim(why));
            }
            Some(Ok(fingerprint)) => Some(Sight { fingerprint, sleepers: sleepers.clone() }),
            _ => None,
        };
        let (ledger, ()) = line.read(&self.shim, parent, || ())?;
        let draft = Draft { sight, cost, ..self.unchanged(parent, ledger) };
        let mut cutter =
            Cutter { container: self, findings: &findings, draft, since, is_last, marked_since };
        let taken = match wish.save {
            Some(verdict) => cutter.take_chosen(verdict, &mut frozen),
            None => {
                cutter.take(baseline.as_ref().map(|baseline| (baseline, was_still)), &mut frozen)
            }
        };
        let Cutter { mut draft, since, .. } = cutter;
        if is_last {
            taken?;
            // A crash looks like a sandbox with nothing alive, until init is asked to answer.
            if draft.image().is_none() {
                frozen.ask(&Step::ThawInit)?;
            }
            draft.frozen = start.elapsed();
        } else if let Err(Error::Unsaveable(what)) = taken {
            // With no baseline, every later cut tries the processes again.
            (draft.rule, draft.processes) = (Rule::Unsaveable(what), Processes::None);
            draft.frozen = start.elapsed();
        } else {
            taken?;
            let is_dumped = matches!(draft.processes, Processes::Dumped { .. });
            tracker.reset(&mut findings, is_dumped).context("track the sandbox")?;
            frozen.ask(&Step::Thaw)?;
            draft.frozen = start.elapsed();
            tracker.settle(is_dumped);
            if is_watched && (is_dumped || undisturbed.is_some()) {
                let now = timed(&mut draft.cost.oracle_ms, || self.glance());
                sampling.undisturbed = Some(if is_dumped { now } else { now.among(&sleepers) });
            }
            *last = Some(Since { snapshot: draft.snapshot, image: draft.image(), ..since });
            let sight =
                draft.sight.as_ref().filter(|_| since.unsaved.is_none() && wish.save.is_none());
            sampling.next(|| Some((sight?.fingerprint.clone(), self.glance())));
        }
        draft.findings = Some(findings);
        Ok((draft, frozen))
    }

    /// If the tracker's baseline is not `parent`, some cut was never committed, and what it saw
    /// counts as unseen. So do the processes, if their image is damaged.
    pub(super) fn tracking_since(&self, parent: &SavedState) -> MutexGuard<'_, Tracking> {
        let mut tracking = self.tracking.lock().unwrap_or_else(PoisonError::into_inner);
        let saved = (parent.snapshot, parent.image.map(|image| image.id));
        let is_damaged = saved.1.is_some_and(|image| self.store.images.is_known_damaged(image));
        tracking.since.take_if(|since| is_damaged || (since.snapshot, since.image) != saved);
        if tracking.since.is_none() {
            tracking.tracker.forget_baseline();
            (tracking.sampling.baseline, tracking.sampling.undisturbed) = (None, None);
        }
        tracking
    }

    pub(super) fn unchanged(&self, parent: &SavedState, ledger: Ledger) -> Draft {
        Draft {
            tenant: self.plan.tenant.clone(),
            sandbox: self.plan.sandbox,
            parent: parent.clone(),
            parts: NewParts::new(&self.store),
            rule: Rule::NothingChanged,
            snapshot: parent.snapshot,
            processes: Processes::AsInParent,
            ledger,
            findings: None,
            has_older_changes: false,
            sight: None,
            audit: None,
            frozen: Duration::ZERO,
            cost: Cost::default(),
        }
    }
}
