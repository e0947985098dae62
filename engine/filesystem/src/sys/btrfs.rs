//! The ioctls of `linux/btrfs.h`.

use std::{
    ffi::{OsStr, c_char},
    fs::File,
    io, mem,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    ptr,
};

use linux_raw_sys::{btrfs::*, ioctl::*};

use super::ioctl;

/// Holds any one item with its header, since a leaf is at most this large.
const SEARCH_BUFFER_BYTES: usize = 64 << 10;

pub fn create_subvolume(parent: &File, name: &OsStr) -> io::Result<()> {
    let mut args = btrfs_ioctl_vol_args { fd: 0, name: c_name(name)? };
    // SAFETY: the request reads one `btrfs_ioctl_vol_args`.
    unsafe { ioctl(parent, BTRFS_IOC_SUBVOL_CREATE, (&raw mut args).cast()) }.map(drop)
}

/// Writes out the source's buffered data, and returns once the transaction is committed.
pub fn snapshot(source: &File, parent: &File, name: &OsStr, read_only: bool) -> io::Result<()> {
    // SAFETY: the struct holds only integers and a raw pointer.
    let mut args: btrfs_ioctl_vol_args_v2 = unsafe { mem::zeroed() };
    args.fd = source.as_raw_fd().into();
    args.flags = if read_only { BTRFS_SUBVOL_RDONLY.into() } else { 0 };
    args.__bindgen_anon_2.name = c_name(name)?;
    // SAFETY: the request reads one `btrfs_ioctl_vol_args_v2`; these flags make it follow no pointer.
    unsafe { ioctl(parent, BTRFS_IOC_SNAP_CREATE_V2, (&raw mut args).cast()) }.map(drop)
}

pub fn destroy_subvolume(parent: &File, name: &OsStr) -> io::Result<()> {
    let mut args = btrfs_ioctl_vol_args { fd: 0, name: c_name(name)? };
    // SAFETY: the request reads one `btrfs_ioctl_vol_args`.
    unsafe { ioctl(parent, BTRFS_IOC_SNAP_DESTROY, (&raw mut args).cast()) }.map(drop)
}

/// Has the kernel drop its record of a device that is not mounted.
pub fn forget_device(path: &OsStr) -> io::Result<()> {
    let mut args = btrfs_ioctl_vol_args { fd: 0, name: c_name(path)? };
    let control = File::open("/dev/btrfs-control")?;
    // SAFETY: the request reads one `btrfs_ioctl_vol_args`.
    unsafe { ioctl(control, BTRFS_IOC_FORGET_DEV, (&raw mut args).cast()) }.map(drop)
}

pub fn destroy_subvolume_by_id(filesystem: &File, id: u64) -> io::Result<()> {
    // SAFETY: the struct holds only integers and a raw pointer.
    let mut args: btrfs_ioctl_vol_args_v2 = unsafe { mem::zeroed() };
    args.flags = BTRFS_SUBVOL_SPEC_BY_ID.into();
    args.__bindgen_anon_2.subvolid = id;
    // SAFETY: the request reads one `btrfs_ioctl_vol_args_v2`, and follows no pointer.
    unsafe { ioctl(filesystem, BTRFS_IOC_SNAP_DESTROY_V2, (&raw mut args).cast()) }.map(drop)
}

/// Reads the root item in memory, so the answer does not wait for a commit.
pub fn subvolume_info(subvolume: &File) -> io::Result<btrfs_ioctl_get_subvol_info_args> {
    // SAFETY: the struct holds only integers.
    let mut info: btrfs_ioctl_get_subvol_info_args = unsafe { mem::zeroed() };
    // SAFETY: the request writes one `btrfs_ioctl_get_subvol_info_args`.
    unsafe { ioctl(subvolume, BTRFS_IOC_GET_SUBVOL_INFO, (&raw mut info).cast()) }?;
    Ok(info)
}

pub fn is_read_only(subvolume: &File) -> io::Result<bool> {
    let mut flags = 0_u64;
    // SAFETY: the request writes one `u64`.
    unsafe { ioctl(subvolume, BTRFS_IOC_SUBVOL_GETFLAGS, (&raw mut flags).cast()) }?;
    Ok(flags & u64::from(BTRFS_SUBVOL_RDONLY) != 0)
}

pub fn first_device(filesystem: &File) -> io::Result<btrfs_ioctl_dev_info_args> {
    // SAFETY: the struct holds only integers.
    let mut info: btrfs_ioctl_dev_info_args = unsafe { mem::zeroed() };
    info.devid = 1;
    // SAFETY: the request reads and writes one `btrfs_ioctl_dev_info_args`.
    unsafe { ioctl(filesystem, BTRFS_IOC_DEV_INFO, (&raw mut info).cast()) }?;
    Ok(info)
}

/// Makes the filesystem fill its first device.
pub fn resize_to_device(filesystem: &File) -> io::Result<()> {
    let mut args = btrfs_ioctl_vol_args { fd: 0, name: c_name("max".as_ref())? };
    // SAFETY: the request reads one `btrfs_ioctl_vol_args`.
    unsafe { ioctl(filesystem, BTRFS_IOC_RESIZE, (&raw mut args).cast()) }.map(drop)
}

/// Commits, and unlike `syncfs` wakes the thread that frees deleted subvolumes.
pub fn sync_and_clean(filesystem: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl(filesystem, BTRFS_IOC_SYNC, ptr::null_mut()) }.map(drop)
}

/// A frozen filesystem has written out everything, and makes every writer wait.
pub fn set_frozen(filesystem: &File, is_frozen: bool) -> io::Result<()> {
    let request = if is_frozen { FIFREEZE } else { FITHAW };
    // SAFETY: neither request reads its argument.
    unsafe { ioctl(filesystem, request, ptr::null_mut()) }.map(drop)
}

/// `btrfs_ioctl_search_args_v2`, with its flexible array given a size.
#[repr(C)]
pub struct SearchBuffer {
    key: btrfs_ioctl_search_key,
    capacity: u64,
    found: [u8; SEARCH_BUFFER_BYTES],
}

impl SearchBuffer {
    pub fn new() -> Box<Self> {
        // SAFETY: the struct holds only integers.
        unsafe { Box::new_zeroed().assume_init() }
    }

    /// Returns how many items were found, and bytes that start with them: each is a
    /// `btrfs_ioctl_search_header` and then its data.
    pub fn search(&mut self, tree: &File, key: btrfs_ioctl_search_key) -> io::Result<(u32, &[u8])> {
        self.key = key;
        self.capacity = SEARCH_BUFFER_BYTES as u64;
        // SAFETY: the request updates the key, and writes at most `capacity` bytes to `found`.
        unsafe { ioctl(tree, BTRFS_IOC_TREE_SEARCH_V2, ptr::from_mut(self).cast()) }?;
        Ok((self.key.nr_items, &self.found))
    }
}

fn c_name<const N: usize>(name: &OsStr) -> io::Result<[c_char; N]> {
    if name.len() >= N {
        return Err(io::ErrorKind::InvalidFilename.into());
    }
    let mut field = [0; N];
    for (slot, byte) in field.iter_mut().zip(name.as_bytes()) {
        *slot = *byte as c_char;
    }
    Ok(field)
}
