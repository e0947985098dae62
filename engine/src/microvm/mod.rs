//! The microVM runtime: Firecracker behind a shim, with the inspector in its guest.
//!
//! An instance with no image starts from a *blank*: the snapshot of a guest that has only booted.

mod blanks;
mod cut;
mod draft;
mod equipment;
mod fit;
mod initramfs;
mod launch;
mod machine;
mod mapped;
mod memory;
mod pages;

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use turnpoint_model::{Comparison, InstanceId, SavedState, Spec};
use turnpoint_shim::Cgroup;

pub use self::equipment::{Equipment, check_kvm, on_path};
use self::mapped::Mapped;
use crate::{
    Context, Instance, Plan, Result, Runtime, Store, auditor, remains,
    runtime::or_discard,
    state_dir::{self, GUESTS},
};

/// What a paused Firecracker and its shim take, with some to spare.
const IDLE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct MicroVmOptions {
    pub firecracker: Option<PathBuf>,
    /// The folder with `vmlinux`, and any `initramfs`.
    pub guest_kernel: Option<PathBuf>,
    /// How long a guest may take to answer in a cut.
    pub deadline: Duration,
}

pub struct MicroVms {
    store: Arc<Store>,
    /// The parent of all of theirs.
    cgroup: Cgroup,
    options: MicroVmOptions,
    resolvers: Vec<SocketAddr>,
    equipment: Mutex<Option<Arc<Equipment>>>,
    mapped: Mapped,
    /// Held while a blank is made.
    booting: Mutex<()>,
}

/// The hardware that a guest sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub processors: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub has_network: bool,
}

impl Shape {
    pub fn of(spec: &Spec) -> Self {
        let limits = spec.limits;
        Self {
            processors: limits.cpus.map_or(1, |cpus| cpus.ceil() as u32),
            memory_bytes: limits.memory_bytes.unwrap_or(1 << 30).next_multiple_of(2 << 20),
            // Few sizes mean few blanks. The quota itself is the guest's filesystem's.
            disk_bytes: (2 * limits.disk_bytes.unwrap_or(0)).next_power_of_two().max(64 << 30),
            has_network: spec.network.is_some(),
        }
    }
}

impl MicroVms {
    pub fn new(
        store: &Arc<Store>,
        cgroup: &Cgroup,
        options: MicroVmOptions,
        resolvers: &[SocketAddr],
    ) -> Result<Self> {
        let guests = store.state.path().join(GUESTS);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&guests)
            .context("make a folder for microVMs")?;
        // Running microVMs have links of their own.
        let mapped = guests.join(mapped::FOLDER);
        state_dir::remove(&mapped)?;
        Ok(Self {
            store: store.clone(),
            cgroup: cgroup.clone(),
            options,
            resolvers: resolvers.into(),
            equipment: Mutex::default(),
            mapped: Mapped::new(mapped),
            booting: Mutex::default(),
        })
    }

    /// Whether the host can start one.
    pub fn check(&self) -> Result<()> {
        self.equipment()?.kernel().and_then(|_| check_kvm())
    }

    /// Its major and minor version, if the host has what it takes to run one.
    pub fn snapshot_format(&self) -> Option<[u32; 2]> {
        let equipment = self.equipment().ok().filter(|it| it.kernel().is_ok())?;
        equipment.fit.snapshots.0.first_chunk().copied()
    }

    pub fn has(&self, instance: InstanceId) -> bool {
        self.store.state.instance(instance).join(fit::NAME).exists()
    }
}

impl Runtime for MicroVms {
    fn launch(&self, plan: &Plan, from: &SavedState) -> Result<Arc<dyn Instance>> {
        self.stand_by(plan, from).and_then(|()| self.call_up(plan, from, false))
    }

    fn launch_whole(&self, plan: &Plan, from: &SavedState) -> Result<Arc<dyn Instance>> {
        self.launch(plan, from)
    }

    fn standby_bytes(&self, from: &SavedState) -> Result<u64> {
        Ok(IDLE_BYTES + from.image.map_or(Ok(0), |image| self.store.images.bytes(image))?)
    }

    fn stand_by(&self, plan: &Plan, from: &SavedState) -> Result<()> {
        or_discard(self, plan, self.spawn(plan, from))
    }

    /// One with no image gets its hostname only now.
    fn call_up(&self, plan: &Plan, from: &SavedState, _: bool) -> Result<Arc<dyn Instance>> {
        let started =
            self.store.check_snapshot(from.snapshot).and_then(|()| self.attach(plan)?.start(from));
        Ok(Arc::new(or_discard(self, plan, started)?))
    }

    fn verify(&self, plan: &Plan, from: &SavedState) -> Result<Comparison> {
        let compare = || {
            self.spawn(plan, from)?;
            let copy = self.attach(plan)?;
            let _held = copy.wake(from)?;
            let (start, restored) = (Instant::now(), copy.fingerprint());
            self.cgroup.child(plan.instance).remove()?;
            auditor::required(copy.auditor().audit_restore(from, &restored?.fingerprint, start)?)
        };
        let compared = compare();
        self.discard(plan.instance).and(compared)
    }

    fn adopt(&self, plan: &Plan) -> Result<Arc<dyn Instance>> {
        Ok(Arc::new(self.attach(plan)?))
    }

    fn discard(&self, instance: InstanceId) -> Result<()> {
        remains::remove(&self.store, &self.cgroup, instance).map(|()| self.mapped.trim())
    }
}
