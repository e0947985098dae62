//! The ioctls of `linux/loop.h`.

use std::{fs::File, io, mem, os::fd::AsRawFd, ptr};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE,
    LOOP_GET_STATUS64, LOOP_SET_CAPACITY, loop_config, loop_info64,
};

use super::ioctl;

/// Direct I/O needs blocks no smaller than the host disk's, and btrfs's are never smaller than this.
const BLOCK_BYTES: u32 = 4096;

/// The number of an unused device. Anyone may take it first.
pub fn next_free(control: &File) -> io::Result<u32> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl(control, LOOP_CTL_GET_FREE, ptr::null_mut()) }
}

/// Binds `image` to the device until the device's last user closes it.
pub fn configure(device: &File, image: &File, direct_io: bool) -> io::Result<()> {
    // SAFETY: the struct holds only integers.
    let mut config: loop_config = unsafe { mem::zeroed() };
    config.fd = image.as_raw_fd().cast_unsigned();
    config.block_size = BLOCK_BYTES;
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
    if direct_io {
        config.info.lo_flags |= LO_FLAGS_DIRECT_IO as u32;
    }
    // SAFETY: the request reads one `loop_config`.
    unsafe { ioctl(device, LOOP_CONFIGURE, (&raw mut config).cast()) }.map(drop)
}

/// The device and inode numbers of the bound file.
pub fn backing_file(device: &File) -> io::Result<(u64, u64)> {
    // SAFETY: the struct holds only integers.
    let mut info: loop_info64 = unsafe { mem::zeroed() };
    // SAFETY: the request writes one `loop_info64`.
    unsafe { ioctl(device, LOOP_GET_STATUS64, (&raw mut info).cast()) }?;
    Ok((info.lo_device, info.lo_inode))
}

/// Makes the device as large as its file now is.
pub fn refresh_capacity(device: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl(device, LOOP_SET_CAPACITY, ptr::null_mut()) }.map(drop)
}

/// Unbinds the device once its last user has closed it.
pub fn clear(device: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl(device, LOOP_CLR_FD, ptr::null_mut()) }.map(drop)
}
