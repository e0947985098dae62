//! Starts a shim on a clone of a checkpoint, and begins to track its container.

use std::{
    fs,
    panic::resume_unwind,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    thread::{self, ScopedJoinHandle},
    time::Instant,
};

use turnpoint_inspector::{Target, Tracker};
use turnpoint_model::{Berth, Comparison, Image, SavedState};
use turnpoint_wire::shim::{INIT_NAME, Launch, Ledger, Paged, Prelude, Request, Share, Step};

use super::{Container, Containers, Tracking, audit::Sampling, notes::Notes};
use crate::{
    Context, Error, Plan, Result, Runtime, Shim, auditor, berth_of, ledger,
    shim::{Dialogue, SHIM_VERB},
    weighing::Since,
};

/// What an instance is spawned for.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// It may run before its memory is whole.
    Lazy,
    Whole,
    Standby,
}

impl Containers {
    /// Lets an instance that has been spawned run. Unless it `is_new`, its clocks are ahead of its
    /// image, so a timer that runs out at the thaw is a change.
    pub(super) fn start(
        &self,
        mut container: Container,
        from: &SavedState,
        is_new: bool,
    ) -> Result<Container> {
        let plan = container.plan.clone();
        let directory = self.store.state.instance(plan.instance);
        if let Some(bytes) = plan.spec.limits.disk_bytes {
            // Only now, since a restore makes files, and must work though the quota is spent.
            self.store.files.limit(plan.instance, plan.sandbox, bytes)?;
        }
        let notes = from.image.map(|_| Notes::read(&directory));
        let mut sampling = Sampling::new(self.audit_share);
        let is_audited = sampling.is_drawn || from.fingerprints.is_some();
        // A fresh init runs nothing, so only a restored container has to be frozen to be tracked.
        let must_freeze = notes.is_some() || is_audited;
        let mut frozen = must_freeze.then(|| container.shim.freeze()).transpose()?;
        let mut tracking = container.tracking.lock().unwrap_or_else(PoisonError::into_inner);
        let mut findings = tracking.tracker.inspect().context("inspect the sandbox")?;
        let start = Instant::now();
        let fingerprint = match &mut frozen {
            Some(frozen) if is_audited => container.fingerprint(frozen)?.ok(),
            _ => None,
        };
        let fresh = Notes { pristine: findings.inherited(), waits: None };
        let notes = notes.map_or_else(|| fresh.write(&directory).map(|()| fresh), Ok)?;
        findings.waits = notes.waits;
        tracking.tracker.reset(&mut findings, is_new).context("track the sandbox")?;
        if let Some(mut frozen) = frozen {
            frozen.ask(&Step::Thaw)?;
            tracking.tracker.settle(is_new);
            sampling.undisturbed = from.fingerprints.map(|_| container.glance());
        }
        // A lost fingerprint is no reason to refuse a restore.
        let compared = fingerprint.as_ref().and_then(|restored| {
            container.auditor().audit_restore(from, restored, start).unwrap_or_else(|error| {
                tracing::warn!(sandbox = %plan.sandbox, %error, "a restore was not audited");
                None
            })
        });
        sampling.next(|| Some((fingerprint?, container.glance())));
        (tracking.since, tracking.sampling) =
            (Some(Since::saved(from, &*self.store.files)?), sampling);
        drop(tracking);
        (container.pristine, container.comparison) = (notes.pristine, compared);
        container.shim.dial()?.ask(&Request::Relaunch)?;
        Ok(container)
    }

    /// The copy is killed while it is still frozen.
    pub(super) fn rehearse(&self, plan: &Plan, from: &SavedState) -> Result<Comparison> {
        self.spawn(plan, from, self.usual_pace())?;
        let container = self.attach(plan)?;
        let mut frozen = container.shim.freeze()?;
        let (start, restored) = (Instant::now(), container.fingerprint(&mut frozen));
        self.cgroup.child(plan.instance).remove()?;
        let compared =
            container.auditor().audit_restore(from, &restored?.map_err(Error::Shim)?, start)?;
        auditor::required(compared)
    }

    /// With an image, the container is left frozen.
    pub(super) fn spawn(&self, plan: &Plan, from: &SavedState, pace: Pace) -> Result<()> {
        let (state, files) = (&self.store.state, &self.store.files);
        self.store.check_snapshot(from.snapshot)?;
        let berth = berth_of(&plan.spec);
        if plan.spec.berth.is_some() && berth.is_none() {
            return Err(Error::Unfit(
                "it runs only as a container of containerd's; start that".into(),
            ));
        }
        let ledger = ledger::load(from, &self.store.blobs(plan.sandbox))?;
        let directory = state.instance(plan.instance);
        fs::create_dir(&directory).context("make a folder for the instance")?;
        let prelude = Prelude {
            cgroup: self.cgroup.child(plan.instance).name().into(),
            criu: self.criu.path().to_owned(),
            restores: from.image.is_some(),
        };
        let (images, mut shim, mut unpacked, mut is_lazy) = (&self.store.images, None, None, false);
        // The shim loads, the clone waits for the disk, and the image is unpacked, all at once.
        let ordered = thread::scope(|scope| {
            let cloning = scope.spawn(|| files.clone_tree(from.snapshot, plan.instance));
            let shim =
                shim.insert(Dialogue::spawn(SHIM_VERB, &directory, &prelude.cgroup, &prelude)?);
            let (mut paging, mut stored, mut path) = (None, None, None);
            if let Some(image) = from.image {
                let lazily = pace == Pace::Lazy && self.has_room_for_copies(plan, image);
                let copy = unpacked.insert(images.unpack(image, &directory, lazily)?);
                (stored, path) = (copy.stored.take(), Some(copy.path.clone()));
                let to = copy.pages_follow.then(|| copy.path.clone());
                paging = to.map(|to| scope.spawn(move || images.unpack_pages(image, &to)));
                // A process image fits only the very init that it was dumped from.
                share_init(&copy.path, &directory)?;
                Notes::read(&copy.path).write(&directory)?;
            } else {
                let init = fs::write(directory.join(INIT_NAME), turnpoint_shim::INIT);
                init.context("write the sandbox's init")?;
            }
            is_lazy = stored.is_some();
            let launch = self.describe(plan, berth, join(cloning)?.path, ledger);
            let launch = Launch { is_standby: pace == Pace::Standby, ..launch };
            // A shim that has failed has left its reason to be read.
            let _ =
                shim.say(&Launch { image: path, stored, pages_follow: paging.is_some(), ..launch });
            if let Some(paging) = paging {
                join(paging)?;
                let _ = shim.say(&Paged);
            }
            Ok::<_, Error>(())
        });
        // Even after a failure here, `unpacked` must outlast the shim's use of its path, which could
        // otherwise come to lead to another image.
        let answered = shim.map_or(Ok(()), Dialogue::launched);
        let spawned = ordered.map(|()| answered)?;
        if let (Err(error), true) = (&spawned, is_lazy) {
            tracing::warn!(sandbox = %plan.sandbox, %error, "a lazy restore is tried again, eagerly");
            return self.discard(plan.instance).and_then(|()| self.spawn(plan, from, Pace::Whole));
        }
        spawned.and_then(|()| unpacked.map_or(Ok(()), |it| it.finish()))
    }

    /// With no image.
    fn describe(&self, plan: &Plan, berth: Option<Berth>, tree: PathBuf, ledger: Ledger) -> Launch {
        let (limits, shares) = (plan.spec.limits, plan.spec.shares.iter().cloned());
        let mut network = plan.network(&self.resolvers);
        if let (Some(network), Some(berth)) = (&mut network, berth) {
            (network.pod, network.resolvers) = (Some(berth.network), berth.resolvers);
        }
        Launch {
            directory: self.store.state.instance(plan.instance),
            tree,
            hostname: plan.spec.hostname.clone(),
            id_base: plan.spec.id_base,
            cpus: limits.cpus,
            memory_bytes: limits.memory_bytes,
            pids: limits.pids,
            image: None,
            stored: None,
            pages_follow: false,
            is_standby: false,
            ledger,
            network,
            keeps_ids: plan.spec.keeps_ids,
            shares: shares
                .map(|it| Share { host: it.host, path: it.path, read_only: it.read_only })
                .collect(),
            owner: (plan.spec.owner.user, plan.spec.owner.group),
        }
    }

    /// A child that is forked during a lazy restore gets its own copy of the missing pages.
    fn has_room_for_copies(&self, plan: &Plan, image: Image) -> bool {
        const COPIES: u64 = 4;
        let fits = |limit| self.store.images.bytes(image).is_ok_and(|it| it <= limit / COPIES);
        plan.spec.limits.memory_bytes.is_none_or(fits)
    }

    /// Finds a running instance. All that it has done so far is unseen.
    pub(super) fn attach(&self, plan: &Plan) -> Result<Container> {
        let directory = self.store.state.instance(plan.instance);
        let shim = Shim::in_directory(&directory)?;
        let init_pid = shim.pid()?;
        let cgroup = self.cgroup.child(plan.instance);
        let (cgroup, restartable) = (cgroup.saved(), Some(cgroup.restartable().path().into()));
        let volume = self.store.files.tree(plan.instance)?.volume;
        let shares = plan.spec.shares.clone();
        let target = Target { cgroup: cgroup.clone(), restartable, volume, init_pid, shares };
        let sampling = Sampling::new(self.audit_share);
        let tracker = Tracker::new(&self.inspector, target).context("track the sandbox")?;
        Ok(Container {
            plan: plan.clone(),
            store: self.store.clone(),
            shim,
            init_pid,
            cgroup,
            ignored: plan.ignored()?,
            comparison: None,
            pristine: Notes::read(&directory).pristine,
            soft_dirty: self.soft_dirty,
            dumps_to_disk: self.soft_dirty.into(),
            tracking: Mutex::new(Tracking {
                tracker,
                since: None,
                sampling,
                line: Default::default(),
                marked_since: None,
            }),
        })
    }
}

pub fn share_init(from: &Path, to: &Path) -> Result<()> {
    let (from, to) = (from.join(INIT_NAME), to.join(INIT_NAME));
    fs::hard_link(&from, &to)
        .or_else(|_| fs::copy(&from, &to).map(drop))
        .context("copy the sandbox's init")
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
