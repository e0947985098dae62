//! Gives the image exactly one loop device. Through two, the kernel would mount it as two
//! filesystems, each overwriting the other.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use crate::{
    Result,
    context::{Context, shown},
    sys::loop_device as sys,
};

const ATTEMPTS: u32 = 500;
const RETRY_AFTER: Duration = Duration::from_millis(10);
const ZFS_MAGIC: u32 = 0x2fc1_2fc1;

/// Stays bound to its image at least as long as this is open.
pub struct LoopDevice {
    pub path: PathBuf,
    pub file: File,
}

impl LoopDevice {
    /// The device that holds `image`, as one does while any sandbox has its tree mounted.
    pub fn holding(image: &Path) -> Result<Option<Self>> {
        find(image).on("look for the loop device of", image)
    }

    pub fn find_or_attach(image: &Path) -> Result<Self> {
        let action = || format!("attach {} to a loop device (that takes root)", shown(image));
        for _ in 0..ATTEMPTS {
            if let Some(device) = Self::holding(image)? {
                return Ok(device);
            }
            if let Some(device) = try_attach(image).doing(action)? {
                return Ok(device);
            }
            thread::sleep(RETRY_AFTER);
        }
        Err(io::Error::other("something else is using it; see `losetup --list`")).doing(action)
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: File::options().read(true).write(true).open(&path)?, path })
    }
}

fn find(image: &Path) -> io::Result<Option<LoopDevice>> {
    let metadata = fs::metadata(image)?;
    let ending = [image.file_name().unwrap_or_default().as_bytes(), b"\n"].concat();
    for entry in fs::read_dir("/sys/block")? {
        let entry = entry?;
        // The rest of the path depends on the mount namespace, so the inode decides.
        if !fs::read(entry.path().join("loop/backing_file"))
            .is_ok_and(|path| path.ends_with(&ending))
        {
            continue;
        }
        let path = Path::new("/dev").join(entry.file_name());
        // Read-only, since it may be another pool's.
        let file = File::open(&path);
        match file.and_then(|file| Ok((sys::backing_file(&file)?, file))) {
            Ok((backing, _held)) if backing == (metadata.dev(), metadata.ino()) => {
                return LoopDevice::open(path).map(Some);
            }
            Ok(_) => {}
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// `None` if it lost a race, for the image or for the free device.
fn try_attach(image: &Path) -> io::Result<Option<LoopDevice>> {
    let backing = File::options().read(true).write(true).open(image)?;
    // The device keeps this open file, and with it the lock, for as long as it is bound. That
    // rules out a second device even when the first is not visible here.
    match backing.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        other => other?,
    }
    // ZFS locks each page of a direct write. btrfs has locked those of its superblock already, so
    // both would wait for ever.
    let is_direct = rustix::fs::fstatfs(&backing)?.f_type as u32 != ZFS_MAGIC;
    let number = sys::next_free(&File::open("/dev/loop-control")?)?;
    let device = LoopDevice::open(format!("/dev/loop{number}").into()).and_then(|device| {
        // Direct I/O saves caching every page twice, but not every filesystem has it.
        match sys::configure(&device.file, &backing, is_direct) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                sys::configure(&device.file, &backing, false)
            }
            other => other,
        }
        .map(|()| device)
    });
    match device {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => Ok(None),
        other => other.map(Some),
    }
}
