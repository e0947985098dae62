//! Finds the Firecracker, the jailer and the guest kernel that the host has.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, PoisonError},
};

use turnpoint_model::{Digest, excerpt};

use super::{
    MicroVmOptions, MicroVms,
    fit::{Fit, Version},
};
use crate::{Error, Result};

const USUAL_KERNEL: &str = "/usr/local/lib/turnpoint/guest";
/// Before it, vsock could hang after a snapshot.
const OLDEST: Version = Version([1, 16, 1]);

pub struct Equipment {
    pub firecracker: PathBuf,
    pub jailer: Option<PathBuf>,
    pub fit: Fit,
    /// Changes with any of the files, and with this program.
    pub stamp: Digest,
    kernel_folder: PathBuf,
}

impl MicroVms {
    /// The host's may be replaced while the daemon runs.
    pub(super) fn equipment(&self) -> Result<Arc<Equipment>> {
        let mut known = self.equipment.lock().unwrap_or_else(PoisonError::into_inner);
        known.take_if(|known| known.stamp != known.current_stamp());
        match &*known {
            Some(known) => Ok(known.clone()),
            None => Ok(known.insert(Arc::new(Equipment::find(&self.options)?)).clone()),
        }
    }
}

impl Equipment {
    pub fn find(options: &MicroVmOptions) -> Result<Self> {
        let unfit = |found: String| {
            Error::Unfit(format!(
                "{found}; a microVM needs Firecracker {OLDEST} or later, on PATH or given with `serve --firecracker`"
            ))
        };
        let named = options.firecracker.clone().or_else(|| on_path("firecracker"));
        let named = named.ok_or_else(|| unfit("there is no Firecracker".into()))?;
        let firecracker = named
            .canonicalize()
            .map_err(|cause| unfit(format!("cannot find {}: {cause}", named.display())))?;
        let release = version(&firecracker, "--version").map_err(unfit)?;
        if release < OLDEST {
            return Err(unfit(format!("{} is {release}", named.display())));
        }
        let fit =
            Fit::of_this_host(release, version(&firecracker, "--snapshot-version").map_err(unfit)?);
        let beside = [&named, &firecracker].map(|it| it.with_file_name("jailer"));
        let jailer = beside.into_iter().find(|it| it.is_file()).or_else(|| on_path("jailer"));
        let jailer = jailer.and_then(|it| it.canonicalize().ok());
        let kernel_folder = options.guest_kernel.clone().unwrap_or_else(|| USUAL_KERNEL.into());
        let kernel_folder = std::path::absolute(&kernel_folder).unwrap_or(kernel_folder);
        let found = Self { firecracker, jailer, fit, stamp: Digest::of(b""), kernel_folder };
        Ok(Self { stamp: found.current_stamp(), ..found })
    }

    /// With its initramfs, if it has one.
    pub fn kernel(&self) -> Result<(PathBuf, Option<PathBuf>)> {
        let [kernel, initramfs] = self.kernel_files();
        let mut start = [0; 4];
        let read =
            File::open(&kernel).and_then(|mut it| std::io::Read::read_exact(&mut it, &mut start));
        let why = match read {
            Ok(()) if start == *b"\x7fELF" => {
                return Ok((kernel, Some(initramfs).filter(|it| it.exists())));
            }
            Ok(()) => "it is not an uncompressed kernel".into(),
            Err(cause) => cause.to_string(),
        };
        Err(Error::Unfit(format!(
            "cannot boot {}: {why}; `cargo xtask setup microvm` makes a guest kernel, and `serve --guest-kernel` chooses another",
            kernel.display()
        )))
    }

    fn kernel_files(&self) -> [PathBuf; 2] {
        ["vmlinux", "initramfs"].map(|name| self.kernel_folder.join(name))
    }

    fn current_stamp(&self) -> Digest {
        let files = [self.firecracker.clone(), "/proc/self/exe".into()]
            .into_iter()
            .chain(self.kernel_files());
        let stamps = files
            .map(|path| fs::metadata(path).ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec())));
        Digest::of(format!("{:?} {:?}", Vec::from_iter(stamps), self.fit).as_bytes())
    }
}

pub fn check_kvm() -> Result<()> {
    let opened = File::options().read(true).write(true).open("/dev/kvm");
    opened.map(drop).map_err(|cause| {
        Error::Unfit(format!("cannot open /dev/kvm: {cause}; turn virtualisation on in the firmware, and load kvm_intel or kvm_amd"))
    })
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search).map(|folder| folder.join(name)).find(|it| it.is_file())
}

fn version(program: &Path, option: &str) -> std::result::Result<Version, String> {
    let shown = program.display();
    let said = Command::new(program)
        .arg(option)
        .output()
        .map_err(|cause| format!("cannot run {shown}: {cause}"))?
        .stdout;
    Version::find_in(&String::from_utf8_lossy(&said))
        .ok_or_else(|| format!("`{shown} {option}` says \"{}\"", excerpt(said.trim_ascii(), 80)))
}
