//! The job that makes a turn durable, while its agent waits for the model.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{Instrument, field::Empty};
use turnpoint_catalog::Checkpoint;
use turnpoint_engine::{Cut, Shares};
use turnpoint_model::{
    AgentId, Digest, JournalPosition, MANIFEST_FORMAT, Manifest, SavedState, Scrutiny, TurnNumber,
    Verdict, Wish,
};
use turnpoint_scheduler::Cost;

use super::Board;
use crate::{Coordinator, Error, Result, TRACES, run::Run, sandbox::Sandbox, standbys::Reason};

const SECOND_CHANCES_MS: [u64; 4] = [5, 20, 100, 400];

/// A turn on its way to the disk.
struct Saving<'a> {
    sandbox: &'a Sandbox,
    run: &'a Run,
    agent: &'a AgentId,
    turn: TurnNumber,
    start: Instant,
    wish: Wish,
}

impl Saving<'_> {
    fn is_overdue(&self) -> bool {
        self.run.board.borrow().is_overdue(self.agent, self.turn)
    }
}

impl Coordinator {
    /// Runs a turn that is on the board's queue.
    pub(super) async fn checkpoint(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        run: Arc<Run>,
        agent: AgentId,
        turn: TurnNumber,
    ) {
        let start = Instant::now();
        run.wait_for(|board| board.is_next(turn)).await;
        // The next turn must not remove a shared file before its name is known.
        sandbox.with_shares(Shares::look).await;
        let wish = run.board.borrow().wishes.get(&turn).copied().unwrap_or_default();
        let standby = sandbox.new_plan();
        let saving = Saving { sandbox: &sandbox, run: &run, agent: &agent, turn, start, wish };
        let whole @ Sandbox { untidy, name: sandbox, .. } = &*sandbox;
        let span = tracing::info_span!(target: TRACES, "checkpoint", %sandbox, %turn, verdict = Empty, error = Empty);
        let saved = self.save(&saving).instrument(span.clone()).await;
        saved.iter().for_each(|it| self.metrics.saved(it));
        match saved {
            Ok(Checkpoint { manifest, checkpoint_ms, frozen_ms, .. }) => {
                let (verdict, rule) = (manifest.rule.verdict(), manifest.rule.name());
                span.record("verdict", format!("{verdict:?}").to_lowercase());
                self.standbys.wish(Reason::Head, standby, &manifest.state);
                *run.last_committed.lock().await = Some(manifest);
                self.upload_soon(whole, turn);
                run.board.send_modify(|board| board.commit(turn));
                untidy.notify_one();
                tracing::info!(%sandbox, %turn, ?verdict, rule, checkpoint_ms, frozen_ms, "a turn is durable");
            }
            Err(error) => {
                let why = match run.running().err().unwrap_or(error) {
                    Error::NotRunning => "the sandbox crashed before it was saved".to_owned(),
                    other => other.to_string(),
                };
                span.record("error", &why);
                self.metrics.failures.inc();
                tracing::warn!(%sandbox, %turn, error = why, "a checkpoint failed");
                let recorded = self.catalog.fail_turn(&run.lease, turn, &why).await.is_ok();
                run.board.send_modify(|board| {
                    board.unrecorded.remove(&turn);
                    board.unrecorded.extend((!recorded).then(|| (turn, why.clone())));
                    board.fail(turn, why);
                });
            }
        }
    }

    async fn save(self: &Arc<Self>, saving: &Saving<'_>) -> Result<Checkpoint> {
        let &Saving { run, turn, start, .. } = saving;
        let head = run.board.borrow().head;
        let parent = match run.last_committed.lock().await.take().filter(|it| it.turn == head) {
            Some(manifest) => manifest,
            None => self.manifest(&run.lease.key, head).await?,
        };
        // The states go to disk beside the cut, so that a large one does not delay it.
        let (states, cut) =
            tokio::join!(self.store_states(run, turn), self.best_cut(saving, &parent));
        let (cut, journal_position) = cut?;
        let mut checkpoint = child_of(&parent, turn, cut, journal_position, start);
        let committed = async {
            checkpoint.manifest.agents.extend(states?);
            Ok(self.catalog.commit_turn(&run.lease, &checkpoint).await?)
        };
        match committed.await {
            Ok(()) => Ok(checkpoint),
            Err(error) => {
                self.release(checkpoint.manifest.state.parts()).await;
                Err(error)
            }
        }
    }

    async fn store_states(
        self: &Arc<Self>,
        run: &Run,
        turn: TurnNumber,
    ) -> Result<BTreeMap<AgentId, Digest>> {
        let (sandbox, states) = (run.lease.key.id, run.board.borrow().states_for(turn));
        if states.is_empty() {
            return Ok(BTreeMap::new());
        }
        self.engine(move |engine| {
            let blobs = engine.store.blobs(sandbox);
            let stored = states.into_iter().map(|(agent, state)| {
                Ok((agent, state.bytes.map_or(Ok(state.digest), |bytes| blobs.put(&bytes))?))
            });
            stored.collect()
        })
        .await
    }

    /// What cannot be saved is often gone a moment later, as when a watcher reads its events.
    async fn best_cut(
        self: &Arc<Self>,
        saving: &Saving<'_>,
        parent: &Manifest,
    ) -> Result<(Cut, JournalPosition)> {
        let mut best = self.cut(saving, &parent.state).await?;
        for pause in SECOND_CHANCES_MS.map(Duration::from_millis) {
            if !best.0.rule.is_files_only() || parent.rule.is_files_only() {
                break;
            }
            tokio::time::sleep(pause).await;
            match self.cut(saving, &parent.state).await {
                // The first cut was in time.
                Err(_) if saving.is_overdue() => break,
                later => {
                    self.release(best.0.state.parts()).await;
                    best = later?;
                }
            }
        }
        Ok(best)
    }

    /// A turn that provably changed nothing, or is to save nothing, does not queue for a worker.
    async fn cut(
        self: &Arc<Self>,
        saving: &Saving<'_>,
        parent: &SavedState,
    ) -> Result<(Cut, JournalPosition)> {
        let &Saving { sandbox: sandbox @ Sandbox { habits, .. }, run, start, wish, .. } = saving;
        let exclude_commands = async || {
            let order = (sandbox.undoing.lock().await, run.order.write().await);
            match saving.is_overdue() {
                true => Err(Error::Refused("the gate's deadline passed before its cut".into())),
                false => Ok(order),
            }
        };
        if wish.scrutiny < Scrutiny::Fingerprint
            && wish.save.is_none_or(|save| save == Verdict::None)
        {
            let _order = exclude_commands().await?;
            let (instance, state) = (run.running()?, parent.clone());
            let position = self.position_of_cut(sandbox, run).await?;
            let unchanged = self.engine(move |_| match wish.save {
                Some(_) => instance.cut_nothing(&state)?().map(Some),
                None => instance.cut_if_unchanged(&state)?.map(|rest| rest()).transpose(),
            });
            if let Some(cut) = unchanged.await? {
                return Ok((cut, position));
            }
        }

        let (job, submitted) = (habits.job(start.elapsed()), Instant::now());
        let _worker = tokio::select! {
            worker = self.engine.workers.acquire(job, run.wait_for(Board::is_awaited)) => worker,
            stopped = run.stopped() => return Err(stopped),
        };
        let started = Instant::now();
        let order = exclude_commands().await?;
        let position = self.position_of_cut(sandbox, run).await?;
        let (instance, state) = (run.running()?, parent.clone());
        let unstored = self.engine(move |engine| {
            // If the pool cannot grow, the cut may still fit.
            let _ = engine.store.files.keep_headroom();
            instance.cut(&state, wish)
        });
        let unstored = unstored.await?;
        drop(order);
        let mut cut = self.engine(move |_| unstored()).await?;
        let bytes = cut.cost.file_bytes + cut.dump_bytes;
        habits.saw_cost(Cost { time: started.elapsed(), bytes });
        cut.cost.queued_ms = (started - submitted).as_secs_f64() * 1e3;
        Ok((cut, position))
    }
}

/// The checkpoint of a cut, with its parent's agents.
pub fn child_of(
    parent: &Manifest,
    turn: TurnNumber,
    cut: Cut,
    journal_position: JournalPosition,
    start: Instant,
) -> Checkpoint {
    Checkpoint {
        manifest: Manifest {
            format: MANIFEST_FORMAT,
            turn,
            parent: Some(parent.turn),
            state: cut.state,
            agents: parent.agents.clone(),
            journal_position,
            rule: cut.rule,
        },
        changes: cut.changes,
        cost: cut.cost,
        checkpoint_ms: start.elapsed().as_secs_f64() * 1e3,
        frozen_ms: cut.frozen.as_secs_f64() * 1e3,
    }
}
