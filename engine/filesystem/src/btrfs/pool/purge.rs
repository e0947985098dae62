//! Removes a pool, from whatever state it was left in.

use std::{fs, path::Path};

use rustix::{io::Errno, mount::UnmountFlags};

use super::{BASES, POOL, SNAPSHOTS, TREES, image, is_mount_point, loop_device::LoopDevice};
use crate::{
    Result,
    btrfs::subvolume,
    context::{Context, unless_missing},
    sys,
};

/// Removes every subvolume, and the mount, loop device, image and mount point. Succeeds if there
/// are none. A tree that is still in use keeps the loop device until it is let go.
pub fn purge(state_dir: &Path) -> Result<()> {
    let pool = state_dir.join(POOL);
    let image = state_dir.join(image::NAME);
    let has_image = image.try_exists().on("look for", &image)?;
    if !has_image {
        for directory in [BASES, SNAPSHOTS, TREES] {
            remove_subvolumes(&pool.join(directory))?;
        }
    }
    while is_mount_point(&pool) {
        match rustix::mount::unmount(&pool, UnmountFlags::empty()) {
            Err(Errno::BUSY) => rustix::mount::unmount(&pool, UnmountFlags::DETACH),
            other => other,
        }
        .on("unmount", &pool)?;
    }
    // This also detaches the copies of the mount in other namespaces.
    unless_missing(fs::remove_dir(&pool)).on("remove", &pool)?;
    if has_image && let Some(device) = LoopDevice::holding(&image)? {
        sys::loop_device::clear(&device.file).on("detach", &device.path)?;
    }
    for file in [image, state_dir.join(image::PARTIAL_NAME)] {
        unless_missing(fs::remove_file(&file)).on("remove", &file)?;
    }
    Ok(())
}

fn remove_subvolumes(directory: &Path) -> Result<()> {
    if !directory.try_exists().on("look for", directory)? {
        return Ok(());
    }
    for name in subvolume::list::<String>(directory)? {
        subvolume::destroy(&directory.join(name))?;
    }
    fs::remove_dir(directory).on("remove", directory)
}
