//! The link of a microVM.

use std::{fs::File, io, os::fd::AsRawFd};

use crate::LINK_NAME;

/// Makes one that `user` may open, in the calling thread's namespace. It lasts as long as that does.
pub fn add(user: u32) -> io::Result<()> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: the struct holds only integers and a raw pointer.
    let mut link: libc::ifreq = unsafe { std::mem::zeroed() };
    link.ifr_name.iter_mut().zip(LINK_NAME.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    link.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    let device = device.as_raw_fd();
    // SAFETY: the first request reads and writes one `ifreq`, and the others take a number.
    let failed = unsafe {
        libc::ioctl(device, libc::TUNSETIFF, &raw mut link) != 0
            || libc::ioctl(device, libc::TUNSETOWNER, libc::c_ulong::from(user)) != 0
            || libc::ioctl(device, libc::TUNSETPERSIST, 1 as libc::c_ulong) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
