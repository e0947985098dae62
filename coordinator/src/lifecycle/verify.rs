//! Restores a checkpoint on the side, and has the oracle compare it with its cut. The copy never
//! runs, and neither the head nor the log moves.

use std::sync::Arc;

use turnpoint_engine::random;
use turnpoint_model::{Comparison, Rule, SavedState, TurnNumber};

use super::Choice;
use crate::{Coordinator, Error, Result, sandbox::Sandbox, to_the_end};

impl Coordinator {
    /// With no turn, the checkpoint is one that is taken now, and dropped afterwards.
    pub(crate) async fn verify(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        turn: Option<TurnNumber>,
    ) -> Result<(Rule, Comparison)> {
        let this = self.clone();
        sandbox.recovered().await.settled().await;
        to_the_end(async move {
            let _borrowing = this.borrowing.read().await;
            let Some(turn) = turn else { return this.verify_now(&sandbox).await };
            let choice = Choice { turn: Some(turn), files_only: true };
            this.choose(&sandbox, choice).await?;
            let manifest = this.manifest(&sandbox.key, turn).await?;
            if manifest.state.fingerprints.is_none() {
                return Err(Error::Refused(format!(
                    "turn {turn} has no fingerprint, which only a cut that `serve --audit` draws has; \
                     leave out the turn to verify the sandbox as it is now"
                )));
            }
            Ok((manifest.rule, this.compare(&sandbox, manifest.state).await?))
        })
        .await
    }

    async fn verify_now(self: &Arc<Self>, sandbox: &Sandbox) -> Result<(Rule, Comparison)> {
        let run = sandbox.run();
        let worker = self.engine.workers.acquire().await;
        let order = run.order.write().await;
        let head = run.board.borrow().head;
        let (instance, parent) = (run.running()?, self.manifest(&sandbox.key, head).await?.state);
        let unstored = self.engine(move |_| instance.cut_with_fingerprint(&parent)).await?;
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
        self.engine(move |engine| engine.runtime.verify(&plan, &state)).await
    }
}
