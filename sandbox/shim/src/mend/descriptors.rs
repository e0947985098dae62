//! The open descriptors of a frozen container.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

pub struct Descriptor {
    /// On the host.
    pub pid: i32,
    number: i32,
    /// What `/proc` says that it is.
    pub target: PathBuf,
}

impl Descriptor {
    pub fn all_in(cgroup: &Path) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for pid in fs::read_to_string(cgroup.join("cgroup.procs"))?.lines().flat_map(str::parse) {
            for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
                let entry = entry?;
                let number =
                    entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
                // A path can be too long to be told, and is then none that matters here.
                let target = fs::read_link(entry.path()).unwrap_or_default();
                all.push(Self { pid, number, target });
            }
        }
        Ok(all)
    }

    /// It shares its flags and position with the original.
    pub fn copy(&self) -> io::Result<File> {
        let pid = Pid::from_raw(self.pid).ok_or(io::ErrorKind::InvalidInput)?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        Ok(pidfd_getfd(process, self.number, PidfdGetfdFlags::empty())?.into())
    }
}
