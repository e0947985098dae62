//! What the daemon holds in memory of a sandbox.

use std::sync::{
    Arc, PoisonError,
    atomic::{AtomicBool, AtomicU32},
};

use tokio::sync::{Mutex, MutexGuard, Notify, RwLock, watch};
use turnpoint_catalog::{Key, SandboxRecord};
use turnpoint_engine::{Plan, Shares, berthed, random};
use turnpoint_model::{InstanceId, Name, Share, Spec};

use crate::{
    Error, Result,
    fleet::Tenancy,
    network::Ports,
    oversight::{Minutes, Pulse},
    proxy::Calls,
    remote::Backlog,
    run::Run,
    sleep::Visits,
    turns::Habits,
};

pub struct Sandbox {
    pub key: Key,
    pub name: Name,
    pub spec: Spec,
    pub created_unix_ms: u64,
    /// How many times in a row it has tried to recover by itself.
    pub recoveries: AtomicU32,
    /// The last drain could not save it, so calls to it go on.
    pub is_undrained: AtomicBool,
    /// Since the daemon started.
    pub sleeps: AtomicU32,
    pub tenancy: Tenancy,
    pub backlog: Backlog,
    pub ports: Ports,
    pub habits: Habits,
    pub visits: Visits,
    pub minutes: Minutes,
    pub calls: Calls,
    pub pulse: Pulse,
    /// Held from the ruling on a guarded request until its outcome is on record.
    pub guarding: Mutex<()>,
    /// Held by the one task that runs its compensations.
    pub compensating: Mutex<()>,
    /// Held while one runs, and during a cut. A checkpoint that had one would run it again.
    pub undoing: Mutex<()>,
    /// Shared by whatever uses its checkpoints without the lifecycle lock, such as a fork until it has
    /// named the parts that it borrows. Exclusive to their removal.
    pub lending: RwLock<()>,
    /// Told when a checkpoint may have become surplus.
    pub untidy: Arc<Notify>,
    /// Held while the instance that a restore replaced is removed.
    pub retiring: Arc<Mutex<()>>,
    pub hurry_retirement: Arc<Notify>,
    shares: Arc<std::sync::Mutex<Shares>>,
    /// Held to queue a checkpoint, and throughout a restore, a removal, a sleep or a waking.
    lifecycle: Mutex<()>,
    current: watch::Sender<Arc<Run>>,
}

impl Sandbox {
    /// `host` is given in a fleet.
    pub fn new(record: SandboxRecord, run: Arc<Run>, host: Option<Name>) -> Arc<Self> {
        let SandboxRecord { key, name, spec, created_unix_ms, .. } = record;
        Arc::new(Self {
            key,
            name,
            spec,
            created_unix_ms,
            recoveries: AtomicU32::new(0),
            is_undrained: AtomicBool::new(false),
            sleeps: AtomicU32::new(0),
            tenancy: Tenancy::new(host),
            backlog: Backlog::default(),
            ports: Ports::default(),
            habits: Habits::default(),
            visits: Visits::default(),
            minutes: Minutes::default(),
            calls: Calls::default(),
            pulse: Pulse::default(),
            guarding: Mutex::default(),
            compensating: Mutex::default(),
            undoing: Mutex::default(),
            lending: RwLock::default(),
            untidy: Arc::default(),
            retiring: Arc::default(),
            hurry_retirement: Arc::default(),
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
            run.await_recovery().await;
            if Arc::ptr_eq(&run, &self.run()) {
                return run;
            }
        }
    }

    pub fn replace_run(&self, run: Arc<Run>) {
        self.current.send_replace(run).supersede();
    }

    /// The old run stays asleep for whoever still has it.
    pub fn wake_into(&self, run: Arc<Run>) {
        self.current.send_replace(run);
    }

    /// Fails if the sandbox has been removed, or has left.
    pub async fn lock(&self) -> Result<MutexGuard<'_, ()>> {
        let guard = self.lock_as_it_is().await;
        match self.run().is_superseded() {
            _ if self.tenancy.has_left() => Err(Error::Moved),
            true => Err(Error::superseded()),
            false => Ok(guard),
        }
    }

    pub async fn lock_as_it_is(&self) -> MutexGuard<'_, ()> {
        let guard = self.lifecycle.lock().await;
        if self.retiring.try_lock().is_err() {
            self.hurry_retirement.notify_one();
            drop(self.retiring.lock().await);
        }
        guard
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
        let (known, shares) = (self.shares.clone(), berthed(self.spec.clone()).shares);
        let work = move || work(&mut known.lock().unwrap_or_else(PoisonError::into_inner), &shares);
        tokio::task::spawn_blocking(work).await.unwrap_or_default()
    }

    pub fn plan(&self, instance: InstanceId) -> Plan {
        plan(&self.key, instance, self.spec.clone())
    }

    /// For a new instance.
    pub fn new_plan(&self) -> Plan {
        self.plan(random().into())
    }
}

pub fn plan(key: &Key, instance: InstanceId, spec: Spec) -> Plan {
    Plan { tenant: key.tenant.clone(), sandbox: key.id, instance, spec: berthed(spec) }
}

/// One of 16,384 ranges of ids that start at 2^30, above those that distributions hand out.
pub fn random_id_base() -> u32 {
    (1 << 30) + (u32::from(u16::from_ne_bytes(random()) >> 2) << 16)
}

pub fn is_an_id_base(id: u32) -> bool {
    id >> 30 == 1 && id.is_multiple_of(1 << 16)
}
