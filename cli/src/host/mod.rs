//! The verbs that work on the host itself, and are not clients of the API.

mod access;
mod doctor;
mod fleet;
mod proxy;
mod purge;
mod serve;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, ensure};
use turnpoint_engine::MicroVmOptions;

#[derive(clap::Subcommand)]
pub enum Verb {
    Serve(Box<serve::Serve>),
    Doctor(doctor::Doctor),
    MoveCatalog(fleet::MoveCatalog),
    Purge(purge::Purge),
}

#[derive(clap::Args)]
pub struct CriuChoice {
    /// The CRIU to use [default: the one in /usr/local/lib/turnpoint or /usr/lib/turnpoint, or else the one on PATH]
    #[arg(long, value_name = "PATH", env = "TURNPOINT_CRIU")]
    pub criu: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ZfsChoice {
    /// Keep sandboxes' files on ZFS, in a dataset of Turnpoint's own under this one; the state
    /// directory remembers it
    #[arg(long, value_name = "DATASET")]
    pub zfs: Option<String>,
}

#[derive(clap::Args)]
pub struct MicroVmChoice {
    /// The Firecracker to run microVMs with, under any `jailer` beside it [default: the one on PATH]
    #[arg(long, value_name = "PATH", env = "TURNPOINT_FIRECRACKER")]
    firecracker: Option<PathBuf>,
    /// The folder with their kernel, `vmlinux`, and any `initramfs` of its modules [default:
    /// /usr/local/lib/turnpoint/guest]
    #[arg(long, value_name = "DIR", env = "TURNPOINT_GUEST_KERNEL")]
    guest_kernel: Option<PathBuf>,
}

impl MicroVmChoice {
    fn options(self, deadline: Duration) -> MicroVmOptions {
        MicroVmOptions { firecracker: self.firecracker, guest_kernel: self.guest_kernel, deadline }
    }
}

impl Verb {
    pub fn is_daemon(&self) -> bool {
        matches!(self, Self::Serve(_))
    }

    pub fn run(self, state_dir: &Path, json: bool) -> Result<ExitCode> {
        match self {
            Self::Serve(serve) => serve.run(state_dir),
            Self::Doctor(doctor) => doctor.run(state_dir, json),
            Self::MoveCatalog(verb) => verb.run(state_dir, json),
            Self::Purge(purge) => purge.run(state_dir, json),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

pub fn require_root(verb: &str) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "`turnpoint {verb}` needs root; run it with sudo"
    );
    Ok(())
}
