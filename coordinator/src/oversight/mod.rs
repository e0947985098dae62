//! Watches over a run, and decides whether and where it may go on. Each decision is a lasting entry in the
//! journal before it has any effect.

mod authority;
mod escalation;
mod validation;
mod watchdog;

use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use turnpoint_catalog::Beside;
use turnpoint_model::{AgentId, Entry, JournalPosition, Oversight, Symptom};
pub use watchdog::Pulse;

use crate::{Coordinator, Error, Result, run::Run, sandbox::Sandbox, to_the_end};

/// The sum of a sandbox's lasting entries.
#[derive(Default)]
pub struct Minutes {
    pub known: watch::Sender<Oversight>,
    /// Held from the look at `known` until the entries that came of it are in both.
    pub writing: Mutex<()>,
    validating: Mutex<()>,
    resolving: Mutex<()>,
}

impl Minutes {
    pub fn check_seat(&self, agent: &AgentId, seat: Option<u64>) -> Result<()> {
        let is_seated = seat.is_none_or(|seat| seat == self.known.borrow().seat(agent));
        if is_seated { Ok(()) } else { Err(Error::Fenced) }
    }

    pub fn refuse_if_escalated(&self) -> Result<()> {
        self.known.borrow().open_escalation().map_or(Ok(()), |(id, open)| {
            let why = &open.why;
            Err(Error::Escalated(format!("the sandbox is parked: {why}; `turnpoint escalations` shows and resolves escalation {id}")))
        })
    }

    pub async fn resolved(&self) {
        let _ = self.known.subscribe().wait_for(|it| it.open_escalation().is_none()).await;
    }

    /// For entries that follow that position in the journal.
    pub fn take_in(&self, before: JournalPosition, entries: &[Entry]) {
        let placed = (before.0 + 1..).map(JournalPosition).zip(entries);
        self.known.send_modify(|known| placed.for_each(|(at, it)| known.apply_at(at, it)));
    }

    pub fn count_turns(&self, count: u64) {
        self.known.send_modify(|it| it.spend(Symptom::Turns, count));
    }
}

impl Coordinator {
    /// Journals the entries that `decide` makes of what is known, and returns them.
    pub(crate) async fn record(
        &self,
        sandbox: &Sandbox,
        decide: impl FnOnce(&Oversight) -> Result<Vec<Entry>>,
    ) -> Result<Vec<Entry>> {
        self.record_with(sandbox, Beside::default(), decide).await
    }

    /// With no entries, nothing is stored.
    pub(crate) async fn record_with(
        &self,
        sandbox: &Sandbox,
        beside: Beside,
        decide: impl FnOnce(&Oversight) -> Result<Vec<Entry>>,
    ) -> Result<Vec<Entry>> {
        let _writing = sandbox.minutes.writing.lock().await;
        if beside.epoch.is_some_and(|epoch| epoch != sandbox.run().lease.epoch) {
            return Err(Error::superseded());
        }
        let entries = decide(&sandbox.minutes.known.borrow())?;
        if !entries.is_empty() {
            let before = self.catalog.record(&sandbox.key, &entries, beside).await?;
            sandbox.minutes.take_in(before, &entries);
        }
        Ok(entries)
    }

    pub(crate) async fn take_up_minutes(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let entries = self.catalog.lasting(&sandbox.key).await?;
        sandbox
            .minutes
            .known
            .send_modify(|known| entries.iter().for_each(|(at, it)| known.apply_at(*at, it)));
        let ids = Vec::from_iter(sandbox.minutes.known.borrow().escalations.keys().copied());
        ids.into_iter().for_each(|id| self.make_known(sandbox, id));
        self.park(sandbox);
        self.take_up_effects(sandbox).await;
        Ok(())
    }

    /// For as long as the instance runs.
    pub(crate) fn oversee(self: &Arc<Self>, sandbox: &Arc<Sandbox>, run: &Arc<Run>) {
        if !sandbox.spec.authority.validations.is_empty() {
            tokio::spawn(self.clone().validate_each_head(sandbox.clone(), run.clone()));
        }
        for &watch in &sandbox.spec.watches {
            tokio::spawn(self.clone().keep_watch(sandbox.clone(), run.clone(), watch));
        }
    }

    /// Returns the new seat. No call of the old client starts anything after that.
    pub(crate) async fn take_over(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        agent: AgentId,
    ) -> Result<u64> {
        let this = self.clone();
        to_the_end(async move {
            let (mut seat, forgotten) = (0, this.forgetting(&sandbox, agent.clone()).await?);
            this.record(&sandbox, |known| {
                seat = known.seat(&agent) + 1;
                Ok([Entry::TakenOver { agent, seat }]
                    .into_iter()
                    .chain(forgotten(&known.ledger))
                    .collect())
            })
            .await?;
            this.review_effects(&sandbox).await;
            let _lifecycle = sandbox.lock().await?;
            drop(sandbox.run().order.write().await);
            Ok(seat)
        })
        .await
    }
}
