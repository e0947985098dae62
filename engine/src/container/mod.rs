//! The container runtime: libcontainer and CRIU behind a shim, on a snapshotting filesystem.

mod activity;
mod audit;
mod cut;
mod cutter;
mod draft;
mod launch;
mod ledger;
mod notes;
mod preview;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::AtomicBool},
    time::Duration,
};

pub use launch::SHIM_VERB;
use turnpoint_filesystem::{Filesystem, Mark};
use turnpoint_inspector::{Inspector, Tracker};
use turnpoint_model::{
    Changes, Comparison, Cost, Digest, Ignored, ImageId, InstanceId, Rule, SavedState, SnapshotId,
    Stir,
};
use turnpoint_shim::{Cgroup, Criu};
use turnpoint_wire::shim::Request;

use self::{audit::Sampling, draft::NewParts, launch::Pace};
use crate::{
    Cut, Error, Instance, Plan, Result, Runtime, Shim, StateDir, Store,
    state_dir::{self, INSTANCES},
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

/// What the tracker's baseline was saved as.
#[derive(Clone, Copy)]
struct Since {
    snapshot: SnapshotId,
    image: Option<ImageId>,
    /// The filesystem's counter then.
    mark: Mark,
    /// The snapshot lacks changes: to ignored paths, or ones that the caller chose not to save.
    is_behind: bool,
    /// Why the processes differ from the image, if the caller chose not to save them.
    unsaved: Option<Stir>,
}

impl Since {
    fn saved(state: &SavedState, files: &dyn Filesystem) -> Result<Self> {
        let (snapshot, image) = (state.snapshot, state.image.map(|image| image.id));
        Ok(Self { snapshot, image, mark: files.mark(snapshot)?, is_behind: false, unsaved: None })
    }
}

impl Containers {
    fn usual_pace(&self) -> Pace {
        if self.restores_lazily { Pace::Lazy } else { Pace::Whole }
    }

    fn launch_as(&self, plan: &Plan, from: &SavedState, pace: Pace) -> Result<Arc<dyn Instance>> {
        let launched =
            self.spawn(plan, from, pace).and_then(|()| self.start(self.attach(plan)?, from, true));
        Ok(Arc::new(self.or_discard(plan, launched)?))
    }

    fn standbys(&self) -> MutexGuard<'_, HashMap<InstanceId, Container>> {
        self.standbys.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn or_discard<T>(&self, plan: &Plan, launched: Result<T>) -> Result<T> {
        launched.inspect_err(|_| {
            if let Err(error) = self.discard(plan.instance) {
                tracing::warn!(instance = %plan.instance, %error, "a failed launch was not cleaned up");
            }
        })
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
        let container = self.or_discard(plan, attached)?;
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
            let ignored = launch::ignored_by(plan)?;
            self.start(Container { plan: plan.clone(), ignored, ..waiting }, from, false)
        };
        Ok(Arc::new(self.or_discard(plan, started())?))
    }

    fn verify(&self, plan: &Plan, from: &SavedState) -> Result<Comparison> {
        let compared = self.rehearse(plan, from);
        self.discard(plan.instance).and(compared)
    }

    fn adopt(&self, plan: &Plan) -> Result<Arc<dyn Instance>> {
        Ok(Arc::new(self.attach(plan)?))
    }

    fn kill(&self, instance: InstanceId) -> Result<()> {
        Ok(self.cgroup.child(instance).remove()?)
    }

    fn salvage(&self, instance: InstanceId, parent: &SavedState) -> Result<Option<Cut>> {
        let files = &self.store.files;
        // With either of them gone there is nothing to compare, and only a tree is worth keeping.
        let mark = files.mark(parent.snapshot).ok();
        if !files.trees()?.contains(&instance)
            || mark.map(|mark| files.moved_since(instance, mark)).transpose()? == Some(false)
        {
            return Ok(None);
        }
        let mut parts = NewParts::new(&self.store);
        let (snapshot, _) = parts.snapshot(instance)?;
        let diff = mark.map(|_| files.diff(parent.snapshot, snapshot)).transpose()?;
        if diff.as_ref().is_some_and(|diff| diff.paths.is_empty() && diff.paths_omitted == 0) {
            return Ok(None);
        }
        let diff = diff.unwrap_or_default();
        let state = SavedState { snapshot, image: None, fingerprints: None, ..parent.clone() };
        parts.keep(&state);
        let cost = Cost { file_bytes: diff.new_bytes, ..Cost::default() };
        let changes =
            Changes { paths: diff.paths, paths_omitted: diff.paths_omitted, ..Changes::default() };
        Ok(Some(Cut {
            state,
            rule: Rule::Salvaged,
            changes,
            frozen: Duration::ZERO,
            cost,
            dump_bytes: 0,
        }))
    }

    fn discard(&self, instance: InstanceId) -> Result<()> {
        let waiting = self.standbys().remove(&instance);
        drop(waiting);
        self.kill(instance)?;
        self.store.files.remove_tree(instance)?;
        state_dir::remove(&self.store.state.instance(instance))
    }

    fn instances(&self) -> Result<Vec<InstanceId>> {
        let mut instances = self.store.state.list(INSTANCES)?;
        instances.extend(self.store.files.trees()?);
        instances.extend(self.cgroup.children().iter().flat_map(|name| name.parse::<InstanceId>()));
        instances.sort();
        instances.dedup();
        Ok(instances)
    }
}

/// Each shim ends with its cgroup's processes.
pub fn remove_cgroups(state: &StateDir) -> Result<()> {
    let parent = state.cgroup()?;
    parent.children().iter().try_for_each(|name| parent.child(name).remove())?;
    Ok(parent.remove()?)
}
