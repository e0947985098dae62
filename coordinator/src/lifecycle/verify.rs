//! Restores a checkpoint on the side, and has the oracle compare it with its cut. The copy never
//! runs, and neither the head nor the log moves.

use std::{future::ready, sync::Arc, time::Duration};

use turnpoint_engine::random;
use turnpoint_model::{Comparison, Rule, SavedState, Scrutiny, TurnNumber, Wish};

use crate::{Coordinator, Error, Result, sandbox::Sandbox, to_the_end};

impl Coordinator {
    /// With no turn, the checkpoint is one that is taken now, and dropped afterwards. With
    /// `running`, it is the instance itself that is compared with the turn's cut.
    pub(crate) async fn verify(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        turn: Option<TurnNumber>,
        running: bool,
    ) -> Result<(Rule, Comparison)> {
        if running && turn.is_none() {
            return Err(Error::Invalid("name the turn to compare the running sandbox with".into()));
        }
        let this = self.clone();
        let _visit =
            if running || turn.is_none() { Some(self.visit(&sandbox).await?) } else { None };
        sandbox.recovered().await.settled().await;
        to_the_end(async move {
            let _lending = sandbox.lending.read().await;
            let Some(turn) = turn else { return this.verify_now(&sandbox).await };
            let manifest = this.checkpoint_of(&sandbox, turn).await?;
            if manifest.state.fingerprints.is_none() {
                return Err(Error::Refused(format!(
                    "turn {turn} has no fingerprint, which only a cut that asked for one, or that `serve --audit` drew, has; \
                     leave out the turn to verify the sandbox as it is now"
                )));
            }
            this.bring_to_run(&sandbox, &manifest).await?;
            if running {
                let (run, state) = (sandbox.run(), manifest.state);
                let (_order, instance) = (run.order.write().await, run.running()?);
                return Ok((manifest.rule, this.engine(move |_| instance.compare_with(&state)).await?));
            }
            Ok((manifest.rule, this.compare(&sandbox, manifest.state).await?))
        })
        .await
    }

    async fn verify_now(self: &Arc<Self>, sandbox: &Sandbox) -> Result<(Rule, Comparison)> {
        let run = sandbox.run();
        let worker =
            self.engine.workers.acquire(sandbox.habits.job(Duration::MAX), ready(())).await;
        let order = run.order.write().await;
        let head = run.board.borrow().head;
        let (instance, parent) = (run.running()?, self.manifest(&sandbox.key, head).await?.state);
        let unstored = self
            .engine(move |_| {
                instance.cut(&parent, Wish { scrutiny: Scrutiny::FingerprintOrFail, save: None })
            })
            .await?;
        drop(order);
        let cut = self.engine(move |_| unstored()).await?;
        drop(worker);
        let parts = cut.state.parts();
        let compared = self.compare(sandbox, cut.state).await;
        self.release(parts).await;
        Ok((cut.rule, compared?))
    }

    async fn compare(self: &Arc<Self>, sandbox: &Sandbox, state: SavedState) -> Result<Comparison> {
        let plan = sandbox.plan(random().into());
        self.engine(move |engine| engine.runtimes.of(&plan).verify(&plan, &state)).await
    }
}
