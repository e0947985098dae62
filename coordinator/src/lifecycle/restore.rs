//! A restore builds the new instance first, keeps what the old one had not saved, and only then
//! swaps them. Until the swap, a failure changes nothing.

use std::{sync::Arc, time::Instant};

use turnpoint_catalog::{Answer, Checkpoint, Lease, Restoration, Scope};
use turnpoint_engine::{Instance, random};
use turnpoint_model::{AgentId, Epoch, InstanceId, Manifest, SavedState, TurnNumber};

use super::{Choice, resumed};
use crate::{
    Coordinator, Result,
    requests::{Claim, Stamp},
    sandbox::{Run, Sandbox},
    to_the_end,
    turns::{Board, child_of},
};

pub struct Restored {
    pub sandbox: Arc<Sandbox>,
    pub turn: TurnNumber,
    pub agent_state: Option<Vec<u8>>,
    pub left_behind: Option<TurnNumber>,
}

impl Coordinator {
    pub(crate) async fn restore(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        choice: Choice,
        agent: AgentId,
        stamp: Stamp,
    ) -> Result<Restored> {
        let (this, claim) =
            (self.clone(), self.claim(Scope::Sandbox(sandbox.key.id), stamp).await?);
        if let Some(Answer::Restored { turn, left_behind }) = claim.earlier {
            return self.restored_earlier(sandbox, turn, left_behind, &agent).await;
        }
        to_the_end(async move {
            let _lifecycle = sandbox.lock().await?;
            let old = sandbox.run();
            old.settled().await;
            let manifest = this.chosen_manifest(&sandbox, choice).await?;
            let agent_state = this.agent_state(&sandbox, &manifest, &agent).await?;

            let id = InstanceId::from(random());
            let (plan, state) = (sandbox.plan(id), manifest.state.clone());
            let instance = this.engine(move |engine| engine.runtime.launch(&plan, &state)).await?;
            let swapped = this.swap(&sandbox, (id, instance), &manifest, &claim).await;
            this.discard(if swapped.is_ok() { old.instance } else { id }).await;
            let (turn, left_behind) = (manifest.turn, swapped?);
            tracing::info!(sandbox = %sandbox.name, %turn, "a sandbox was restored");
            Ok(Restored { sandbox: sandbox.clone(), turn, agent_state, left_behind })
        })
        .await
    }

    pub(super) async fn restored_earlier(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        turn: TurnNumber,
        left_behind: Option<TurnNumber>,
        agent: &AgentId,
    ) -> Result<Restored> {
        let agent_state =
            self.agent_state(&sandbox, &self.manifest(&sandbox.key, turn).await?, agent).await?;
        Ok(Restored { sandbox, turn, agent_state, left_behind })
    }

    pub(super) async fn agent_state(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        manifest: &Manifest,
        agent: &AgentId,
    ) -> Result<Option<Vec<u8>>> {
        let (id, Some(&digest)) = (sandbox.key.id, manifest.agents.get(agent)) else {
            return Ok(None);
        };
        self.engine(move |engine| engine.store.blobs(id).get(digest).map(Some)).await
    }

    /// Returns the turn under which the old instance's unsaved work was kept.
    async fn swap(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        (id, instance): (InstanceId, Arc<dyn Instance>),
        manifest: &Manifest,
        claim: &Claim,
    ) -> Result<Option<TurnNumber>> {
        let old = sandbox.run();
        let resumed = resumed(&*instance, manifest).await?;
        let _order = old.order.write().await;
        let unsaved = self.unsaved_work(&old, manifest).await?;
        let parts = unsaved
            .as_ref()
            .map(|checkpoint| checkpoint.manifest.state.parts())
            .unwrap_or_default();
        let restoration = Restoration {
            turn: manifest.turn,
            instance: id,
            left_behind: unsaved,
            resumed: resumed.clone(),
        };
        let left_behind = self.catalog.restore(&old.lease, restoration, claim.ticket()).await;
        if left_behind.is_err() {
            self.release(parts).await;
        } else {
            let lease = Lease { key: sandbox.key.clone(), epoch: Epoch(old.lease.epoch.0 + 1) };
            let run = Run::new(lease, id, Some(instance), Board::new(manifest.turn));
            self.watch(&run, resumed);
            sandbox.replace_run(run);
        }
        Ok(left_behind?)
    }

    /// All of it if the instance can still be cut, or else its files. A restore is what a user is
    /// waiting for, so this does not queue for a worker.
    async fn unsaved_work(
        self: &Arc<Self>,
        old: &Run,
        target: &Manifest,
    ) -> Result<Option<Checkpoint>> {
        let (start, head) = (Instant::now(), old.board.borrow().head);
        let (parent, running) = match self.manifest(&old.lease.key, head).await {
            Ok(parent) => (parent, old.running().ok()),
            // A damaged head must not block the way back. Nothing is known to be saved, then.
            Err(_) => (
                Manifest {
                    turn: head,
                    state: SavedState::of_files(random().into()),
                    ..target.clone()
                },
                None,
            ),
        };
        let position = self.catalog.journal_end(&old.lease.key).await?;
        let (instance, state) = (old.instance, parent.state.clone());
        let cut = self.engine(move |engine| {
            let whole = running.map(|running| {
                running.cut_if_unchanged(&state)?.map_or_else(|| running.cut(&state), Ok)?()
            });
            match whole {
                Some(Ok(cut)) => return Ok(Some(cut).filter(|cut| cut.state != state)),
                Some(Err(error)) => {
                    tracing::warn!(%error, "only the files of unsaved work are kept")
                }
                None => {}
            }
            engine.runtime.salvage(instance, &state)
        });
        Ok(cut.await?.map(|cut| child_of(&parent, head, cut, position, start)))
    }
}
