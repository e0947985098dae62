//! The ioctls of `linux/btrfs.h` for quota groups.

use std::{fs::File, io, mem};

use linux_raw_sys::{btrfs::*, ioctl::*};

use super::ioctl;

/// As sysfs writes it.
pub fn filesystem_uuid(filesystem: &File) -> io::Result<String> {
    // SAFETY: the struct holds only integers.
    let mut info: btrfs_ioctl_fs_info_args = unsafe { mem::zeroed() };
    // SAFETY: the request reads and writes one `btrfs_ioctl_fs_info_args`.
    unsafe { ioctl(filesystem, BTRFS_IOC_FS_INFO, (&raw mut info).cast()) }?;
    let digits = format!("{:032x}", u128::from_be_bytes(info.fsid));
    Ok([0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
}

pub fn enable_simple(filesystem: &File) -> io::Result<()> {
    ask(filesystem, BTRFS_IOC_QUOTA_CTL, &[BTRFS_QUOTA_CTL_ENABLE_SIMPLE_QUOTA.into()])
}

/// Makes a group, or removes it.
pub fn make_group(filesystem: &File, group: u64, exists: bool) -> io::Result<()> {
    ask(filesystem, BTRFS_IOC_QGROUP_CREATE, &[exists.into(), group])
}

pub fn assign(filesystem: &File, member: u64, group: u64) -> io::Result<()> {
    ask(filesystem, BTRFS_IOC_QGROUP_ASSIGN, &[1, member, group])
}

pub fn limit(filesystem: &File, group: u64, bytes: u64) -> io::Result<()> {
    ask(filesystem, BTRFS_IOC_QGROUP_LIMIT, &[group, BTRFS_QGROUP_LIMIT_MAX_RFER.into(), bytes])
}

fn ask(filesystem: &File, request: u32, first_words: &[u64]) -> io::Result<()> {
    let mut words = [0; 6];
    words[..first_words.len()].copy_from_slice(first_words);
    // SAFETY: the struct of each of these requests is at most six integers of 64 bits.
    unsafe { ioctl(filesystem, request, words.as_mut_ptr().cast()) }.map(drop)
}
