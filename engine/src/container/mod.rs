//! The container runtime: libcontainer and CRIU behind a shim, on a snapshotting filesystem.

mod audit;
mod cut;
mod cutter;
mod draft;
mod launch;
mod notes;
mod preview;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::AtomicBool},
};

use turnpoint_inspector::{Inspector, Tracker};
use turnpoint_model::{Comparison, Digest, Ignored, ImageId, InstanceId, SavedState};
use turnpoint_shim::{Cgroup, Criu};
use turnpoint_wire::shim::Request;

use self::{audit::Sampling, launch::Pace};
use crate::{
    Error, Instance, Plan, Result, Runtime, Shim, Store, ledger, remains, runtime::or_discard,
    weighing::Since,
};

/// What a shim, an init and their namespaces take, with some to spare.
const IDLE_BYTES: u64 = 8 << 20;

pub struct Containers {
    pub store: Arc<Store>,
    pub inspector: Arc<Inspector>,
    pub criu: Criu,
    /// The parent of all of theirs.
    pub cgroup: Cgroup,
    /// Of verdicts, how many the oracle judges.
    pub audit_share: f64,
    pub resolvers: Vec<std::net::SocketAddr>,
    pub restores_lazily: bool,
    pub soft_dirty: bool,
    pub standbys: Standbys,
}

/// They are attached ahead of their call.
#[derive(Default)]
pub struct Standbys(Mutex<HashMap<InstanceId, Container>>);

struct Container {
    plan: Plan,
    store: Arc<Store>,
    shim: Shim,
    init_pid: u32,
    /// Its directory in the v2 tree.
    cgroup: PathBuf,
    ignored: Ignored,
    /// With the cut that it was launched from.
    comparison: Option<Comparison>,
    /// What a fresh init passes on to commands. One that has been altered needs an image.
    pristine: Option<Digest>,
    soft_dirty: bool,
    /// A dump has not fitted in the memory that was set aside for it, or may be partial, and so grow
    /// after the thaw.
    dumps_to_disk: AtomicBool,
    tracking: Mutex<Tracking>,
}

struct Tracking {
    tracker: Tracker,
    since: Option<Since>,
    sampling: Sampling,
    line: ledger::Line,
    /// The dump that last cleared the soft-dirty bits, if that is known.
    marked_since: Option<ImageId>,
}

impl Containers {
    fn usual_pace(&self) -> Pace {
        if self.restores_lazily { Pace::Lazy } else { Pace::Whole }
    }

    fn launch_as(&self, plan: &Plan, from: &SavedState, pace: Pace) -> Result<Arc<dyn Instance>> {
        let launched =
            self.spawn(plan, from, pace).and_then(|()| self.start(self.attach(plan)?, from, true));
        Ok(Arc::new(or_discard(self, plan, launched)?))
    }

    fn standbys(&self) -> MutexGuard<'_, HashMap<InstanceId, Container>> {
        self.standbys.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Runtime for Containers {
    fn launch(&self, plan: &Plan, from: &SavedState) -> Result<Arc<dyn Instance>> {
        self.launch_as(plan, from, self.usual_pace())
    }

    fn launch_whole(&self, plan: &Plan, from: &SavedState) -> Result<Arc<dyn Instance>> {
        self.launch_as(plan, from, Pace::Whole)
    }

    fn standby_bytes(&self, from: &SavedState) -> Result<u64> {
        Ok(IDLE_BYTES + from.image.map_or(Ok(0), |image| self.store.images.bytes(image))?)
    }

    fn stand_by(&self, plan: &Plan, from: &SavedState) -> Result<()> {
        let attached = self.spawn(plan, from, Pace::Standby).and_then(|()| self.attach(plan));
        let container = or_discard(self, plan, attached)?;
        self.standbys().insert(plan.instance, container);
        Ok(())
    }

    fn call_up(&self, plan: &Plan, from: &SavedState, renamed: bool) -> Result<Arc<dyn Instance>> {
        let started = || {
            self.store.check_snapshot(from.snapshot)?;
            let waiting = self.standbys().remove(&plan.instance).ok_or(Error::Gone)?;
            if renamed {
                waiting
                    .shim
                    .dial()?
                    .ask(&Request::Rename { hostname: plan.spec.hostname.clone() })?;
            }
            let ignored = plan.ignored()?;
            self.start(Container { plan: plan.clone(), ignored, ..waiting }, from, false)
        };
        Ok(Arc::new(or_discard(self, plan, started())?))
    }

    fn verify(&self, plan: &Plan, from: &SavedState) -> Result<Comparison> {
        let compared = self.rehearse(plan, from);
        self.discard(plan.instance).and(compared)
    }

    fn adopt(&self, plan: &Plan) -> Result<Arc<dyn Instance>> {
        Ok(Arc::new(self.attach(plan)?))
    }

    fn discard(&self, instance: InstanceId) -> Result<()> {
        let waiting = self.standbys().remove(&instance);
        drop(waiting);
        remains::remove(&self.store, &self.cgroup, instance)
    }
}
