//! The last steps inside a new container, between libcontainer's work and init.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::Arc,
};

use libcontainer::{
    oci_spec::runtime::Spec,
    workload::{Executor, ExecutorError, ExecutorValidationError},
};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::{seccomp, spec::INIT};

/// An empty, read-only directory. libcontainer would mask with a tmpfs, and each slows a dump.
pub const EMPTY: &str = "/dev/.empty";

const MASKED: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];

#[derive(Clone)]
pub struct Seal {
    /// Those of the cgroups that init belongs in. It joins by itself, which is far quicker.
    pub members: Arc<[File]>,
}

impl Executor for Seal {
    /// Runs before the container counts as made, so a failure here is reported by name.
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        let joined = self.members.iter().try_for_each(|mut list| list.write_all(b"0"));
        joined.and_then(|()| seal()).map_err(|error| {
            ExecutorValidationError::ArgValidationError(format!("cannot seal the sandbox: {error}"))
        })
    }

    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        Err(ExecutorError::Execution(Command::new(INIT).env_clear().exec().into()))
    }
}

fn seal() -> io::Result<()> {
    unmount("/dev", UnmountFlags::DETACH)?;
    for path in MASKED.into_iter().map(Path::new).filter(|path| path.exists()) {
        mount_bind(if path.is_dir() { EMPTY } else { "/dev/null" }, path)?;
    }
    seccomp::install()
}
