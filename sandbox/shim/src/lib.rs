//! The host process of one instance. It starts or restores the container, holds its commands'
//! output and its sessions, and freezes and dumps it on request.
//!
//! It outlives the daemon, so that neither a dump in progress nor any output dies with it. It
//! touches only its instance's directory, tree, images and cgroup, and ends when init does.

mod cgroup;
mod cgroup_filters;
mod child;
mod commands;
mod container;
mod criu;
mod deputy;
mod error;
mod freeze;
mod jobs;
mod lazy;
mod link;
mod mend;
mod pages;
mod pinned;
mod primer;
mod serve;

use std::{io, os::fd::AsFd, process::ExitCode};

pub use cgroup::Cgroup;
pub use criu::Criu;
pub use error::Error;
use error::{Context, Result};
pub use lazy::DEVICE as LAZY_DEVICE;
pub use pages::{fill_from_parent, has_soft_dirty};
use turnpoint_wire::{
    frame::{self, Message},
    shim::{Launch, Paged, Prelude, Reply},
};

/// The static program that is pid 1 of every new container.
pub const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// Runs a shim whose standard input is a socket to the daemon. The process must have one thread:
/// libcontainer deadlocks otherwise.
pub fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    tracing::error!(%error, "the shim stops");
    let _ = daemon().and_then(|daemon| frame::write(daemon, &Reply::Failed(error.to_string())));
    ExitCode::FAILURE
}

fn daemon() -> io::Result<std::fs::File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

fn hear<T: Message>() -> Result<T> {
    daemon().and_then(frame::read).context("hear from the daemon")
}

fn run() -> Result<()> {
    // Signals meant for the daemon's terminal must not reach it.
    rustix::process::setsid().context("start a session")?;
    rustix::process::umask(0o022.into());
    let _ = rustix::thread::set_name(c"turnpoint-shim");
    let prelude: Prelude = hear()?;
    let cgroup = Cgroup::named(&prelude.cgroup)?;
    let mut is_announced = false;
    let served = launch_and_serve(prelude, &mut is_announced);
    if !is_announced {
        // Whoever cleaned up after a daemon that died may have done so before all of it was made.
        let _ = cgroup.remove();
    }
    served
}

fn launch_and_serve(prelude: Prelude, is_announced: &mut bool) -> Result<()> {
    let launcher = container::Launcher::new(prelude)?;
    let mut launch: Launch = hear()?;
    let book = jobs::Book::from_ledger(std::mem::take(&mut launch.ledger), launch.image.is_some())?;
    let await_pages = || if launch.pages_follow { hear().map(|Paged| ()) } else { Ok(()) };
    let container = launcher.launch(&launch, await_pages)?;
    serve::run(container, book, &launch, |ready| {
        frame::write(daemon()?, ready).map(|()| *is_announced = true)
    })
}
