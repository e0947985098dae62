//! Starts a shim on a clone of a checkpoint's disk, and wakes its guest.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use turnpoint_chunks::Error as Unreadable;
use turnpoint_filesystem::disk;
use turnpoint_model::SavedState;
use turnpoint_wire::{
    machine::{Launch, Source},
    shim::Step,
};

use super::{
    Equipment, MicroVms, Shape,
    cut::MicroVm,
    fit::{self, Fit},
    machine::{BASE, Machine},
    mapped::Kin,
    memory::{MEMORY, STATE, Stored},
};
use crate::{
    Context, Error, Plan, Result, Shim,
    guest::orders::{Order, Setup},
    ledger, random,
    shim::{Dialogue, MACHINE_SHIM_VERB},
    state_dir::remove,
};

/// A guest has at least this long for what it must do, if it is to be of any use.
const LEAST_PATIENCE: Duration = Duration::from_secs(300);
/// The clock is set again if the guest took longer than this to hear of the time.
const CLOCK_SLACK: Duration = Duration::from_millis(100);

impl MicroVms {
    /// The guest is left paused.
    pub(super) fn spawn(&self, plan: &Plan, from: &SavedState) -> Result<()> {
        self.store.check_snapshot(from.snapshot)?;
        let (equipment, images) = (self.equipment()?, &self.store.images);
        let ledger = ledger::load(from, &self.store.blobs(plan.sandbox))?;
        let directory = self.store.state.instance(plan.instance);
        let note = |fit: &Fit| {
            fs::write(directory.join(fit::NAME), fit.encode())
                .context("make a folder for the instance")
        };
        fs::create_dir(&directory).context("make a folder for the instance")?;
        note(&equipment.fit)?;
        let bytes = Shape::of(&plan.spec).memory_bytes;
        let source = match from.image {
            Some(image) => {
                let stored = Stored { folder: images.folder(image.id), digest: image.digest };
                let fit =
                    images.blame(image.id, stored.open().and_then(|mut it| it.whole(fit::NAME)))?;
                note(&Fit::decode(&fit)?.restored_on(&equipment.fit)?)?;
                let blank = self.known_blank(plan, &equipment);
                let kin = blank.as_ref().map_or(Kin::None, Kin::Like);
                images.blame(image.id, self.unpack(&stored, bytes, &directory, kin))?;
                stored
            }
            None => self.unpack_blank(plan, &equipment, &directory)?,
        };
        source.copy_to(&directory.join(BASE))?;
        let disk = self.store.files.clone_tree(from.snapshot, plan.instance)?.path.join(disk::NAME);
        // An import could have a link there, to one of this host's files.
        if !disk.symlink_metadata().context("find the microVM's disk")?.is_file() {
            return Err(Error::Corrupt("the microVM's disk is not a file".into()));
        }
        let source =
            Source::Snapshot { state: directory.join(STATE), memory: directory.join(MEMORY) };
        let launch = self.describe(plan, &equipment, disk, source);
        self.start_shim(plan, Launch { ledger, has_processes: from.image.is_some(), ..launch })
    }

    /// One that is damaged is made anew.
    fn unpack_blank(&self, plan: &Plan, equipment: &Equipment, directory: &Path) -> Result<Stored> {
        let attempt = || {
            remove(&directory.join(MEMORY))?;
            let blank = self.blank(plan, equipment)?;
            match self.unpack(&blank, Shape::of(&plan.spec).memory_bytes, directory, Kin::IsBlank) {
                Ok(()) => Ok(blank),
                Err(Unreadable::Io(cause)) => Err(cause).context("unpack the blank microVM"),
                Err(error) => remove(&blank.folder)
                    .and(Err(Error::Corrupt(format!("the blank microVM {error}")))),
            }
        };
        match attempt() {
            Err(Error::Corrupt(_)) => attempt(),
            other => other,
        }
    }

    fn unpack(
        &self,
        stored: &Stored,
        bytes: u64,
        to: &Path,
        kin: Kin,
    ) -> std::result::Result<(), Unreadable> {
        let mut image = stored.open()?;
        fs::write(to.join(STATE), image.whole(STATE)?)?;
        self.mapped.link((stored.digest, &mut image), bytes, &to.join(MEMORY), kin)
    }

    /// With no jobs.
    pub(super) fn describe(
        &self,
        plan: &Plan,
        equipment: &Equipment,
        disk: PathBuf,
        source: Source,
    ) -> Launch {
        Launch {
            directory: self.store.state.instance(plan.instance),
            cgroup: self.cgroup.child(plan.instance).name().into(),
            firecracker: equipment.firecracker.clone(),
            jailer: equipment.jailer.clone(),
            user: plan.spec.id_base,
            cpus: plan.spec.limits.cpus,
            memory_bytes: Shape::of(&plan.spec).memory_bytes,
            disk,
            source,
            ledger: Default::default(),
            has_processes: false,
            network: plan.network(&self.resolvers),
            deadline_ms: self.options.deadline.as_millis() as u64,
        }
    }

    pub(super) fn start_shim(&self, plan: &Plan, launch: Launch) -> Result<()> {
        let directory = self.store.state.instance(plan.instance);
        Dialogue::spawn(MACHINE_SHIM_VERB, &directory, &launch.cgroup, &launch)?.launched()
    }

    /// Finds a running instance. Its guest has kept track of it meanwhile.
    pub(super) fn attach(&self, plan: &Plan) -> Result<MicroVm> {
        let directory = self.store.state.instance(plan.instance);
        let shim = Shim::in_directory(&directory)?;
        let pid = shim.pid()?;
        Ok(MicroVm {
            plan: plan.clone(),
            store: self.store.clone(),
            machine: Arc::new(Machine::new(pid, directory, Shape::of(&plan.spec).memory_bytes)?),
            shim,
            pid,
            cgroup: self.cgroup.child(plan.instance).path().into(),
            ignored: plan.ignored()?,
            deadline: self.options.deadline,
            comparison: None,
            line: Default::default(),
        })
    }
}

impl MicroVm {
    /// Lets an instance that has been spawned run.
    pub(super) fn start(mut self, from: &SavedState) -> Result<Self> {
        let mut held = self.wake(from)?;
        if from.fingerprints.is_some() {
            // A lost fingerprint is no reason to refuse a restore.
            let (start, restored) = (Instant::now(), self.fingerprint());
            let compared =
                restored.and_then(|it| self.auditor().audit_restore(from, &it.fingerprint, start));
            self.comparison = compared.unwrap_or_else(|error| {
                tracing::warn!(sandbox = %self.plan.sandbox, %error, "a restore was not audited");
                None
            });
        }
        self.machine
            .insist::<()>(Order::Thaw(from.into()), self.patience())
            .map_err(|error| self.machine.explain(error))?;
        match held.ask(&Step::Thaw) {
            // Commands wait until init has answered.
            Ok(_) | Err(Error::Silent) => Ok(self),
            Err(error) => Err(self.machine.explain(error)),
        }
    }

    /// Its survivors stay frozen, and no command starts, while the dialogue lasts.
    pub(super) fn wake(&self, from: &SavedState) -> Result<Dialogue> {
        let held = self.shim.freeze()?;
        self.machine.set_paused(false)?;
        self.set_clock_and_seed()?;
        if from.image.is_none() {
            let spec = &self.plan.spec;
            let setup = Setup {
                hostname: spec.hostname.clone(),
                id_base: spec.id_base,
                pids: spec.limits.pids,
                disk_bytes: spec.limits.disk_bytes,
                has_network: spec.network.is_some(),
                ignored: spec.ignored.clone(),
                snapshot: from.snapshot,
            };
            let started = self.machine.ask::<()>(Order::Start(setup), self.patience());
            started.map_err(|error| self.machine.explain(error))?;
        }
        Ok(held)
    }

    pub(super) fn set_clock_and_seed(&self) -> Result<()> {
        let tell = || {
            let (start, unix_ns) =
                (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
            let told =
                self.machine.insist::<()>(Order::Wake { unix_ns, seed: random() }, self.patience());
            told.map(|()| start.elapsed()).map_err(|error| self.machine.explain(error))
        };
        if tell()? > CLOCK_SLACK { tell().map(drop) } else { Ok(()) }
    }

    pub(super) fn patience(&self) -> Duration {
        self.deadline.max(LEAST_PATIENCE)
    }
}
