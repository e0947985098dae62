//! Brings a crashed sandbox back by itself, unless it keeps crashing.

use std::sync::{Arc, atomic::Ordering};

use turnpoint_catalog::Told;
use turnpoint_engine::{has_no_container, random};
use turnpoint_model::{Entry, JournalPosition, MAX_RECOVERIES, STEADY_LIFE, backoff};

use super::Choice;
use crate::{Coordinator, Error, Result, run::Run, sandbox::Sandbox};

impl Coordinator {
    /// Marks a run as crashed, and starts any recovery. Only the first call does anything.
    pub(super) fn crashed(self: &Arc<Self>, sandbox: &Arc<Sandbox>, run: &Arc<Run>) {
        self.metrics.crashes.inc_by(run.running().is_ok().into());
        if sandbox.spec.policy.manual_recovery || has_no_container(&sandbox.spec) {
            run.give_up(None);
        } else if run.begin_recovery() {
            tokio::spawn(self.clone().recover(sandbox.clone(), run.clone()));
        }
    }

    async fn recover(self: Arc<Self>, sandbox: Arc<Sandbox>, run: Arc<Run>) {
        if run.born.elapsed() >= STEADY_LIFE {
            sandbox.recoveries.store(0, Ordering::Relaxed);
        }
        let mut why = format!("it crashed again after {MAX_RECOVERIES} recoveries in a row");
        while let Some(wait) =
            backoff(sandbox.recoveries.fetch_add(1, Ordering::Relaxed), random::<1>()[0])
        {
            tokio::time::sleep(wait).await;
            let tried = sandbox.tenancy.outlast(|| self.try_to_recover(&sandbox, &run));
            let Err(error) = tried.await else { return };
            why = error.to_string();
            // Trying again cannot mend a damaged checkpoint, or give consent.
            if matches!(error, Error::Refused(_) | Error::Damaged(_) | Error::Escalated(_)) {
                break;
            }
        }
        let stopped = Entry::RecoveryStopped { why: why.clone() };
        if !run.is_superseded() {
            tracing::warn!(sandbox = %sandbox.name, why, "a sandbox stays crashed");
            if let Err(error) = self.catalog.append(&run.lease, stopped, None).await {
                tracing::warn!(sandbox = %sandbox.name, %error, "that is not on record");
            }
            if !sandbox.spec.authority.required.is_empty() || !sandbox.spec.watches.is_empty() {
                let _ = self.escalate(&sandbox, why.clone(), Vec::new(), None).await;
            }
            run.give_up(Some(why));
        }
    }

    /// Succeeds too if the sandbox has been restored or removed meanwhile.
    async fn try_to_recover(self: &Arc<Self>, sandbox: &Arc<Sandbox>, run: &Run) -> Result<()> {
        if !sandbox.spec.authority.validations.is_empty() {
            // This may take minutes, for which it must hold up no other sandbox.
            run.settled().await;
            let head = run.board.borrow().head;
            self.validate(sandbox, head).await;
        }
        let _slot = self.recovery_slots.acquire().await;
        let _lifecycle = sandbox.lock_as_it_is().await;
        // One that crashed as it fell asleep had been saved by then.
        if run.is_superseded() || run.is_asleep() {
            return Ok(());
        }
        run.settled().await;
        // The catalog may have been away when it crashed.
        if self.fleet.is_some() {
            self.catalog
                .mark_crashed(&sandbox.key, run.instance, run.killed.load(Ordering::Relaxed), None)
                .await?;
        }
        sandbox.minutes.refuse_if_escalated()?;
        let choice = self.authorise(sandbox, self.as_before(run).await?, "it crashed").await?;
        self.impose(sandbox, choice).await
    }

    /// The head; without its processes, if that is how this run was made from it.
    pub(super) async fn as_before(&self, run: &Run) -> Result<Choice> {
        let rewinds = self.catalog.rewinds(&run.lease.key, Told::since(JournalPosition(0))).await?;
        let head = run.board.borrow().head;
        let files_only = rewinds.last().is_some_and(|last| last.files_only && last.turn == head);
        Ok(Choice { files_only, ..Choice::HEAD })
    }
}
