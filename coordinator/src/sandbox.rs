//! What the daemon holds in memory of a sandbox, and of its current epoch.

use std::sync::{Arc, atomic::AtomicBool};

use tokio::sync::{Mutex, MutexGuard, RwLock, watch};
use turnpoint_catalog::{Key, Lease, SandboxRecord, Scope};
use turnpoint_engine::{Instance, Plan};
use turnpoint_model::{InstanceId, Name, Spec};

use crate::{Error, Result, turns::Board};

pub struct Sandbox {
    pub key: Key,
    pub name: Name,
    pub spec: Spec,
    pub created_unix_ms: u64,
    /// Held to queue a checkpoint, and throughout a restore or a removal.
    lifecycle: Mutex<()>,
    current: watch::Sender<Arc<Run>>,
}

/// One epoch of a sandbox.
pub struct Run {
    pub lease: Lease,
    pub instance: InstanceId,
    life: watch::Sender<Life>,
    /// Whether its crash was asked for.
    pub killed: AtomicBool,
    /// Shared by a call from the gate until the shim has it; exclusive to a cut.
    pub order: Arc<RwLock<()>>,
    pub board: watch::Sender<Board>,
}

enum Life {
    Running(Arc<dyn Instance>),
    Crashed,
    /// The sandbox was restored or removed.
    Superseded,
}

impl Sandbox {
    pub fn new(record: SandboxRecord, run: Arc<Run>) -> Arc<Self> {
        let SandboxRecord { key, name, spec, created_unix_ms, .. } = record;
        Arc::new(Self {
            key,
            name,
            spec,
            created_unix_ms,
            lifecycle: Mutex::new(()),
            current: watch::Sender::new(run),
        })
    }

    pub fn run(&self) -> Arc<Run> {
        self.current.borrow().clone()
    }

    pub fn replace_run(&self, run: Arc<Run>) {
        self.current.send_replace(run).supersede();
    }

    /// Fails if the sandbox has been removed.
    pub async fn lock(&self) -> Result<MutexGuard<'_, ()>> {
        let guard = self.lifecycle.lock().await;
        if matches!(*self.run().life.borrow(), Life::Superseded) {
            return Err(Error::superseded());
        }
        Ok(guard)
    }

    pub fn plan(&self, instance: InstanceId) -> Plan {
        Plan { sandbox: self.key.id, instance, spec: self.spec.clone() }
    }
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
            life: watch::Sender::new(running.map_or(Life::Crashed, Life::Running)),
            killed: AtomicBool::new(false),
            order: Arc::default(),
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
            Life::Crashed => Err(Error::NotRunning),
            Life::Superseded => Err(Error::superseded()),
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

    pub fn crash(&self) {
        self.life.send_modify(|life| {
            if matches!(life, Life::Running(_)) {
                *life = Life::Crashed;
            }
        });
    }

    pub fn supersede(&self) {
        self.life.send_replace(Life::Superseded);
    }

    pub async fn wait_for(&self, condition: impl FnMut(&Board) -> bool) {
        let _ = self.board.subscribe().wait_for(condition).await;
    }

    /// Waits for the checkpoints that are queued now.
    pub async fn settled(&self) {
        let last = self.board.borrow().last_queued();
        self.wait_for(|board| last.is_none_or(|turn| !board.is_queued(turn))).await;
    }
}
