//! Ends turns, and says how they stand.

mod board;
mod checkpoint;
mod gate;
mod habits;
pub mod layers;

use std::{sync::Arc, time::Duration};

pub use board::{AgentState, Board, Gate, Standing};
pub use checkpoint::child_of;
pub use gate::Admission;
pub use habits::Habits;
pub use layers::Given;
use tracing::Instrument;
use turnpoint_catalog::{Answer, Outcome, Turn};
use turnpoint_model::{Changes, Rule, TurnNumber, Verdict, Wish};

use crate::{
    Coordinator, Error, Result, commands::Caller, requests::Stamp, run::Run, sandbox::Sandbox,
    to_the_end,
};

impl Coordinator {
    /// Returns as soon as the turn has its number and holds its agent's gate.
    pub(crate) async fn end_turn(
        self: &Arc<Self>,
        Caller { sandbox, run, agent, seat }: Caller,
        Given { state, outline }: Given,
        wish: Wish,
        stamp: Stamp,
    ) -> Result<Turn> {
        if wish.save.is_some_and(|save| save != Verdict::Full)
            && !sandbox.spec.policy.accept_inexact
        {
            return Err(Error::Refused(
                "saving less than everything may lose state, so it needs a sandbox that was created with `accept_inexact`".into(),
            ));
        }
        let this = self.clone();
        let claim = self.claim(&run.lease.key.tenant, run.scope(), stamp).await?;
        if let Some(Answer::Turn(turn)) = claim.earlier {
            return self.turn(&sandbox, turn).await;
        }
        to_the_end(async move {
            let _lifecycle = sandbox.lock().await?;
            run.running()?;
            sandbox.minutes.check_seat(&agent, seat)?;
            this.check_layers(&sandbox, &run, &agent, (state.is_some(), outline.as_ref())).await?;
            if let Some(outline) = &outline {
                this.record(&sandbox, |known| Ok(known.news_among(&outline.references))).await?;
            }
            let state_bytes =
                state.iter().flat_map(|state| &state.bytes).map(|bytes| bytes.len()).sum();
            if let Some(limit) = run.board.borrow().limit_for(&agent, state_bytes) {
                return Err(Error::Refused(limit));
            }
            let digest = state.as_ref().map(|state| state.digest);
            let turn = this.catalog.end_turn(&run.lease, &agent, digest, claim.ticket()).await?;
            let gate = Gate { turn: turn.number, standing: Standing::Pending };
            run.board.send_modify(|board| {
                if state.is_some() {
                    board.layers.gave(&agent, outline.map(|it| it.names).unwrap_or_default());
                }
                board.add(&agent, gate, state);
                board.wishes.extend((wish != Wish::default()).then_some((turn.number, wish)));
            });
            sandbox.habits.left(&agent);
            sandbox.minutes.count_turns(1);
            tokio::spawn(
                this.checkpoint(sandbox.clone(), run, agent, turn.number).in_current_span(),
            );
            Ok(turn)
        })
        .await
    }

    pub(crate) async fn preview(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
    ) -> Result<(Rule, Changes)> {
        let (this, run) = (self.clone(), sandbox.recovered().await);
        run.settled().await;
        to_the_end(async move {
            let _order = run.order.write().await;
            let head = run.board.borrow().head;
            let (instance, parent) =
                (run.running()?, this.manifest(&sandbox.key, head).await?.state);
            this.engine(move |_| instance.preview(&parent)).await
        })
        .await
    }

    pub(crate) async fn turn(&self, sandbox: &Sandbox, number: TurnNumber) -> Result<Turn> {
        let turn = self.catalog.turn(&sandbox.key, number).await?;
        let missing = || {
            Error::NotFound(format!(
                "{} has no turn {number}; `turnpoint log` lists them",
                sandbox.name
            ))
        };
        Ok(up_to_date(turn.ok_or_else(missing)?, &sandbox.run()))
    }

    /// Returns at once for a turn that has no checkpoint.
    pub(crate) async fn await_remote(&self, sandbox: &Sandbox, number: TurnNumber) -> Result<()> {
        self.remote_for("a wait for an upload")?;
        let failure = tokio::select! {
            failure = async {
                // Unsaved work that a restore kept may be yet to be found.
                sandbox.backlog.reviewed().await;
                self.await_upload(sandbox, number, (Duration::MAX, false)).await
            } => failure,
            () = sandbox.tenancy.left() => return Err(Error::Moved),
        };
        failure.map_or(Ok(()), |why| {
            Err(Error::Refused(format!("turn {number} cannot be uploaded: {why}")))
        })
    }

    pub(crate) async fn turn_with_checkpoint(
        &self,
        sandbox: &Sandbox,
        number: TurnNumber,
    ) -> Result<Turn> {
        let turn = self.turn(sandbox, number).await?;
        match &turn.outcome {
            Outcome::Durable { .. } if turn.lost => Err(Error::NotFound(format!(
                "the checkpoint of turn {number} had not been uploaded when its host was lost"
            ))),
            Outcome::Durable { .. } if turn.collected => Err(Error::collected(number)),
            Outcome::Durable { .. } => Ok(turn),
            Outcome::Pending => Err(Error::Refused(format!("turn {number} is not durable yet"))),
            Outcome::Failed(why) => {
                Err(Error::Refused(format!("turn {number} has no checkpoint: {why}")))
            }
        }
    }

    pub(crate) async fn turns(&self, sandbox: &Sandbox) -> Result<Vec<Turn>> {
        let turns = self.catalog.turns(&sandbox.key).await?;
        let run = sandbox.run();
        Ok(turns.into_iter().map(|turn| up_to_date(turn, &run)).collect())
    }
}

/// Adds what the catalog does not know: that a retry is under way, or a failure that it had no
/// room for.
fn up_to_date(mut turn: Turn, run: &Run) -> Turn {
    let board = run.board.borrow();
    turn.outcome = match (turn.outcome, board.unrecorded.get(&turn.number)) {
        (durable @ Outcome::Durable { .. }, _) => durable,
        _ if board.is_queued(turn.number) => Outcome::Pending,
        (_, Some(why)) => Outcome::Failed(why.clone()),
        (Outcome::Pending, _) if turn.epoch != run.lease.epoch => {
            Outcome::Failed("the sandbox was restored first".into())
        }
        (outcome, _) => outcome,
    };
    turn
}
