//! Standbys: instances that are built ahead of need, and have not run. The catalog knows nothing of
//! them, so the next daemon removes any that this one leaves.

mod keeper;
mod pool;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

pub use keeper::keep;
pub use pool::Reason;
use pool::{Pool, Wish};
use tokio::sync::Notify;
use turnpoint_engine::{Instance, Plan, random};
use turnpoint_model::{InstanceId, Parts, SandboxId, SavedState};

use crate::{Coordinator, Result, sandbox::random_id_base};

pub struct Standbys {
    budget: u64,
    pool: Mutex<Pool>,
    changed: Notify,
}

/// How an instance is to be made.
pub struct Start {
    pub plan: Plan,
    /// What the standby that it is to be made from was kept for.
    pub standby: Option<Reason>,
}

pub struct Counts {
    pub ready: u32,
    /// Of those that are ready.
    pub bytes: u64,
    pub due: u32,
    pub used: u64,
}

impl Standbys {
    pub fn new(budget: u64) -> Self {
        Self { budget, pool: Mutex::default(), changed: Notify::new() }
    }

    /// A standby would not notice a change to the host's files.
    pub fn can_serve(&self, plan: &Plan) -> bool {
        self.budget > 0 && plan.spec.shares.is_empty() && plan.spec.berth.is_none()
    }

    /// `plan` must name a new instance. A fresh one's snapshot is the pool's from now on, to release.
    pub fn wish(&self, reason: Reason, plan: Plan, state: &SavedState) {
        if self.can_serve(&plan) {
            self.pool().wish(Wish { reason, plan, state: state.clone() }, Instant::now());
            self.changed.notify_one();
        }
    }

    /// The caller must launch or discard the plan's instance, which is a standby if one is ready.
    pub fn start(&self, reason: Reason, mut plan: Plan, state: &SavedState) -> Start {
        if !self.can_serve(&plan) {
            return Start { plan, standby: None };
        }
        let mut next = Plan { instance: random().into(), ..plan.clone() };
        next.spec.id_base = random_id_base();
        let like = Wish { reason, plan: plan.clone(), state: state.clone() };
        let taken = self.pool().take(&like, next, Instant::now());
        if let Some(taken) = &taken {
            (plan.instance, plan.spec.id_base) = (taken.instance, taken.spec.id_base);
        }
        Start { plan, standby: taken.map(|_| reason) }
    }

    pub fn forget(&self, sandbox: SandboxId) {
        self.pool().forget(sandbox);
        self.changed.notify_one();
    }

    /// For parts that are about to be removed.
    pub fn forget_parts(&self, parts: &Parts) {
        self.pool().forget_parts(parts);
        self.changed.notify_one();
    }

    pub fn clear(&self) {
        self.pool().clear();
        self.changed.notify_one();
    }

    pub fn counts(&self) -> Counts {
        let pool = self.pool();
        let (ready, bytes) = pool.ready();
        Counts { ready, bytes, due: pool.due(self.budget), used: pool.used }
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Coordinator {
    /// A failure leaves nothing of the instance.
    pub(crate) async fn launch(
        self: &Arc<Self>,
        Start { mut plan, standby }: Start,
        state: SavedState,
    ) -> Result<(InstanceId, Arc<dyn Instance>)> {
        if let Some(reason) = standby {
            let (kept, state, is_fresh) =
                (plan.clone(), state.clone(), matches!(reason, Reason::Fresh(_)));
            match self
                .engine(move |engine| engine.runtimes.of(&kept).call_up(&kept, &state, is_fresh))
                .await
            {
                Ok(instance) => {
                    self.standbys.pool().used += 1;
                    return Ok((plan.instance, instance));
                }
                Err(error) => tracing::warn!(%error, "a standby was of no use"),
            }
            // ZFS destroys its tree later, and keeps the name until then.
            plan.instance = random().into();
        }
        self.engine(move |engine| {
            Ok((plan.instance, engine.runtimes.of(&plan).launch(&plan, &state)?))
        })
        .await
    }
}
