//! What the daemon holds in memory of a sandbox, and of its current epoch.

use std::{
    collections::HashSet,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, AtomicU32},
    },
    time::Instant,
};

use tokio::sync::{Mutex, MutexGuard, RwLock, watch};
use turnpoint_catalog::{Key, Lease, SandboxRecord, Scope};
use turnpoint_engine::{Instance, Plan, Shares};
use turnpoint_model::{CommandId, InstanceId, Manifest, Name, Share, Spec, TurnNumber};

use crate::{
    Error, Result,
    network::Ports,
    turns::{Board, Habits},
};

pub struct Sandbox {
    pub key: Key,
    pub name: Name,
    pub spec: Spec,
    pub created_unix_ms: u64,
    /// How many times in a row it has tried to recover by itself.
    pub recoveries: AtomicU32,
    pub ports: Ports,
    pub habits: Habits,
    shares: Arc<std::sync::Mutex<Shares>>,
    /// Held to queue a checkpoint, and throughout a restore or a removal.
    lifecycle: Mutex<()>,
    current: watch::Sender<Arc<Run>>,
}

/// One epoch of a sandbox.
pub struct Run {
    pub lease: Lease,
    pub instance: InstanceId,
    pub born: Instant,
    life: watch::Sender<Life>,
    /// Whether its crash was asked for.
    pub killed: AtomicBool,
    /// Shared by a call from the gate until the shim has it; exclusive to a cut.
    pub order: Arc<RwLock<()>>,
    pub board: watch::Sender<Board>,
    /// It spares the next turn a read of its parent.
    pub last_committed: Mutex<Option<Manifest>>,
    /// Running commands whose input goes in the journal. One that this daemon did not start in this
    /// epoch may have had secrets.
    pub recorded: std::sync::Mutex<HashSet<CommandId>>,
}

enum Life {
    Running(Arc<dyn Instance>),
    /// It has crashed, and a recovery is due or under way.
    Recovering,
    /// It waits for a restore; with a reason, if a recovery was given up.
    Crashed(Option<String>),
    /// The sandbox was restored or removed.
    Superseded {
        had_crashed: bool,
    },
}

impl Sandbox {
    pub fn new(record: SandboxRecord, run: Arc<Run>) -> Arc<Self> {
        let SandboxRecord { key, name, spec, created_unix_ms, .. } = record;
        Arc::new(Self {
            key,
            name,
            spec,
            created_unix_ms,
            recoveries: AtomicU32::new(0),
            ports: Ports::default(),
            habits: Habits::default(),
            shares: Arc::default(),
            lifecycle: Mutex::new(()),
            current: watch::Sender::new(run),
        })
    }

    pub fn run(&self) -> Arc<Run> {
        self.current.borrow().clone()
    }

    /// Its run, once any recovery is over.
    pub async fn recovered(&self) -> Arc<Run> {
        loop {
            let run = self.run();
            let _ = run.life.subscribe().wait_for(|life| !matches!(life, Life::Recovering)).await;
            if Arc::ptr_eq(&run, &self.run()) {
                return run;
            }
        }
    }

    pub fn replace_run(&self, run: Arc<Run>) {
        self.current.send_replace(run).supersede();
    }

    /// Fails if the sandbox has been removed.
    pub async fn lock(&self) -> Result<MutexGuard<'_, ()>> {
        let guard = self.lifecycle.lock().await;
        if self.run().is_superseded() {
            return Err(Error::superseded());
        }
        Ok(guard)
    }

    pub fn expires_unix_ms(&self) -> Option<u64> {
        self.spec.lifetime_ms.map(|lifetime_ms| self.created_unix_ms + lifetime_ms)
    }

    /// Works on what is known of its shared folders, on a thread that may block.
    pub async fn with_shares<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Shares, &[Share]) -> T + Send + 'static,
    ) -> T {
        if self.spec.shares.is_empty() {
            return T::default();
        }
        let (known, shares) = (self.shares.clone(), self.spec.shares.clone());
        let work = move || work(&mut known.lock().unwrap_or_else(PoisonError::into_inner), &shares);
        tokio::task::spawn_blocking(work).await.unwrap_or_default()
    }

    pub fn plan(&self, instance: InstanceId) -> Plan {
        plan(&self.key, instance, self.spec.clone())
    }
}

pub fn plan(key: &Key, instance: InstanceId, spec: Spec) -> Plan {
    Plan { tenant: key.tenant.clone(), sandbox: key.id, instance, spec }
}

impl Run {
    pub fn new(
        lease: Lease,
        instance: InstanceId,
        running: Option<Arc<dyn Instance>>,
        board: Board,
    ) -> Arc<Self> {
        Arc::new(Self {
            lease,
            instance,
            born: Instant::now(),
            life: watch::Sender::new(running.map_or(Life::Crashed(None), Life::Running)),
            killed: AtomicBool::new(false),
            order: Arc::default(),
            last_committed: Mutex::default(),
            recorded: Default::default(),
            board: watch::Sender::new(board),
        })
    }

    /// Of the request ids of calls that a restore undoes.
    pub fn scope(&self) -> Scope {
        Scope::Epoch(self.lease.key.id, self.lease.epoch)
    }

    pub fn running(&self) -> Result<Arc<dyn Instance>> {
        match &*self.life.borrow() {
            Life::Running(instance) => Ok(instance.clone()),
            Life::Recovering | Life::Crashed(None) => Err(Error::NotRunning),
            Life::Crashed(Some(why)) => Err(Error::NotRecovered(why.clone())),
            Life::Superseded { had_crashed: true } => Err(Error::NotRunning),
            Life::Superseded { .. } => Err(Error::superseded()),
        }
    }

    /// Waits until it has stopped, and says how.
    pub async fn stopped(&self) -> Error {
        let mut life = self.life.subscribe();
        loop {
            if let Err(error) = self.running() {
                return error;
            }
            let _ = life.changed().await;
        }
    }

    /// A broken connection to the shim is reported only once its cause is on record.
    pub async fn explain(&self, error: Error) -> Error {
        match error {
            Error::NotRunning => self.stopped().await,
            other => other,
        }
    }

    /// Returns whether it is for this caller to recover it.
    pub fn begin_recovery(&self) -> bool {
        self.life.send_if_modified(|life| {
            let is_first = matches!(life, Life::Running(_) | Life::Crashed(None));
            if is_first {
                *life = Life::Recovering;
            }
            is_first
        })
    }

    pub fn give_up(&self, why: Option<String>) {
        self.life.send_modify(|life| {
            if matches!(life, Life::Running(_) | Life::Recovering) {
                *life = Life::Crashed(why);
            }
        });
    }

    pub fn is_recovering(&self) -> bool {
        matches!(*self.life.borrow(), Life::Recovering)
    }

    pub fn is_superseded(&self) -> bool {
        matches!(*self.life.borrow(), Life::Superseded { .. })
    }

    pub fn supersede(&self) {
        self.life.send_modify(|life| {
            *life = Life::Superseded { had_crashed: !matches!(life, Life::Running(_)) }
        });
    }

    pub async fn wait_for(&self, condition: impl FnMut(&Board) -> bool) {
        let _ = self.board.subscribe().wait_for(condition).await;
    }

    /// Waits for the checkpoints that are queued now.
    pub async fn settled(&self) {
        let last = self.board.borrow().last_queued();
        if let Some(turn) = last {
            self.await_turn(turn).await;
        }
    }

    /// Waits until a turn is durable or has failed.
    pub async fn await_turn(&self, turn: TurnNumber) {
        self.hurry(turn);
        self.wait_for(|board| !board.is_queued(turn)).await;
    }

    /// Puts a turn before those of other sandboxes that nobody waits for.
    pub fn hurry(&self, turn: TurnNumber) {
        self.board.send_if_modified(|board| board.hurry(turn));
    }
}
