//! A microVM's disk: a sparse file, alone in its tree on the host, that holds a btrfs pool with one
//! tree of its own.
//!
//! The host mounts a disk only before any sandbox has run on it. After that it is untrusted.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    panic::resume_unwind,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    thread,
};

use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use turnpoint_model::InstanceId;

use super::{
    pool::{LoopDevice, Pool, PoolOptions, mkfs},
    subvolume::Subvolume,
};
use crate::{
    Furnisher, Progress, Result,
    context::Context,
    folders::{POOL, TREES},
    import::{self, Meter},
    sys,
};

pub const NAME: &str = "disk";

/// Copies of one disk have the same id, and the kernel would take them for one filesystem.
static ONE_COPY_AT_A_TIME: Mutex<()> = Mutex::new(());

/// The one that is on every disk.
pub fn tree() -> InstanceId {
    [0; 12].into()
}

/// Makes one in `folder`, with a copy of an imported tree.
pub fn make(
    folder: &Path,
    bytes: u64,
    source: &Path,
    keep_headroom: &(dyn Fn() -> Result<()> + Sync),
) -> Result<()> {
    let path = folder.join(NAME);
    make_blank(&path, bytes)?;
    mkfs(&path).on("format", &path)?;
    while_mounted(folder, || {
        Pool::open(folder, PoolOptions::default())?;
        let root = Subvolume::create(tree_in(folder))?;
        import::again(source, &root.path, &Meter::new(&Progress::default(), keep_headroom))
    })
}

/// Whichever user Firecracker runs as may open it. The folders above it are root's alone.
pub fn make_blank(path: &Path, bytes: u64) -> Result<()> {
    let made = File::create_new(path).and_then(|file| file.set_len(bytes));
    made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o666))).on("create", path)
}

/// Lets `work` add to the tree on the disk in `folder`.
pub fn furnish(
    folder: &Path,
    state_dir: &Path,
    progress: &Progress,
    work: impl FnOnce(&Furnisher) -> Result<()> + Send,
) -> Result<()> {
    let _alone = ONE_COPY_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    while_mounted(folder, || {
        work(&Furnisher::new(&tree_in(folder), state_dir, &Meter::new(progress, &|| Ok(())))?)
    })
}

/// In the guest, where it is mounted at that path.
pub fn set_frozen(mounted: &Path, is_frozen: bool) -> Result<()> {
    let set = File::open(mounted).and_then(|root| sys::btrfs::set_frozen(&root, is_frozen));
    set.on(if is_frozen { "freeze" } else { "thaw" }, mounted)
}

fn tree_in(mounted: &Path) -> PathBuf {
    mounted.join(POOL).join(TREES).join(tree().to_string())
}

/// The disk covers its own folder, for one thread. So the mount and the loop device go however the
/// process ends.
fn while_mounted(folder: &Path, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let path = folder.join(NAME);
    let mounted = || {
        let device = LoopDevice::find_or_attach(&path)?;
        sys::unshare_mounts().on("mount", &path)?;
        let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        mount_change("/", one_way).on("mount", &path)?;
        mount(&device.path, folder, "btrfs", MountFlags::NOATIME, c"nodiscard")
            .on("mount", &path)?;
        let synced = || File::open(folder).and_then(|root| Ok(rustix::fs::syncfs(root)?));
        let done = work().and_then(|()| synced().on("flush", &path));
        let unmounted = unmount(folder, UnmountFlags::DETACH).on("unmount", &path);
        // Before Linux 6.7 it would refuse an older copy of the same disk.
        let _ = sys::btrfs::forget_device(device.path.as_os_str());
        done.and(unmounted)
    };
    thread::scope(|scope| scope.spawn(mounted).join()).unwrap_or_else(|panic| resume_unwind(panic))
}
