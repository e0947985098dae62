//! Blanks: images of guests that have booted and loaded the probes, and have not touched their disks.
//! One is made for each tenant and shape, so that no other microVM has to boot.

use std::{
    cmp::Reverse,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::PoisonError,
    time::SystemTime,
};

use turnpoint_filesystem::disk;
use turnpoint_model::Digest;
use turnpoint_wire::machine::Source;

use super::{Equipment, MicroVms, Shape, fit, initramfs, mapped, memory::Stored};
use crate::{
    Context, Plan, Result, Runtime, random,
    state_dir::{GUESTS, remove},
    store::NewParts,
};

/// A root on tmpfs may take only half of the free memory, which in a small guest is less than its agent.
const ARGUMENTS: &str = "console=ttyS0 quiet reboot=k panic=-1 oops=panic swiotlb=noforce \
                         rootfstype=ramfs i8042.noaux i8042.nomux i8042.dumbkbd cryptomgr.notests";

/// Each takes about 250 MB of disk. Those that were used last are kept.
const MOST_KEPT: usize = 16;

impl MicroVms {
    pub(super) fn blank(&self, plan: &Plan, equipment: &Equipment) -> Result<Stored> {
        if let Some(blank) = self.known_blank(plan, equipment) {
            return Ok(blank);
        }
        let _alone = self.booting.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = self.blank_folder(plan, equipment);
        if self.known_blank(plan, equipment).is_none() {
            for stale in stale(&self.store.state.path().join(GUESTS), &stamp(equipment)) {
                Stored::copy_at(stale.clone())
                    .into_iter()
                    .for_each(|it| self.mapped.let_go(it.digest));
                remove(&stale)?;
            }
            let plan = Plan { instance: random().into(), ..plan.clone() };
            let made = self.boot(&plan, equipment, &folder);
            made.and(self.discard(plan.instance))?;
        }
        Stored::copy_at(folder).context("find the blank microVM")
    }

    /// This counts as a use.
    pub(super) fn known_blank(&self, plan: &Plan, equipment: &Equipment) -> Option<Stored> {
        let blank = Stored::copy_at(self.blank_folder(plan, equipment)).ok()?;
        let _ = File::open(&blank.folder).and_then(|it| it.set_modified(SystemTime::now()));
        Some(blank)
    }

    fn blank_folder(&self, plan: &Plan, equipment: &Equipment) -> PathBuf {
        let kind = Digest::of(format!("{:?} {:?}", plan.tenant, Shape::of(&plan.spec)).as_bytes());
        self.store.state.path().join(GUESTS).join(format!(
            "{}-{:.16}",
            stamp(equipment),
            kind.to_string()
        ))
    }

    fn boot(&self, plan: &Plan, equipment: &Equipment, to: &Path) -> Result<()> {
        let (directory, shape) = (self.store.state.instance(plan.instance), Shape::of(&plan.spec));
        let made = fs::create_dir(&directory)
            .and_then(|()| fs::write(directory.join(fit::NAME), equipment.fit.encode()));
        made.context("make a folder for the instance")?;
        let (disk, initramfs) = (directory.join(disk::NAME), directory.join("initramfs"));
        disk::make_blank(&disk, shape.disk_bytes)?;
        let (kernel, modules) = equipment.kernel()?;
        let agent = initramfs::write(&initramfs, modules.as_deref())
            .context("write the guest's initramfs")?;
        let source = Source::Boot {
            kernel,
            initramfs,
            arguments: format!("{ARGUMENTS} {agent}"),
            processors: shape.processors,
        };
        self.start_shim(plan, self.describe(plan, equipment, disk, source))?;

        let booted = self.attach(plan)?;
        booted.set_clock_and_seed()?;
        let mut parts = NewParts::new(&self.store);
        let dump = booted.machine.pause_and_dump()?;
        let (image, _) =
            booted.machine.store(&dump, &self.store, &plan.tenant, &parts.image(None)?)?;
        Stored { folder: self.store.images.folder(image.id), digest: image.digest }.copy_to(to)
    }
}

fn stamp(equipment: &Equipment) -> String {
    format!("{:.16}", equipment.stamp.to_string())
}

/// Those with another stamp, and as many more as makes room for one.
fn stale(guests: &Path, stamp: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(guests).into_iter().flatten().flatten();
    let (mut current, others): (Vec<_>, Vec<_>) = entries
        .filter(|it| it.file_name() != mapped::FOLDER)
        .partition(|it| it.file_name().as_encoded_bytes().starts_with(stamp.as_bytes()));
    current.sort_by_cached_key(|it| Reverse(it.metadata().and_then(|it| it.modified()).ok()));
    others.iter().chain(current.iter().skip(MOST_KEPT - 1)).map(|it| it.path()).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn blanks_of_another_release_go_and_so_do_those_longest_unused() {
        let guests = tempfile::tempdir().unwrap();
        let current = (0..=MOST_KEPT).map(|age| format!("new-{age}"));
        for (age, name) in current.chain(["old-0", mapped::FOLDER].map(String::from)).enumerate() {
            let (folder, used) =
                (guests.path().join(name), SystemTime::now() - Duration::from_hours(age as u64));
            fs::create_dir(&folder).and_then(|()| File::open(&folder)?.set_modified(used)).unwrap();
        }
        assert_eq!(
            stale(guests.path(), "new"),
            ["old-0", "new-15", "new-16"].map(|it| guests.path().join(it))
        );
    }
}
