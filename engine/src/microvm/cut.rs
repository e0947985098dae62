//! A microVM's cut. Its guest says what has changed; if it is silent, everything is saved.
//!
//! A guest's memory has the cache of its disk, so an image is only ever paired with the snapshot that was
//! taken in the same pause.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Mutex;
use turnpoint_model::{
    Changes, Comparison, Cost, Files, Ignored, Rule, SavedState, Scrutiny, Verdict, Wish, decide,
};
use turnpoint_oracle::{Facts, Fingerprint, Glance};
use turnpoint_wire::shim::{Ledger, Request, Step};

use super::{
    draft::{Draft, changes},
    machine::Machine,
};
use crate::{
    Context, Error, Instance, Plan, Result, Shim, Stillness, Store, Unstored, activity,
    auditor::{self, Auditor, Sight, timed},
    guest::orders::{Order, Preview, Question, Report, Sighting},
    ledger::{self, Line},
    random,
    shim::Dialogue,
    store::NewParts,
};

pub struct MicroVm {
    pub plan: Plan,
    pub store: Arc<Store>,
    pub shim: Shim,
    pub machine: Arc<Machine>,
    /// Firecracker's.
    pub pid: u32,
    /// Its directory in the v2 tree.
    pub cgroup: PathBuf,
    pub ignored: Ignored,
    pub deadline: Duration,
    /// With the cut that it was launched from.
    pub comparison: Option<Comparison>,
    /// Held from the start of a cut until it is stored.
    pub line: Arc<Mutex<Line>>,
}

impl Instance for MicroVm {
    fn init_pid(&self) -> u32 {
        self.pid
    }

    fn shim(&self) -> &Shim {
        &self.shim
    }

    fn comparison(&self) -> Option<&Comparison> {
        self.comparison.as_ref()
    }

    fn cut_if_unchanged(&self, parent: &SavedState) -> Result<Option<Unstored>> {
        let mut draft = self.draft(parent);
        // First, so that all which any command has done comes before the guest's look.
        draft.read_ledger(&self.shim)?;
        if ledger::streams_moved(&draft.ledger, parent) || self.is_damaged(parent) {
            return Ok(None);
        }
        match self.machine.ask(Order::IsStill(parent.into()), self.deadline) {
            Ok(true) => Ok(Some(Box::new(|| draft.store()))),
            Ok(false) | Err(Error::Silent | Error::Shim(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn cut_nothing(&self, parent: &SavedState) -> Result<Unstored> {
        let mut draft = Draft { rule: Rule::Chosen(Verdict::None), ..self.draft(parent) };
        draft.read_ledger(&self.shim)?;
        Ok(Box::new(|| draft.store()))
    }

    fn cut(&self, parent: &SavedState, wish: Wish) -> Result<Unstored> {
        let draft = match self.asked_cut(parent, wish, false) {
            Err(error @ (Error::Silent | Error::Shim(_)))
                if wish.scrutiny != Scrutiny::FingerprintOrFail =>
            {
                tracing::warn!(sandbox = %self.plan.sandbox, %error, "all of a microVM is saved");
                self.unasked_cut(parent)?
            }
            other => other?.0,
        };
        Ok(Box::new(|| draft.store()))
    }

    fn last_cut(&self, parent: &SavedState) -> Result<(Unstored, Stillness)> {
        match self.asked_cut(parent, Wish::default(), true) {
            Ok((draft, held)) => Ok((Box::new(|| draft.store()), Box::new(held))),
            Err(Error::Silent | Error::Shim(_)) => {
                let (draft, held) = self.paused_cut(parent)?;
                Ok((Box::new(|| draft.store()), Box::new(held)))
            }
            Err(error) => Err(error),
        }
    }

    fn cpu_time(&self) -> Result<Duration> {
        activity::cpu_time(&self.cgroup).context("read the sandbox's processor time")
    }

    fn oom_kills(&self) -> Result<u64> {
        self.machine.ask(Order::OomKills, self.deadline)
    }

    /// Firecracker is in its gateway's namespace, where the other end of each such connection is.
    fn is_connected(&self) -> Result<bool> {
        activity::is_connected(self.pid).context("list the sandbox's connections")
    }

    fn preview(&self, parent: &SavedState) -> Result<(Rule, Changes)> {
        let mut draft = self.draft(parent);
        draft.read_ledger(&self.shim)?;
        let Preview(report, listing) =
            self.machine.ask(Order::Preview(self.question(&draft)), self.patience())?;
        let rule = rule(&report);
        let has_files = rule.verdict() != Verdict::None;
        Ok((rule, changes(listing, has_files)))
    }

    fn compare_with(&self, cut: &SavedState) -> Result<Comparison> {
        let (_line, start) = (self.line.blocking_lock(), Instant::now());
        let mut held = self.shim.freeze()?;
        let Sight { fingerprint, sleepers } = self.fingerprint()?;
        held.ask(&Step::Thaw)?;
        auditor::required(self.auditor().compare(cut, &fingerprint, &sleepers, start)?)
    }
}

impl MicroVm {
    pub fn auditor(&self) -> Auditor<'_> {
        Auditor { plan: &self.plan, store: &self.store, ignored: &self.ignored }
    }

    pub fn fingerprint(&self) -> Result<Sight> {
        let seen = self.machine.insist(Order::Fingerprint, self.patience());
        let Sighting { files, processes, sleepers } =
            seen.inspect_err(|_| self.store.counters.lock().audits_failed += 1)?;
        let both = Facts::decode(&files).zip(Facts::decode(&processes));
        let (files, processes) =
            both.ok_or_else(|| Error::Shim("the sandbox was started by another version".into()))?;
        Ok(Sight {
            fingerprint: Fingerprint { files, processes },
            sleepers: Glance::of_pids(&sleepers),
        })
    }

    fn asked_cut(
        &self,
        parent: &SavedState,
        wish: Wish,
        is_last: bool,
    ) -> Result<(Draft, Dialogue)> {
        let mut draft = self.draft(parent);
        self.store.files.flush(self.plan.instance)?;
        let (start, mut held) = (Instant::now(), self.shim.freeze()?);
        draft.read_ledger(&self.shim)?;
        let wants_sight = wish.scrutiny >= Scrutiny::Fingerprint;
        let question = Question { is_last, wants_sight, ..self.question(&draft) };
        let report: Report = self.machine.ask(Order::Freeze(question), self.deadline)?;
        if wants_sight {
            draft.sight = match timed(&mut draft.cost.oracle_frozen_ms, || self.fingerprint()) {
                Err(Error::Shim(_)) if wish.scrutiny != Scrutiny::FingerprintOrFail => None,
                other => Some(other?),
            };
        }
        draft.rule = match wish.save {
            Some(Verdict::Process) => Rule::Chosen(Verdict::Full),
            Some(verdict) => Rule::Chosen(verdict),
            None => rule(&report),
        };
        let verdict = draft.rule.verdict();
        if verdict != Verdict::None {
            let (snapshot, with_memory) =
                (question.next, report.needs_image && verdict.saves_processes());
            self.machine.ask::<()>(Order::Seal { snapshot, with_memory }, self.deadline)?;
            draft.take(snapshot, with_memory)?;
            if with_memory {
                self.machine.set_paused(false)?;
            }
        }
        draft.lists_within = Some(self.deadline);
        let saved = draft.saved();
        // A crash looks like a sandbox with nothing alive, until init is asked to answer.
        if !is_last || saved.image.is_none() {
            // Otherwise the shim's release leaves all that it found pending.
            if draft.rule != Rule::Chosen(Verdict::None) {
                self.machine.insist::<()>(Order::Thaw(saved), self.deadline)?;
            }
            held.ask(&Step::Thaw)?;
        }
        draft.frozen = start.elapsed();
        Ok((draft, held))
    }

    fn unasked_cut(&self, parent: &SavedState) -> Result<Draft> {
        let (draft, mut held) = self.paused_cut(parent)?;
        held.ask(&Step::Thaw).map(|_| draft)
    }

    /// It needs nothing of the guest, which stays paused while the dialogue lasts.
    fn paused_cut(&self, parent: &SavedState) -> Result<(Draft, Dialogue)> {
        let mut draft = Draft { rule: Rule::GuestSilent, ..self.draft(parent) };
        let (start, mut held) = (Instant::now(), self.shim.dial()?);
        held.ask(&Request::Hold)?;
        // Under a name that the guest has never heard, since it may yet take a snapshot of its own.
        draft.take(random().into(), true)?;
        draft.read_ledger(&self.shim)?;
        draft.frozen = start.elapsed();
        Ok((draft, held))
    }

    fn is_damaged(&self, parent: &SavedState) -> bool {
        parent.image.is_some_and(|image| self.store.images.is_known_damaged(image.id))
    }

    fn question(&self, Draft { parent, ledger, .. }: &Draft) -> Question {
        Question {
            parent: parent.into(),
            next: random().into(),
            is_damaged: self.is_damaged(parent),
            has_open_jobs: ledger.jobs.iter().any(|job| job.open),
            streams_moved: ledger::streams_moved(ledger, parent),
            is_last: false,
            wants_sight: false,
        }
    }

    fn draft(&self, parent: &SavedState) -> Draft {
        Draft {
            plan: self.plan.clone(),
            machine: self.machine.clone(),
            line: self.line.clone().blocking_lock_owned(),
            parent: parent.clone(),
            parts: NewParts::new(&self.store),
            rule: Rule::NothingChanged,
            snapshot: None,
            dump: None,
            ledger: Ledger::default(),
            sight: None,
            lists_within: None,
            frozen: Duration::ZERO,
            cost: Cost::default(),
        }
    }
}

fn rule(Report { files, stir, needs_image }: &Report) -> Rule {
    match (files, stir) {
        (Files::Changed { .. }, None) if *needs_image => Rule::CacheChanged,
        (Files::Changed { .. }, _) => decide(Files::Changed { held: None }, *stir),
        _ => decide(files.clone(), *stir),
    }
}
