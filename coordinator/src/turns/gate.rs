//! The gate: where an agent's next turn waits until its last one is durable, and while uploads lag.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::OwnedRwLockReadGuard, time::timeout};
use turnpoint_engine::Shim;
use turnpoint_model::{AgentId, Entry, TurnNumber};

use super::{Gate, Standing};
use crate::{Coordinator, Error, Result, commands::Caller, run::Run, sandbox::Sandbox};

pub struct Passage {
    /// The agent's last turn in this epoch.
    pub last: Option<TurnNumber>,
    /// How long it waited, if it had to.
    pub exposed_ms: Option<f64>,
}

/// Leave to change the sandbox. No cut begins while it is held.
pub struct Admission {
    pub shim: Shim,
    _order: OwnedRwLockReadGuard<()>,
}

impl Coordinator {
    /// Passes the gate. It is safe to cancel.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        Caller { sandbox, run, agent, seat }: &Caller,
    ) -> Result<Admission> {
        loop {
            self.pass_gate(sandbox, run, agent, false).await?;
            let order = run.order.clone().read_owned().await;
            sandbox.minutes.check_seat(agent, *seat)?;
            // The agent may have ended another turn while a cut held the lock.
            let (is_open, at) = {
                let board = run.board.borrow();
                (board.is_open(agent), board.gate(agent).map_or(board.head, |it| it.turn))
            };
            if is_open && self.lagging(sandbox, at).is_none() {
                return Ok(Admission { shim: run.running()?.shim().clone(), _order: order });
            }
        }
    }

    /// A call that finds its turn failed tries it once more. One that saw it fail does not.
    pub(crate) async fn pass_gate(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: &Arc<Run>,
        agent: &AgentId,
        waive: bool,
    ) -> Result<Passage> {
        let (start, mut held_by, policy) = (Instant::now(), None, sandbox.spec.policy);
        let deadline = Duration::from_millis(policy.gate_deadline_ms);
        sandbox.habits.came_back(agent);
        let mut passed = loop {
            let gate = run.board.borrow().gate(agent);
            // A turn that is being stored may still become durable after a crash.
            if gate.as_ref().is_none_or(|gate| gate.standing != Standing::Pending) {
                run.running()?;
            }
            let Some(Gate { turn, standing }) = gate else { break Ok(None) };
            match standing {
                Standing::Durable | Standing::Waived => break Ok(Some(turn)),
                Standing::Pending => {
                    run.hurry(turn);
                    if held_by.replace(turn) != Some(turn) {
                        let held = Entry::GateHeld { turn, agent: agent.clone() };
                        log_failure(self.catalog.append(&run.lease, held, None).await);
                    }
                    let done = run.wait_for(|board| !board.is_queued(turn) || board.is_open(agent));
                    if timeout(deadline.saturating_sub(start.elapsed()), done).await.is_ok() {
                        continue;
                    }
                    if !policy.fail_open {
                        break Err(Error::Overdue(turn, deadline));
                    }
                    log_failure(self.catalog.waive_turn(&run.lease, turn, agent).await);
                    run.board.send_modify(|board| board.overrun(agent, turn));
                }
                Standing::Failed(_) | Standing::Lost(_) if waive => {
                    self.catalog.waive_turn(&run.lease, turn, agent).await?;
                    run.board.send_modify(|board| board.waive(agent, turn));
                }
                Standing::Failed(_) if held_by.is_none() => {
                    let _lifecycle = sandbox.lock().await?;
                    run.running()?;
                    if run.board.send_if_modified(|board| board.retry(agent, turn)) {
                        tokio::spawn(self.clone().checkpoint(
                            sandbox.clone(),
                            run.clone(),
                            agent.clone(),
                            turn,
                        ));
                    }
                }
                Standing::Failed(_) | Standing::Lost(_) if policy.fail_open => {
                    log_failure(self.catalog.waive_turn(&run.lease, turn, agent).await);
                    run.board.send_modify(|board| board.waive(agent, turn));
                }
                Standing::Failed(why) | Standing::Lost(why) => {
                    break Err(Error::NotDurable(turn, why));
                }
            }
        };
        while let Ok(last) = passed
            && let at = last.unwrap_or_else(|| run.board.borrow().head)
            && let Some(late) = self.lagging(sandbox, at)
        {
            if held_by.replace(at) != Some(at) {
                let held = Entry::GateHeld { turn: at, agent: agent.clone() };
                log_failure(self.catalog.append(&run.lease, held, None).await);
            }
            let failure = tokio::select! {
                failure = self.await_upload(sandbox, late, (deadline.saturating_sub(start.elapsed()), waive)) => failure,
                stopped = run.stopped() => return Err(stopped),
            };
            match failure {
                Some(_) if waive || policy.fail_open => {
                    self.catalog.waive_turn(&run.lease, late, agent).await?;
                    sandbox.backlog.excuse();
                }
                Some(why) => {
                    passed = Err(Error::NotDurable(
                        late,
                        format!("it is not in the remote store, as {why}"),
                    ))
                }
                None => {}
            }
        }
        let exposed_ms = start.elapsed().as_secs_f64() * 1e3;
        if let Some(turn) = held_by {
            self.metrics.held(start.elapsed());
            log_failure(self.catalog.record_exposed(&run.lease, turn, exposed_ms).await);
        }
        passed.map(|last| Passage { last, exposed_ms: held_by.map(|_| exposed_ms) })
    }
}

/// These records only describe a wait, so the gate works without them.
fn log_failure(result: turnpoint_catalog::Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a wait at the gate is not on record");
    }
}
