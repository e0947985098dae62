//! The host process of one instance. It starts or restores the container or microVM, holds its
//! commands' output and its sessions, and freezes and dumps it on request.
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
pub mod machine;
mod mend;
mod pages;
mod pinned;
mod primer;
mod serve;

use std::{io, os::fd::AsFd, process::ExitCode};

pub use cgroup::Cgroup;
pub use container::Container;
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
    report(detach().and_then(|()| {
        let prelude: Prelude = hear()?;
        or_remove(&Cgroup::named(&prelude.cgroup)?, |announce| launch_and_serve(prelude, announce))
    }))
}

/// The same for a microVM.
pub fn machine_main() -> ExitCode {
    report(detach().and_then(|()| {
        let launch: turnpoint_wire::machine::Launch = hear()?;
        or_remove(&Cgroup::named(&launch.cgroup)?, |announce| machine::run(launch, announce))
    }))
}

/// In a microVM's guest: starts the container that its commands run in. The process must have one
/// thread.
pub fn launch_in_guest(launch: &Launch, cgroup: &str) -> Result<Container> {
    let prelude = Prelude { cgroup: cgroup.into(), criu: Default::default(), restores: false };
    container::Launcher::new(prelude)?.launch(launch, || Ok(()))
}

/// Tells the daemon that the instance is running.
type Announce<'a> = &'a mut dyn FnMut(&Reply) -> io::Result<()>;

fn report(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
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

fn detach() -> Result<()> {
    // Signals meant for the daemon's terminal must not reach it.
    rustix::process::setsid().context("start a session")?;
    rustix::process::umask(0o022.into());
    let _ = rustix::thread::set_name(c"turnpoint-shim");
    Ok(())
}

fn or_remove(cgroup: &Cgroup, serve: impl FnOnce(Announce) -> Result<()>) -> Result<()> {
    let mut is_announced = false;
    let served = serve(&mut |ready| frame::write(daemon()?, ready).map(|()| is_announced = true));
    if !is_announced {
        // Whoever cleaned up after a daemon that died may have done so before all of it was made.
        let _ = cgroup.remove();
    }
    served
}

fn launch_and_serve(prelude: Prelude, announce: Announce) -> Result<()> {
    let launcher = container::Launcher::new(prelude)?;
    let mut launch: Launch = hear()?;
    let book = jobs::Book::from_ledger(std::mem::take(&mut launch.ledger), launch.image.is_some())?;
    let await_pages = || if launch.pages_follow { hear().map(|Paged| ()) } else { Ok(()) };
    container::serve(launcher.launch(&launch, await_pages)?, book, &launch, announce)
}
