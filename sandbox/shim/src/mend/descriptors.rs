//! The open descriptors of a frozen container.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::tasks;

pub struct Descriptor {
    /// On the host.
    pub pid: i32,
    pub place: Place,
    /// What `/proc` says that it is.
    pub target: PathBuf,
}

/// A pid in the sandbox and a descriptor's number, which a restore keeps.
pub type Place = (i32, i32);

impl Descriptor {
    pub fn all_in(cgroup: &Path) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for (inner_pid, pid) in tasks::processes(cgroup)? {
            for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
                let entry = entry?;
                let number =
                    entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
                // A path can be too long to be told, and is then none that matters here.
                let target = fs::read_link(entry.path()).unwrap_or_default();
                all.push(Self { pid, place: (inner_pid, number), target });
            }
        }
        Ok(all)
    }

    pub fn by_place(all: &[Self]) -> BTreeMap<Place, &Self> {
        all.iter().map(|descriptor| (descriptor.place, descriptor)).collect()
    }

    /// One descriptor of each socket.
    pub fn sockets(all: &[Self]) -> impl Iterator<Item = &Self> {
        let mut met = HashSet::new();
        all.iter().filter(move |it| it.is("socket:") && met.insert(&it.target))
    }

    pub fn is(&self, kind: &str) -> bool {
        self.target.as_os_str().as_encoded_bytes().starts_with(kind.as_bytes())
    }

    /// A row of its `fdinfo`.
    pub fn info(&self, name: &str) -> io::Result<Option<String>> {
        let info = self.whole_info()?;
        Ok(info.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned())))
    }

    pub fn whole_info(&self) -> io::Result<String> {
        let info = fs::read(format!("/proc/{}/fdinfo/{}", self.pid, self.place.1))?;
        Ok(String::from_utf8_lossy(&info).into())
    }

    /// It shares its flags and position with the original.
    pub fn copy(&self) -> io::Result<File> {
        let pid = Pid::from_raw(self.pid).ok_or(io::ErrorKind::InvalidInput)?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        Ok(pidfd_getfd(process, self.place.1, PidfdGetfdFlags::empty())?.into())
    }
}

/// The first words of a socket's option, if it has that option.
pub fn option<const N: usize>(socket: &File, level: i32, name: i32) -> Option<[i32; N]> {
    let (mut value, mut length) = ([0; N], 4 * N as libc::socklen_t);
    let to = (&raw mut value).cast();
    // SAFETY: `value` has room for `length` bytes.
    (unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, to, &mut length) } == 0)
        .then_some(value)
}

pub fn set_option(socket: &impl AsRawFd, level: i32, name: i32, value: i32) -> io::Result<()> {
    // SAFETY: the call reads four bytes.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
