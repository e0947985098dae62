//! Blanks: images of guests that have booted and loaded the probes, and have not touched their disks.
//! One is made for each tenant and shape, so that no other microVM has to boot.

use std::{fs, path::Path, sync::PoisonError};

use turnpoint_filesystem::disk;
use turnpoint_model::Digest;
use turnpoint_wire::machine::Source;

use super::{
    Equipment, MicroVms, Shape, fit, initramfs,
    memory::{self, Stored},
};
use crate::{
    Context, Plan, Result, Runtime, random,
    state_dir::{GUESTS, remove},
    store::NewParts,
};

const ARGUMENTS: &str = "console=ttyS0 quiet reboot=k panic=-1 oops=panic swiotlb=noforce \
                         i8042.noaux i8042.nomux i8042.dumbkbd cryptomgr.notests";

impl MicroVms {
    pub(super) fn blank(&self, plan: &Plan, equipment: &Equipment) -> Result<Stored> {
        let (guests, stamp) = (self.store.state.path().join(GUESTS), equipment.stamp.to_string());
        let kind = Digest::of(format!("{:?} {:?}", plan.tenant, Shape::of(&plan.spec)).as_bytes());
        let folder = guests.join(format!("{stamp:.16}-{:.16}", kind.to_string()));
        if let Ok(blank) = Stored::copy_at(folder.clone()) {
            return Ok(blank);
        }
        let _alone = self.booting.lock().unwrap_or_else(PoisonError::into_inner);
        if Stored::copy_at(folder.clone()).is_err() {
            for entry in fs::read_dir(&guests).context("list the blank microVMs")?.flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if name != memory::FOLDER && !name.starts_with(&stamp[..16]) {
                    remove(&entry.path())?;
                }
            }
            let plan = Plan { instance: random().into(), ..plan.clone() };
            let made = self.boot(&plan, equipment, &folder);
            made.and(self.discard(plan.instance))?;
        }
        Stored::copy_at(folder).context("find the blank microVM")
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
