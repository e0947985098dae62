//! A restore builds the new instance first, keeps what the old one had not saved, and only then
//! swaps them. Until the swap, a failure changes nothing.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use turnpoint_catalog::{Answer, Checkpoint, Lease, Restoration, Scope, Told};
use turnpoint_engine::{Instance, random};
use turnpoint_model::{
    AgentId, EffectRoute, Epoch, InstanceId, JournalPosition, Manifest, ManifestError, PartName,
    SavedState, TurnNumber, Wish,
};

use super::{Choice, Chosen, Loss, resumed};
use crate::{
    Coordinator, Error, Result,
    requests::{Claim, Stamp},
    run::Run,
    sandbox::Sandbox,
    standbys::Reason,
    to_the_end,
    turns::{Board, child_of},
};

/// Removing a tree would slow the command that follows a restore, so it waits this long.
const FIRST_COMMAND: Duration = Duration::from_millis(50);

pub struct Restored {
    pub sandbox: Arc<Sandbox>,
    pub agent_state: Option<Vec<u8>>,
    pub loss: Loss,
    /// The call only acknowledged an earlier restore.
    pub already: bool,
}

impl Restored {
    /// At turn 0, with nothing lost.
    pub(super) fn afresh(
        sandbox: Arc<Sandbox>,
        agent_state: Option<Vec<u8>>,
        files_only: bool,
    ) -> Self {
        let effects = sandbox
            .minutes
            .known
            .borrow()
            .ledger
            .passes
            .values()
            .next()
            .cloned()
            .unwrap_or_default();
        let loss = Loss { files_only, effects: effects.into_iter().collect(), ..Loss::default() };
        Self { sandbox, agent_state, loss, already: false }
    }
}

impl Coordinator {
    pub(crate) async fn restore(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        choice: Choice,
        is_undo: bool,
        route: Option<EffectRoute>,
        agent: AgentId,
        stamp: Stamp,
    ) -> Result<Restored> {
        let (this, claim) = (
            self.clone(),
            self.claim(&sandbox.key.tenant, Scope::Sandbox(sandbox.key.id), stamp).await?,
        );
        match claim.earlier {
            Some(Answer::Restored(told)) => {
                return self.account(sandbox, &agent, told, false).await;
            }
            Some(Answer::Acknowledged(told)) => {
                return self.account(sandbox, &agent, told, true).await;
            }
            _ => {}
        }
        to_the_end(async move {
            let _lifecycle = sandbox.lock().await?;
            sandbox.minutes.refuse_if_escalated()?;
            let old = sandbox.run();
            let choice = match is_undo {
                true => Choice { turn: Some(this.before_last_restore(&sandbox).await?), ..choice },
                false => choice,
            };
            let is_alive = old.running().is_ok() || old.is_asleep();
            let only_asks = is_alive && route.is_none_or(|it| it == EffectRoute::Replay);
            if let (Choice::HEAD, true, Some(told)) =
                (choice, only_asks, this.untold(&sandbox.key, &agent).await?)
            {
                // The agent must not count as told unless it can be.
                let restored = this.account(sandbox.clone(), &agent, told, true).await?;
                this.catalog.acknowledge(&old.lease, &agent, claim.ticket()).await?;
                return Ok(restored);
            }
            this.refuse_if_drained()?;
            old.settled().await;
            // Asking for a recovery that is due only hurries it.
            let is_due = choice == Choice::HEAD && old.is_recovering();
            let is_recovery = choice == Choice::HEAD && !is_alive;
            let choice = if is_due { this.as_before(&old).await? } else { choice };
            let choice = if is_recovery {
                this.authorise(&sandbox, choice, "it crashed").await?
            } else {
                choice
            };
            let restored = async {
                let mut chosen = this.choose(&sandbox, choice).await?;
                chosen.route = route.or(chosen.route.filter(|_| is_recovery));
                let agent_state = this.agent_state(&sandbox, &chosen.manifest, &agent).await?;
                let told = this.replace_instance(&sandbox, &chosen, Some((agent, &claim))).await?;
                Ok((agent_state, told))
            };
            let (agent_state, told) = this.or_offer(&sandbox, choice, restored).await?;
            if !is_due {
                sandbox.recoveries.store(0, Ordering::Relaxed);
            }
            let loss = this.loss(&sandbox, told).await?;
            Ok(Restored { sandbox: sandbox.clone(), agent_state, loss, already: false })
        })
        .await
    }

    /// A restore that no agent asked for, so that each is told of it. Call with the sandbox locked.
    pub(crate) async fn impose(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        choice: Choice,
    ) -> Result<()> {
        let restored = async {
            let chosen = self.choose(sandbox, choice).await?;
            self.replace_instance(sandbox, &chosen, None).await.map(drop)
        };
        self.or_offer(sandbox, choice, restored).await
    }

    async fn before_last_restore(&self, sandbox: &Sandbox) -> Result<TurnNumber> {
        let rewinds = self.catalog.rewinds(&sandbox.key, Told::since(JournalPosition(0))).await?;
        let turn = rewinds.iter().rev().find_map(|it| it.undo);
        turn.ok_or_else(|| Error::Refused(format!("{} has no restore to undo", sandbox.name)))
    }

    /// The answer for restores that have happened.
    pub(super) async fn account(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        agent: &AgentId,
        told: Told,
        already: bool,
    ) -> Result<Restored> {
        let loss = self.loss(&sandbox, told).await?;
        let manifest = self.manifest(&sandbox.key, loss.turn).await?;
        let agent_state = self.agent_state(&sandbox, &manifest, agent).await?;
        Ok(Restored { sandbox, agent_state, loss, already })
    }

    /// Call with the sandbox locked. `asker` is `None` for a recovery that nobody asked for.
    #[tracing::instrument(target = "turnpoint_traces", name = "restore", skip_all, fields(sandbox = %sandbox.name, turn = %chosen.manifest.turn))]
    pub(super) async fn replace_instance(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        chosen: &Chosen,
        asker: Option<(AgentId, &Claim)>,
    ) -> Result<Told> {
        let (old, state) = (sandbox.run(), &chosen.manifest.state);
        let is_alive = old.running().is_ok() || old.is_asleep();
        let is_rewind = is_alive || chosen.manifest.turn != old.board.borrow().head;
        let (began, was_asked) = (Instant::now(), asker.is_some());
        // The swap asks again, but by then an instance has been built.
        self.route(sandbox, chosen, false).await?;
        let start = self.standbys.start(Reason::Chosen, sandbox.new_plan(), state);
        let (id, instance) = self.launch(start, state.clone()).await?;
        let swapped = self.swap(sandbox, (id, instance), chosen, asker).await;
        if swapped.is_ok() {
            self.retire(sandbox, old.instance, is_alive).await;
            self.metrics.restored(was_asked, began.elapsed());
            self.review_effects(sandbox).await;
            let reason = if is_rewind { Reason::Chosen } else { Reason::Head };
            self.standbys.wish(reason, sandbox.new_plan(), state);
        } else {
            self.discard(id).await;
        }
        swapped.inspect(|_| tracing::info!(sandbox = %sandbox.name, turn = %chosen.manifest.turn, "a sandbox was restored"))
    }

    /// Ends an instance's processes. The caller need not wait for the rest of it to go.
    async fn retire(self: &Arc<Self>, sandbox: &Sandbox, instance: InstanceId, is_alive: bool) {
        if is_alive {
            // The discard tries again, and reports a failure.
            let _ = self.engine(move |engine| engine.runtimes.kill(instance)).await;
        }
        let (this, retiring) = (self.clone(), sandbox.retiring.clone().lock_owned().await);
        let hurried = sandbox.hurry_retirement.clone();
        tokio::spawn(async move {
            let _ = tokio::time::timeout(FIRST_COMMAND, hurried.notified()).await;
            this.discard(instance).await;
            drop(retiring);
        });
    }

    pub(crate) async fn state_at(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        turn: TurnNumber,
        agent: &AgentId,
    ) -> Result<Vec<u8>> {
        let manifest = self.checkpoint_of(sandbox, turn).await?;
        let state = self.agent_state(sandbox, &manifest, agent).await?;
        state.ok_or_else(|| Error::NotFound(format!("the agent had given no state by turn {turn}")))
    }

    pub(crate) async fn agent_state(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        manifest: &Manifest,
        agent: &AgentId,
    ) -> Result<Option<Vec<u8>>> {
        let (id, Some(&digest)) = (sandbox.key.id, manifest.agents.get(agent)) else {
            return Ok(None);
        };
        self.bring_some(&sandbox.key, &sandbox.spec, vec![PartName::Blob(digest)], (None, None))
            .await?;
        self.engine(move |engine| engine.store.blobs(id).get(digest).map(Some)).await
    }

    async fn swap(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        (id, instance): (InstanceId, Arc<dyn Instance>),
        chosen: &Chosen,
        asker: Option<(AgentId, &Claim)>,
    ) -> Result<Told> {
        let ((by, claim), manifest) = (asker.unzip(), &chosen.manifest);
        let old = sandbox.run();
        let resumed = resumed(&*instance, manifest).await?;
        let _order = (sandbox.undoing.lock().await, old.order.write().await);
        let unsaved = self.unsaved_work(sandbox, &old, manifest).await?;
        let parts = unsaved
            .as_ref()
            .map(|checkpoint| checkpoint.manifest.state.parts())
            .unwrap_or_default();
        let mut restoration = Restoration {
            effects: Vec::new(),
            turn: manifest.turn,
            instance: id,
            left_behind: unsaved,
            resumed: resumed.clone(),
            cut: manifest.journal_position,
            files_only: chosen.files_only,
            is_recovery: old.is_recovering() && manifest.turn == old.board.borrow().head,
            by,
        };
        let swapped = async {
            let _shut = self.shut(sandbox, &old).await?;
            let _writing = sandbox.minutes.writing.lock().await;
            let effects = self.route(sandbox, chosen, false).await?;
            restoration.effects.clone_from(&effects);
            let told = self
                .catalog
                .restore(&old.lease, restoration, claim.and_then(Claim::ticket))
                .await?;
            sandbox
                .minutes
                .take_in(JournalPosition(told.until.0 - 1 - effects.len() as u64), &effects);
            let lease = Lease { key: sandbox.key.clone(), epoch: Epoch(old.lease.epoch.0 + 1) };
            let run = Run::new(lease, id, Some(instance), Board::new(manifest.turn));
            sandbox.replace_run(run);
            self.watch(sandbox, resumed);
            sandbox.untidy.notify_one();
            sandbox.backlog.review();
            Ok(told)
        };
        let told = swapped.await;
        if told.is_err() {
            self.release(parts).await;
        }
        told
    }

    /// All of it if the instance can still be cut, or else its files. A restore is what a user is
    /// waiting for, so this does not queue for a worker.
    async fn unsaved_work(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        old: &Run,
        target: &Manifest,
    ) -> Result<Option<Checkpoint>> {
        let (start, head) = (Instant::now(), old.board.borrow().head);
        let (parent, running) = match self.manifest(&old.lease.key, head).await {
            Ok(parent) => (parent, old.running().ok()),
            Err(error @ Error::Unavailable(_)) => return Err(error),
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
        if old.is_asleep() {
            return match self.catalog.sleep(&old.lease.key).await {
                Err(turnpoint_catalog::Error::Manifest(_, ManifestError::Corrupt(_))) => Ok(None),
                saved => Ok(saved?.filter(|it| !it.manifest.state.is_like(&parent.state))),
            };
        }
        let position = self.position_of_cut(sandbox, old).await?;
        let (instance, state) = (old.instance, parent.state.clone());
        let cut = self.engine(move |engine| {
            let whole = running.map(|running| {
                running
                    .cut_if_unchanged(&state)?
                    .map_or_else(|| running.cut(&state, Wish::default()), Ok)?()
            });
            match whole {
                Some(Ok(cut)) => {
                    let has_same_files = cut.state.snapshot == state.snapshot;
                    let is_new =
                        !(cut.state.is_like(&state) || cut.rule.is_files_only() && has_same_files);
                    return Ok(is_new.then_some(cut));
                }
                Some(Err(error)) => {
                    tracing::warn!(%error, "only the files of unsaved work are kept")
                }
                None => {}
            }
            engine.runtimes.salvage(instance, &state)
        });
        Ok(cut.await?.map(|cut| child_of(&parent, head, cut, position, start)))
    }
}
