//! What a restored guest must not keep from its snapshot.

use std::{fs::File, io, os::fd::AsRawFd};

use rustix::time::{ClockId, Timespec, clock_settime};

use crate::{Context, Result};

/// From `linux/random.h`.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub fn set_clock(unix_ns: u64) -> Result<()> {
    let now = Timespec {
        tv_sec: (unix_ns / 1_000_000_000) as _,
        tv_nsec: (unix_ns % 1_000_000_000) as _,
    };
    clock_settime(ClockId::Realtime, now).context("set the guest's clock")
}

/// Firecracker's own notice of a restore may come after a process has run.
pub fn reseed(seed: [u8; 32]) -> Result<()> {
    #[repr(C)]
    struct Entropy {
        bits: i32,
        bytes: i32,
        seed: [u8; 32],
    }

    let action = "reseed the guest's generator";
    let (entropy, device) =
        (Entropy { bits: 256, bytes: 32, seed }, File::open("/dev/urandom").context(action)?);
    // SAFETY: the first request reads a `rand_pool_info` and the bytes that it counts, the second nothing.
    let failed = unsafe {
        libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &raw const entropy) != 0
            || libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) != 0
    };
    if failed { Err(io::Error::last_os_error()).context(action) } else { Ok(()) }
}
