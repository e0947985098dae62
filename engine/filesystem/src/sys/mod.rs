//! Raw system calls, behind safe functions. All of the crate's `unsafe` is in this module.

pub mod btrfs;
pub mod extents;
pub mod loop_device;
pub mod quota;
pub mod zfs;

use std::{
    ffi::c_void,
    io,
    os::fd::{AsFd, AsRawFd},
};

/// # Safety
/// `argument` must be what the kernel expects for `request`, and valid for all that the kernel
/// reads and writes through it.
unsafe fn ioctl(fd: impl AsFd, request: u32, argument: *mut c_void) -> io::Result<u32> {
    loop {
        // SAFETY: the descriptor is open, and the caller vouches for the argument.
        let returned = unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request as _, argument) };
        match u32::try_from(returned).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Gives the calling thread a mount namespace of its own.
pub fn unshare_mounts() -> io::Result<()> {
    use rustix::thread::{UnshareFlags, unshare_unsafe};

    // SAFETY: the descriptor table is not unshared.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?)
}
