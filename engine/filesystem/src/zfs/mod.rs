//! The ZFS back end. A tree is a clone, so going back to a snapshot destroys no later one.
//!
//! A [`Mark`] is the transaction group that made a snapshot.

mod bases;
mod collector;
mod diff;
mod helper;
mod home;
mod index;
mod lineage;
mod mounts;
mod purge;
mod quota;
mod witness;

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use turnpoint_model::{Digest, HeldFile, InstanceId, SandboxId, SnapshotId, Tenant};
use turnpoint_zfs::Request;

use self::{
    collector::Collector,
    diff::{Comparison, View},
    home::Home,
    index::{Index, Thing},
    lineage::{Dataset, Key},
    mounts::Mounts,
    witness::{Counts, Gauge, Witness},
};
pub use self::{
    home::{check, chosen_dataset},
    purge::purge,
};
use crate::{
    Diff, Error, Filesystem, Mark, Opened, Progress, Result, Tree,
    bases::Bases,
    context::{Context, explain_full, is_out_of_space},
    folders::make_private_directory,
    import::{self, Fill, Furnisher, Meter, Stack},
};

/// Less than this adds little to the wait for a snapshot.
const FLUSH_ABOVE_BYTES: u64 = 8 << 20;

pub struct Zfs {
    state_dir: PathBuf,
    pool: Arc<Pool>,
    bases: Bases,
    witness: Witness,
    mounted: Mutex<HashMap<InstanceId, Arc<Mounted>>>,
    collector: Option<JoinHandle<()>>,
}

/// What the collector shares.
struct Pool {
    home: Home,
    index: Index,
    mounts: Mounts,
    /// Written while empty groups are destroyed, and read while one is joined.
    regrouping: RwLock<()>,
    is_closed: AtomicBool,
}

struct Mounted {
    gauge: Gauge,
    /// For the witness. It is locked while a snapshot is taken.
    baseline: Mutex<Option<Counts>>,
}

impl Pool {
    fn read(state_dir: &Path, home: Home) -> Result<Self> {
        let index = Index::read(&home).doing(|| format!("list {}", home.dataset))?;
        let mounts = Mounts::of(state_dir);
        Ok(Self { home, index, mounts, regrouping: RwLock::default(), is_closed: false.into() })
    }

    fn retire(&self, key: Key) {
        self.index.change(|state| state.lineage.retire(key));
    }

    fn take_snapshot(&self, key: Key, dataset: &str, to: SnapshotId) -> io::Result<()> {
        let name = format!("{dataset}@{to}");
        let taken = self.home.helpers.run(Request::Snapshot(name.clone()));
        // The helper may have died after the call.
        taken.or_else(|cause| self.home.helpers.get(&name, []).map(drop).map_err(|_| cause))?;
        self.index.change(|state| state.lineage.add_snapshot(key, to));
        Ok(())
    }

    fn created(&self, snapshot: &str) -> io::Result<Mark> {
        self.home.helpers.number(snapshot, "createtxg").map(Mark)
    }
}

impl Zfs {
    /// Finds or makes its own dataset under `parent`. The caller must be the state directory's only
    /// user. Trees stay mounted until they are removed, or until [`crate::purge`].
    pub fn open(state_dir: &Path, parent: &str) -> Result<Self> {
        make_private_directory(state_dir)?;
        let state_dir = state_dir.canonicalize().on("find", state_dir)?;
        let pool = Arc::new(Pool::read(&state_dir, Home::open(&state_dir, parent)?)?);
        pool.mounts.prepare()?;
        pool.remove_empty_groups();
        let bases = Bases::new(pool.index.lock().imports.iter().map(|import| import.0).collect());
        let shared = pool.clone();
        let collector = thread::Builder::new().name("zfs-collector".into());
        let collector = collector.spawn(move || Collector::default().run(&shared));
        let collector = Some(collector.doing(|| "start a thread".into())?);
        let (witness, mounted) = Default::default();
        let mut zfs = Self { state_dir, pool, bases, witness, mounted, collector };
        // A full pool must not keep the daemon from starting, and removing sandboxes.
        match zfs.try_witness() {
            Ok(witness) if witness.needs_no_sync() => zfs.witness = witness,
            other => {
                let error = other.as_ref().err().map(tracing::field::display);
                tracing::warn!(
                    error,
                    "each quiet turn will sync the pool; `zpool upgrade` may mend that"
                );
                zfs.witness = other.unwrap_or_default();
            }
        }
        Ok(zfs)
    }

    fn try_witness(&self) -> Result<Witness> {
        let (pool, id) = (&self.pool, std::array::from_fn(|_| fastrand::u8(..)));
        let (snapshot, tree) = (SnapshotId::from(id), InstanceId::from(id));
        let base = pool.fill_base(&|_| Ok(()))?;
        let cloned =
            pool.snapshot_base(base, snapshot).and_then(|()| self.clone_tree(snapshot, tree));
        let tried = cloned.and_then(|_| {
            self.with_tree(tree, "try", |mounted, names| {
                Witness::try_on(&pool.home.helpers, &mounted.gauge, names)
            })
        });
        pool.retire(base);
        self.remove_snapshot(snapshot).and(self.remove_tree(tree)).and(tried)
    }

    /// Mounts it if need be. `work` gets its dataset's name, and its newest snapshot's.
    fn with_tree<T>(
        &self,
        instance: InstanceId,
        verb: &str,
        work: impl FnOnce(&Mounted, [&str; 2]) -> io::Result<T>,
    ) -> Result<T> {
        let (pool, key) = (&self.pool, Key::Tree(instance));
        let done = pool.index.hold([Thing::Dataset(key), Thing::Newest(key)]);
        let done = done.and_then(|(_hold, [name, newest])| {
            let known = locked(&self.mounted).get(&instance).cloned();
            let mounted = match known {
                Some(mounted) => mounted,
                None => {
                    pool.index
                        .lock()
                        .lineage
                        .dataset_mut(key)
                        .into_iter()
                        .for_each(|it| it.is_flat = false);
                    let gauge =
                        Gauge::of(&pool.home.helpers, &name, pool.mounts.mount(key, &name)?)?;
                    let mounted = Arc::new(Mounted { gauge, baseline: Mutex::default() });
                    locked(&self.mounted).entry(instance).or_insert(mounted).clone()
                }
            };
            work(&mounted, [&name, &newest])
        });
        self.explain(done.doing(|| format!("{verb} the tree {instance}")))
    }

    fn explain<T>(&self, result: Result<T>) -> Result<T> {
        explain_full(result, || {
            let dataset = &self.pool.home.dataset;
            format!(
                "{dataset} is full; remove sandboxes, or free space in its pool, or raise its quota"
            )
        })
    }

    fn import_cached(
        &self,
        digest: Digest,
        to: SnapshotId,
        progress: &Progress,
        fill: Fill,
    ) -> Result<()> {
        let fill = |root: &Path| fill(root, &Meter::new(progress, &|| Ok(())));
        let imported = self.explain(self.bases.snapshot(&*self.pool, digest, to, &fill));
        if matches!(imported, Err(Error::NoSpace(_))) {
            // The cache may hold the space, and a user has no way to empty it.
            self.bases.trim(&*self.pool, 0)?;
        }
        imported
    }

    fn compare<T: Default>(
        &self,
        old: SnapshotId,
        new: SnapshotId,
        question: impl FnOnce(&mut Comparison) -> io::Result<T>,
    ) -> Result<T> {
        let held = self.pool.index.hold([old, new].map(Thing::Snapshot));
        held.and_then(|(_hold, [old, new])| {
            diff::compare(&self.pool.home.helpers, &old, &new, question)
        })
        .doing(|| format!("compare snapshot {old} with {new}"))
    }
}

impl Filesystem for Zfs {
    fn import(
        &self,
        tenant: &Tenant,
        source: &Path,
        to: SnapshotId,
        progress: &Progress,
    ) -> Result<Digest> {
        let ours = [&*self.state_dir, &self.pool.mounts.bases()];
        import::from_path(tenant, source, &ours, |digest, fill| {
            self.import_cached(digest, to, progress, fill)
        })
    }

    fn import_layers(
        &self,
        tenant: &Tenant,
        identity: &str,
        to: SnapshotId,
        progress: &Progress,
        fill: &dyn Fn(&Stack) -> Result<()>,
    ) -> Result<()> {
        import::from_layers(tenant, identity, fill, |digest, fill| {
            self.import_cached(digest, to, progress, fill)
        })
    }

    fn derive(
        &self,
        digest: Digest,
        to: SnapshotId,
        fill: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        self.import_cached(digest, to, &Progress::default(), &|folder, _| fill(folder))
    }

    fn furnish(
        &self,
        tree: InstanceId,
        progress: &Progress,
        work: &mut dyn FnMut(&Furnisher) -> Result<()>,
    ) -> Result<()> {
        let (root, meter) = (self.tree(tree)?.path, Meter::new(progress, &|| Ok(())));
        self.explain(work(&Furnisher::new(&root, &self.state_dir, &meter)?))
    }

    fn clone_tree(&self, from: SnapshotId, to: InstanceId) -> Result<Tree> {
        let (pool, key) = (&self.pool, Key::Tree(to));
        // It is listed first, so that its origin cannot be collected meanwhile.
        let held = pool.index.hold_and([Thing::Snapshot(from)], |state| {
            state.lineage.add(key, Dataset::cloned_from(Some(from)));
            Some(key)
        });
        let cloned = held.and_then(|(_hold, [origin])| {
            let name = pool.index.lock().name(key);
            pool.home.helpers.run(Request::Clone { name, origin })
        });
        let started =
            self.explain(cloned.doing(|| format!("clone snapshot {from}"))).and_then(|()| {
                self.with_tree(to, "mount", |tree, _| {
                    // Without a baseline, the witness only takes longer.
                    *locked(&tree.baseline) = tree.gauge.commit().ok().flatten();
                    Ok(())
                })
            });
        started.and_then(|()| self.tree(to)).inspect_err(|_| _ = self.remove_tree(to))
    }

    fn tree(&self, instance: InstanceId) -> Result<Tree> {
        self.with_tree(instance, "find", |tree, _| {
            Ok(Tree { path: tree.gauge.files().into(), volume: 0 })
        })
    }

    fn limit(&self, tree: InstanceId, sandbox: SandboxId, bytes: u64) -> Result<()> {
        self.explain(
            self.pool.limit(Key::Tree(tree), sandbox, bytes).doing(|| "set the disk quota".into()),
        )
    }

    fn start_reclaiming(&self) -> Result<()> {
        Ok(())
    }

    fn flush(&self, instance: InstanceId) -> Result<()> {
        self.with_tree(instance, "flush", |tree, _| {
            let counts = tree.gauge.read().zip(*locked(&tree.baseline));
            match counts.is_some_and(|(now, then)| now.bytes > then.bytes + FLUSH_ABOVE_BYTES) {
                true => self.pool.home.helpers.run(Request::Sync),
                false => Ok(()),
            }
        })
    }

    fn snapshot(&self, instance: InstanceId, to: SnapshotId) -> Result<Mark> {
        self.with_tree(instance, "snapshot", |tree, [name, _]| {
            let (key, mut baseline) = (Key::Tree(instance), locked(&tree.baseline));
            let take = || {
                let counts = tree.gauge.commit()?;
                self.pool.take_snapshot(key, name, to).map(|()| counts)
            };
            *baseline = match take() {
                Err(cause) if is_out_of_space(&cause) => self.pool.with_room(key, take)?,
                other => other?,
            };
            self.pool.created(&format!("{name}@{to}"))
        })
    }

    fn read(&self, snapshot: SnapshotId) -> Result<Opened<'_>> {
        let opened =
            self.pool.index.hold([Thing::Snapshot(snapshot)]).and_then(|(hold, [name])| {
                let view = View::mount(&name)?;
                Ok(Opened { root: view.open_root()?, _hold: Box::new((view, hold)) })
            });
        opened.doing(|| format!("open snapshot {snapshot}"))
    }

    fn mark(&self, snapshot: SnapshotId) -> Result<Mark> {
        let held = self.pool.index.hold([Thing::Snapshot(snapshot)]);
        held.and_then(|(_hold, [name])| self.pool.created(&name))
            .doing(|| format!("find snapshot {snapshot}"))
    }

    fn moved_since(&self, instance: InstanceId, mark: Mark) -> Result<bool> {
        self.with_tree(instance, "inspect", |tree, names @ [_, newest]| {
            let (helpers, mut baseline) = (&self.pool.home.helpers, locked(&tree.baseline));
            Ok(self.pool.created(newest)? > mark
                || self.witness.has_moved(helpers, (&tree.gauge, &mut baseline), names)?)
        })
    }

    fn differs(&self, old: SnapshotId, new: SnapshotId) -> Result<bool> {
        self.compare(old, new, diff::differs)
    }

    fn diff(&self, old: SnapshotId, new: SnapshotId) -> Result<Diff> {
        self.compare(old, new, diff::list)
    }

    fn disturbed(
        &self,
        old: SnapshotId,
        new: SnapshotId,
        held: &[HeldFile],
    ) -> Result<Option<Vec<u8>>> {
        self.compare(old, new, |pair| diff::disturbed(pair, held))
    }

    fn touched(&self, old: SnapshotId, new: SnapshotId, held: &[HeldFile]) -> Result<bool> {
        self.compare(old, new, |pair| diff::touched(pair, held))
    }

    fn remove_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        self.pool.index.change(|state| state.lineage.doom(snapshot));
        Ok(())
    }

    fn remove_tree(&self, instance: InstanceId) -> Result<()> {
        let key = Key::Tree(instance);
        let _claim = self.pool.index.claim_when_idle(key);
        locked(&self.mounted).remove(&instance);
        self.pool.mounts.unmount(key)?;
        self.pool.retire(key);
        Ok(())
    }

    fn snapshots(&self) -> Result<Vec<SnapshotId>> {
        Ok(self.pool.index.lock().lineage.snapshots().collect())
    }

    fn trees(&self) -> Result<Vec<InstanceId>> {
        let state = self.pool.index.lock();
        let trees = state.lineage.datasets().filter_map(|(key, dataset)| match key {
            Key::Tree(instance) if !dataset.is_retired => Some(instance),
            _ => None,
        });
        Ok(trees.collect())
    }

    fn keep_headroom(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Zfs {
    fn drop(&mut self) {
        self.pool.index.change(|_| self.pool.is_closed.store(true, Relaxed));
        let _ = self.collector.take().map(JoinHandle::join);
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
