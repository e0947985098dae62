//! The image file that holds the pool on a host without btrfs.
//!
//! Its space is always reserved. A sparse image on a full disk would fail writes that btrfs had
//! counted on, and btrfs would answer by making the whole pool read-only.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, PoisonError},
};

use rustix::{fs::FallocateFlags, mount::MountFlags};

use super::{
    PoolOptions, available_bytes,
    growth::{self, MIN_POOL_BYTES, Usage},
    is_mount_point,
    loop_device::LoopDevice,
    make_private_directory,
};
use crate::{
    Error, Result,
    context::{Context, is_out_of_space, shown, unless_missing},
    sys,
};

pub const NAME: &str = "pool.img";
/// An image has this name until it holds a whole filesystem.
pub const PARTIAL_NAME: &str = "pool.img.partial";

pub struct Image {
    path: PathBuf,
    file: File,
    device: LoopDevice,
    options: PoolOptions,
    growing: Mutex<()>,
}

impl Image {
    /// Mounts the image, unless it is mounted there already.
    pub fn mount(path: PathBuf, at: &Path, options: PoolOptions) -> Result<Self> {
        make_private_directory(at)?;
        let file = File::options().read(true).write(true).open(&path).on("open", &path)?;
        let device = if is_mount_point(at) {
            let other = || io::Error::other("something else is mounted there; unmount it");
            LoopDevice::holding(&path)?.ok_or_else(other).on("mount the pool at", at)?
        } else {
            let device = LoopDevice::find_or_attach(&path)?;
            // A discard would punch a hole in the image.
            rustix::mount::mount(&device.path, at, "btrfs", MountFlags::NOATIME, c"nodiscard")
                .doing(|| {
                    format!(
                        "mount {} (that takes root and a kernel with btrfs; see `dmesg`)",
                        shown(&path)
                    )
                })?;
            device
        };
        Ok(Self { path, file, device, options, growing: Mutex::new(()) })
    }

    pub fn grow_if_needed(&self, pool: &File) -> Result<()> {
        let _growing = self.growing.lock().unwrap_or_else(PoisonError::into_inner);
        match self.grow(pool) {
            // The pool may still have room, and the caller finds out if it has none.
            Err(error) if is_out_of_space(&error) => Ok(()),
            other => other.on("grow the pool's image", &self.path),
        }
    }

    fn grow(&self, pool: &File) -> io::Result<()> {
        let device = sys::btrfs::first_device(pool)?;
        let metadata = self.file.metadata()?;
        // `fstrim` punches holes whatever the mount options say.
        if metadata.blocks() * 512 < metadata.len() {
            let missing_bytes = metadata.len() - metadata.blocks() * 512;
            if missing_bytes < available_bytes(&self.file)? {
                reserve(&self.file, metadata.len())?;
            }
        }
        // Space that a crash left reserved but unused is as good as free.
        let spare_bytes = metadata.len().saturating_sub(device.total_bytes);
        let usage = Usage {
            size_bytes: device.total_bytes,
            available_bytes: available_bytes(pool)?,
            unallocated_bytes: device.total_bytes.saturating_sub(device.bytes_used),
            host_available_bytes: available_bytes(&self.file)?.saturating_add(spare_bytes),
        };
        growth::next_size(usage, self.options).map_or(Ok(()), |size| self.resize(pool, size))
    }

    /// Adds a little that file data has not claimed, even past the limit. Returns whether it could.
    pub fn grow_for_metadata(&self, pool: &File) -> bool {
        let _growing = self.growing.lock().unwrap_or_else(PoisonError::into_inner);
        let size = sys::btrfs::first_device(pool)
            .ok()
            .and_then(|device| growth::emergency_size(device.total_bytes, self.options));
        size.is_some_and(|size| self.resize(pool, size).is_ok())
    }

    fn resize(&self, pool: &File, size_bytes: u64) -> io::Result<()> {
        let metadata = self.file.metadata()?;
        if let Err(error) = reserve(&self.file, size_bytes) {
            // A failed fallocate keeps what it had got, which is all that the disk had left.
            self.file.set_len(metadata.len())?;
            return Err(error);
        }
        // btrfs refuses to mount from a device that is smaller than it remembers.
        self.file.sync_all()?;
        sys::loop_device::refresh_capacity(&self.device.file)?;
        sys::btrfs::resize_to_device(pool)?;
        tracing::info!(image = %self.path.display(), size_bytes, "grew the pool");
        Ok(())
    }

    /// The configured limit, if that is what keeps the pool from growing.
    pub fn limit_reached(&self, pool: &File) -> Option<u64> {
        let size_bytes = sys::btrfs::first_device(pool).ok()?.total_bytes;
        self.options.max_bytes.filter(|max_bytes| growth::is_at_limit(size_bytes, *max_bytes))
    }
}

/// Makes a formatted image at `path`, or leaves nothing.
pub fn create(path: &Path, options: PoolOptions) -> Result<()> {
    let max_bytes = options.max_bytes.unwrap_or(u64::MAX);
    if max_bytes < MIN_POOL_BYTES {
        return Err(Error::NoSpace(format!(
            "a pool needs at least {} MiB; raise the limit with `serve --pool-max`",
            MIN_POOL_BYTES >> 20
        )));
    }
    let size_bytes = options.initial_bytes.clamp(MIN_POOL_BYTES, max_bytes) >> 20 << 20;
    let partial = path.with_file_name(PARTIAL_NAME);
    unless_missing(fs::remove_file(&partial)).on("remove", &partial)?;
    if let Err(error) = format(&partial, size_bytes) {
        unless_missing(fs::remove_file(&partial)).on("remove", &partial)?;
        return Err(error);
    }
    fs::rename(&partial, path).on("create", path)?;
    let state_dir = path.parent().unwrap_or(path);
    File::open(state_dir).and_then(|directory| directory.sync_all()).on("flush", state_dir)
}

fn format(path: &Path, size_bytes: u64) -> Result<()> {
    let create = || {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        if available_bytes(&file)? < size_bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        reserve(&file, size_bytes).map(|()| file)
    };
    let file = match create() {
        Err(error) if is_out_of_space(&error) => {
            return Err(Error::NoSpace(format!(
                "the disk that holds {} has no room for a pool of {} MiB; free space on it, or \
                 ask for a smaller pool with `serve --pool-max`",
                shown(path.parent().unwrap_or(path)),
                size_bytes >> 20
            )));
        }
        other => other.on("reserve space for", path)?,
    };
    mkfs(path).on("format", path)?;
    file.sync_all().on("flush", path)
}

pub fn mkfs(path: &Path) -> io::Result<()> {
    let arguments = [
        "--quiet",
        "--nodiscard",
        "--label=turnpoint",
        // A second copy, in the same file, would only add writes to every snapshot.
        "--metadata=single",
        // The first write to a shared node rewrites the list of owners of each of its children. With
        // many snapshots each list fills a leaf, so the cost goes with the square of this.
        "--nodesize=4096",
    ];
    let output = match Command::new("mkfs.btrfs").args(arguments).arg(path).output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let why = "mkfs.btrfs is not on PATH; install btrfs-progs, or keep the state on btrfs";
            return Err(io::Error::new(error.kind(), why));
        }
        other => other?,
    };
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("mkfs.btrfs failed ({}): {}", output.status, said.trim())))
}

fn reserve(file: &File, size_bytes: u64) -> io::Result<()> {
    rustix::io::retry_on_intr(|| {
        rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size_bytes)
    })
    .map_err(|errno| match errno {
        rustix::io::Errno::OPNOTSUPP => io::Error::other(
            "its filesystem cannot reserve space; keep the state on btrfs, ext4 or XFS",
        ),
        other => other.into(),
    })
}
