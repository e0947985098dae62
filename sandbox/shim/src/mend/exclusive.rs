//! `TIOCEXCL`, which each end of a terminal has for itself. CRIU keeps one flag for both.

use std::{fs::File, io, os::fd::AsRawFd};

use rustix::termios::{ioctl_tiocexcl, ioctl_tiocnxcl};
use serde::{Deserialize, Serialize};

use super::{Descriptor, descriptors::Place};

#[derive(Serialize, Deserialize)]
pub struct Exclusive(Vec<(Place, bool)>);

impl Exclusive {
    pub fn read(descriptors: &[Descriptor]) -> io::Result<Self> {
        let mut ends = Vec::new();
        for open in descriptors.iter().filter(|it| it.is("/dev/pts/") || it.is("/dev/tty")) {
            ends.extend(is_exclusive(&open.copy()?).map(|flag| (open.place, flag)));
        }
        Ok(Self(ends))
    }

    pub fn apply(&self, descriptors: &[Descriptor]) -> io::Result<()> {
        let descriptors = Descriptor::by_place(descriptors);
        for &(place, wanted) in &self.0 {
            let end = descriptors.get(&place).ok_or(io::ErrorKind::NotFound)?.copy()?;
            match (is_exclusive(&end), wanted) {
                (Some(false), true) => ioctl_tiocexcl(end)?,
                (Some(true), false) => ioctl_tiocnxcl(end)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// `None` if it has hung up.
fn is_exclusive(end: &File) -> Option<bool> {
    let mut flag = 0;
    // SAFETY: the request stores one `int`.
    (unsafe { libc::ioctl(end.as_raw_fd(), libc::TIOCGEXCL, &mut flag) } == 0).then_some(flag != 0)
}
