//! The daemon is crash-only: every start takes over what the last one left, however that ended.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{net::TcpListener, sync::Semaphore};
use turnpoint_catalog::{Lease, Outcome, SandboxRecord, Turn};
use turnpoint_engine::{Engine, Shares, has_no_container};
use turnpoint_model::Rule;

use super::remove::remove_expired;
use crate::{
    Coordinator, Error, Options, Result,
    fleet::{self, Member},
    proxy::Proxy,
    remote,
    run::Run,
    sandbox::{Sandbox, plan},
    standbys::{self, Standbys},
    turns::{AgentState, Board, Gate, Standing, layers::Owed},
};

/// Short, since a sandbox can write a gigabyte in a second.
const HEADROOM_PERIOD: Duration = Duration::from_millis(200);
const RECOVERIES_AT_ONCE: usize = 8;
const VALIDATIONS_AT_ONCE: usize = 4;
const INTERRUPTED: &str = "the daemon stopped before it was saved";

impl Coordinator {
    pub async fn start(
        engine: Engine,
        Options { offers, standby_bytes, proxy, webhook, fleet }: Options,
    ) -> Result<Arc<Self>> {
        let (catalog, fleet, remote) = Member::join(&engine, fleet).await?;
        let (proxy, listener) =
            Proxy::open(proxy, engine.store.state.path(), fleet.as_ref()).await?;
        let this = Arc::new(Self {
            proxy,
            webhook,
            breakers: Default::default(),
            observations: Default::default(),
            validation_slots: Semaphore::new(VALIDATIONS_AT_ONCE),
            engine,
            tokens: Default::default(),
            catalog,
            fleet,
            remote,
            shelf: Default::default(),
            offers,
            metrics: Default::default(),
            registry: Default::default(),
            requests: Default::default(),
            standbys: Standbys::new(standby_bytes),
            drained: Default::default(),
            recovery_slots: Semaphore::new(RECOVERIES_AT_ONCE),
        });
        tokio::spawn(fleet::keep_lease(Arc::downgrade(&this)));
        this.refresh_tokens().await?;
        this.read_bases().await?;
        let records = this.catalog.sandboxes().await?;
        this.sweep(&records).await?;
        for record in records {
            let name = record.name.clone();
            let adopted = this.adopt(record, Vec::new()).await;
            this.registry.insert(
                adopted
                    .map_err(|error| Error::Failed(format!("cannot take up {name}: {error}")))?,
            );
        }
        if let Some(listener) = listener {
            tokio::spawn(this.clone().serve_proxy(listener));
        }
        tokio::spawn(keep_headroom(Arc::downgrade(&this)));
        tokio::spawn(remove_expired(Arc::downgrade(&this)));
        if this.remote.is_some() {
            tokio::spawn(fleet::watch_others(Arc::downgrade(&this)));
            tokio::spawn(remote::collect(Arc::downgrade(&this)));
        }
        if standby_bytes > 0 {
            tokio::spawn(standbys::keep(Arc::downgrade(&this)));
        }
        Ok(this)
    }

    /// Removes what was half made, or half removed.
    async fn sweep(self: &Arc<Self>, records: &[SandboxRecord]) -> Result<()> {
        for instance in self.engine(|engine| engine.runtimes.instances()).await? {
            if records.iter().all(|record| record.instance != instance || record.asleep) {
                self.discard(instance).await;
            }
        }
        for sandbox in self.engine(|engine| engine.store.sandboxes_with_blobs()).await? {
            if records.iter().all(|record| record.key.id != sandbox) {
                self.remove_blobs(sandbox).await;
            }
        }
        self.release(self.engine(|engine| engine.store.parts()).await?).await;
        Ok(())
    }

    /// Ports that have no listener yet are bound as soon as they are free.
    pub(crate) async fn adopt(
        self: &Arc<Self>,
        record: SandboxRecord,
        listeners: Vec<TcpListener>,
    ) -> Result<Arc<Sandbox>> {
        let lease = Lease { key: record.key.clone(), epoch: record.epoch };
        let mut turns = self.catalog.turns(&record.key).await?;
        turns.retain(is_an_agents);
        let (turn_count, board) =
            (turns.len() as u64, self.rebuild_board(&record, &lease, turns).await?);
        let plan = plan(&record.key, record.instance, record.spec.clone());
        let instance = match record.running && !has_no_container(&record.spec) {
            true => self.engine(move |engine| engine.runtimes.of(&plan).adopt(&plan)).await,
            false => Err(Error::NotRunning),
        };
        let instance = match instance {
            Err(Error::NotRunning) => None,
            other => Some(other?),
        };
        tracing::info!(sandbox = %record.name, running = instance.is_some(), "a sandbox was taken up");
        let run = Run::new(lease, record.instance, instance, board);
        if record.asleep {
            run.fall_asleep();
        }
        let (was_running, sandbox) =
            (record.running, Sandbox::new(record, run.clone(), self.host_name()));
        sandbox.minutes.count_turns(turn_count);
        self.read_backlog(&sandbox).await?;
        self.take_up_minutes(&sandbox).await?;
        self.keep_tidy(&sandbox);
        self.keep_uploading(&sandbox);
        self.open_ports(&sandbox, listeners).await;
        let looking = sandbox.clone();
        tokio::spawn(async move { looking.with_shares(Shares::look).await });
        if run.running().is_ok() {
            self.watch(&sandbox, self.catalog.running_commands(&sandbox.key).await?);
            return Ok(sandbox);
        }
        if was_running && let Err(error) = self.end_instance(&sandbox, &run, None).await {
            tracing::warn!(sandbox = %sandbox.name, %error, "a crash is not on record");
        }
        self.crashed(&sandbox, &run);
        Ok(sandbox)
    }

    async fn rebuild_board(
        self: &Arc<Self>,
        record: &SandboxRecord,
        lease: &Lease,
        mut turns: Vec<Turn>,
    ) -> Result<Board> {
        let mut board = Board::new(record.head);
        board.layers = Owed::unseen();
        turns.retain(|turn| turn.epoch == record.epoch);
        let durable = turns.iter().filter(|turn| matches!(turn.outcome, Outcome::Durable { .. }));
        // A checkpoint has the states of all turns up to its own, even of those that failed.
        let saved = durable.map(|turn| turn.number).max();
        for Turn { number, agent, agent_state, outcome, waived, .. } in turns {
            if outcome == Outcome::Pending
                && self.catalog.fail_turn(lease, number, INTERRUPTED).await.is_err()
            {
                board.unrecorded.insert(number, INTERRUPTED.into());
            }
            let (sandbox, wanted) = (record.key.id, agent_state.filter(|_| Some(number) > saved));
            let mut state = None;
            if let Some(digest) = wanted
                && self.engine(move |engine| engine.store.blobs(sandbox).get(digest)).await.is_ok()
            {
                state = Some(AgentState { digest, bytes: None });
            }
            let lost_before =
                board.gate(&agent).is_some_and(|gate| matches!(gate.standing, Standing::Lost(_)));
            let standing = match outcome {
                Outcome::Durable { .. } => Standing::Durable,
                _ if waived => Standing::Waived,
                _ if state.is_none() && (wanted.is_some() || lost_before) => Standing::Lost(
                    format!("{INTERRUPTED}, so the agent must end a turn with its state again"),
                ),
                Outcome::Failed(why) => Standing::Failed(why),
                Outcome::Pending => Standing::Failed(INTERRUPTED.into()),
            };
            board.add(&agent, Gate { turn: number, standing }, state);
        }
        Ok(board)
    }
}

fn is_an_agents(turn: &Turn) -> bool {
    !turn.left_behind
        && !matches!(
            turn.outcome,
            Outcome::Durable { rule: Rule::Created | Rule::Forked(_) | Rule::Imported(_), .. }
        )
}

async fn keep_headroom(coordinator: Weak<Coordinator>) {
    let mut failing = false;
    while let Some(this) = coordinator.upgrade() {
        let kept = this.engine(|engine| Ok(engine.store.files.keep_headroom()?)).await;
        if let (Err(error), false) = (&kept, failing) {
            tracing::warn!(%error, "the pool is filling up");
        }
        failing = kept.is_err();
        drop(this);
        tokio::time::sleep(HEADROOM_PERIOD).await;
    }
}
