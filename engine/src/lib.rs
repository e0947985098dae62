//! The mechanism: runs, cuts and restores instances, and stores what a cut saves.
//!
//! It decides nothing about when, and knows nothing of the catalog. It touches the state directory,
//! and the cgroups whose names come from that directory's path.

mod activity;
mod auditor;
mod berth;
mod container;
mod counters;
mod doctor;
mod error;
mod guest;
mod ledger;
mod microvm;
mod observed;
mod remains;
mod root;
mod runtime;
mod runtimes;
mod shares;
mod shim;
mod state_dir;
mod store;
mod traits;
mod weighing;
mod workers;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use berth::{berth_of, berthed, has_no_container};
pub use counters::{Counters, Counts};
pub use doctor::{Finding, Health, examine};
pub use error::Error;
use error::{Context, Result};
pub use guest::{GUEST_VERB, guest_main};
pub use microvm::MicroVmOptions;
pub use observed::{Observed, Subject};
pub use root::{Base, Origin, Recipe};
pub use runtime::{Cut, Instance, Plan, Runtime, Stillness, Unstored};
pub use runtimes::Runtimes;
pub use shares::{SharedChanges, Shares};
pub use shim::{MACHINE_SHIM_VERB, Replies, SHIM_VERB, Shim};
pub use state_dir::{Membership, StateDir};
pub use store::{Blobs, Checked, Export, Import, Store};
pub use turnpoint_filesystem::stream::Source;
use turnpoint_filesystem::{Btrfs, Filesystem, Zfs};
pub use turnpoint_filesystem::{PoolOptions, Progress};
use turnpoint_inspector::Inspector;
pub use turnpoint_oci::Error as ImageError;
pub use turnpoint_oci::registry_of;
use turnpoint_oci::{Cache, Images};
use turnpoint_scheduler::Scheduler;
use turnpoint_shim::Criu;
pub use workers::{Worker, Workers};

pub struct Config {
    pub criu: Option<PathBuf>,
    pub microvm: MicroVmOptions,
    pub pool: PoolOptions,
    /// The dataset under which to keep files, in place of btrfs.
    pub zfs: Option<String>,
    /// Says when each cut may run.
    pub scheduler: Box<dyn Scheduler>,
    pub without_hooks: Vec<String>,
    /// From 0 to 1: of verdicts, how many the oracle judges.
    pub audit_share: f64,
    /// The name servers that gateways ask, if not the host's.
    pub resolvers: Vec<SocketAddr>,
    /// Whether a restore waits for all memory, though the kernel could fill it in later.
    pub eager_restore: bool,
    pub soft_dirty: bool,
    pub insecure_registries: Vec<String>,
    pub layer_cache_bytes: u64,
}

/// Every call into its parts blocks, except those to a [`Shim`].
pub struct Engine {
    pub runtimes: Runtimes,
    pub store: Arc<Store>,
    pub inspector: Arc<Inspector>,
    /// A cut holds one of these from before its freeze until its data is on disk.
    pub workers: Workers,
    images: Images,
    /// But for its Firecracker, which may be replaced.
    traits: turnpoint_model::Traits,
}

impl Engine {
    /// Checks the host before it makes anything.
    pub fn open(state_dir: &Path, config: Config) -> Result<Self> {
        let (criu, criu_version) = Criu::find(config.criu.as_deref())?;
        turnpoint_shim::Cgroup::unified_root()?;
        if config.soft_dirty && !turnpoint_shim::has_soft_dirty() {
            let cause =
                std::io::Error::other("this kernel was built without CONFIG_MEM_SOFT_DIRTY");
            return Err(cause).context("use soft-dirty bits");
        }
        let zfs = turnpoint_filesystem::zfs_dataset(state_dir, config.zfs)?;
        zfs.as_deref().map(turnpoint_filesystem::check_zfs).transpose()?;
        let inspector = load_probes(zfs.is_some(), &config.without_hooks)?;
        let state = StateDir::lock(state_dir)?;
        let traits = traits::of_this_host(&criu_version, zfs.is_some());
        let files: Box<dyn Filesystem> = match zfs {
            Some(dataset) => Box::new(Zfs::open(state.path(), &dataset)?),
            None => Box::new(Btrfs::open(state.path(), config.pool)?),
        };
        let cgroup = state.cgroup()?;
        cgroup.make_parent()?;
        let images = store::Images::new(state.path().join(state_dir::IMAGES));
        let store = Arc::new(Store { state, files, images, counters: Counters::default() });
        let microvms = microvm::MicroVms::new(&store, &cgroup, config.microvm, &config.resolvers)?;
        let containers = container::Containers {
            store: store.clone(),
            inspector: inspector.clone(),
            criu,
            cgroup,
            audit_share: config.audit_share,
            resolvers: config.resolvers,
            soft_dirty: config.soft_dirty,
            standbys: Default::default(),
            restores_lazily: !config.eager_restore
                && Path::new(turnpoint_shim::LAZY_DEVICE).exists(),
        };
        let runtimes = Runtimes { containers, microvms };
        let cache = Cache {
            path: store.state.path().join(state_dir::LAYERS),
            max_bytes: config.layer_cache_bytes,
        };
        let images = Images { cache, insecure: config.insecure_registries };
        Ok(Self {
            runtimes,
            store,
            inspector,
            images,
            traits,
            workers: Workers::new(config.scheduler),
        })
    }
}

fn load_probes(is_on_zfs: bool, without: &[String]) -> Result<Arc<Inspector>> {
    use turnpoint_inspector::Filesystem::{Btrfs, Zfs};

    Ok(Inspector::load(if is_on_zfs { Zfs } else { Btrfs }, without)?)
}

/// Removes every sandbox, cgroup, mount, loop device and dataset of a state directory whose daemon
/// has stopped. Files that Turnpoint did not make stay.
pub fn purge(state_dir: &Path) -> Result<()> {
    let state = StateDir::lock_to_empty(state_dir)?;
    remains::remove_cgroups(&state)?;
    turnpoint_filesystem::purge(state.path())?;
    state.empty()
}

/// Bytes for a new id.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags))
        .expect("the kernel fills a short buffer with random bytes");
    bytes
}
