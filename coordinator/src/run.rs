//! What the daemon holds in memory of one instance of a sandbox, and of that epoch's turns.

use std::{
    collections::HashSet,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use tokio::sync::{Mutex, RwLock, watch};
use turnpoint_catalog::{Lease, Scope};
use turnpoint_engine::Instance;
use turnpoint_model::{CommandId, InstanceId, Manifest, TurnNumber};

use crate::{Error, Result, effects::Outflow, turns::Board};

pub struct Run {
    pub lease: Lease,
    pub instance: InstanceId,
    pub born: Instant,
    life: watch::Sender<Life>,
    /// Whether its crash was asked for.
    pub killed: AtomicBool,
    /// Whether its sleep is for an escalation.
    pub parked: AtomicBool,
    /// Whether its sleep is for a move to another host.
    pub leaving: AtomicBool,
    /// Whether the daemon is listening to a relay in it. It is locked while that begins.
    pub has_link: Mutex<bool>,
    /// Shared by a call from the gate until the shim has it; exclusive to a cut.
    pub order: Arc<RwLock<()>>,
    pub board: watch::Sender<Board>,
    pub outflow: Outflow,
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
    Asleep,
    /// The sandbox was restored or removed.
    Superseded {
        had_crashed: bool,
    },
    /// Another host has the sandbox.
    Left,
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
            parked: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
            has_link: Mutex::default(),
            order: Arc::default(),
            outflow: Outflow::default(),
            last_committed: Mutex::default(),
            recorded: Default::default(),
            board: watch::Sender::new(board),
        })
    }

    /// The same epoch, in a new instance.
    pub fn woken(&self, id: InstanceId, instance: Arc<dyn Instance>) -> Arc<Self> {
        let recorded = self.recorded.lock().unwrap_or_else(PoisonError::into_inner).clone();
        Arc::new(Self {
            lease: self.lease.clone(),
            instance: id,
            born: self.born,
            life: watch::Sender::new(Life::Running(instance)),
            killed: AtomicBool::new(false),
            parked: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
            has_link: Mutex::default(),
            order: Arc::default(),
            outflow: Outflow::default(),
            last_committed: Mutex::default(),
            recorded: recorded.into(),
            board: self.board.clone(),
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
            Life::Asleep if self.parked.load(Relaxed) => Err(Error::Escalated(
                "the sandbox was parked; `turnpoint escalations` says why".into(),
            )),
            Life::Asleep if self.leaving.load(Relaxed) => Err(Error::Moved),
            Life::Left => Err(Error::Moved),
            // Otherwise only a drain puts a sandbox to sleep under a call that visits it.
            Life::Asleep => Err(Error::Drained),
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

    pub async fn await_recovery(&self) {
        let _ = self.life.subscribe().wait_for(|life| !matches!(life, Life::Recovering)).await;
    }

    pub fn fall_asleep(&self) {
        self.life.send_replace(Life::Asleep);
    }

    pub fn is_asleep(&self) -> bool {
        matches!(*self.life.borrow(), Life::Asleep)
    }

    pub fn is_recovering(&self) -> bool {
        matches!(*self.life.borrow(), Life::Recovering)
    }

    pub fn is_superseded(&self) -> bool {
        matches!(*self.life.borrow(), Life::Superseded { .. } | Life::Left)
    }

    pub fn leave(&self) {
        self.life.send_replace(Life::Left);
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
