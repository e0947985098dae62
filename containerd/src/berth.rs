//! What ties a sandbox to its present container: a locked file, and a process in the container's network
//! namespace. That process is the task's pid, which stays the same while the sandbox is restored.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io,
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::Path,
    process::{ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tokio::process::{Child, Command};

pub const HOLDER_VERB: &str = "containerd-task";

/// Locks it and empties it. It counts as vacant until it is written.
pub async fn reserve(path: &Path) -> Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    // The daemon takes the lock for a moment, to see whether it is held.
    for _ in 0..50 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(4)).await,
            locked => {
                locked?;
                file.set_len(0)?;
                return Ok(file);
            }
        }
    }
    bail!(
        "another container has that sandbox; in a pod, choose one with the annotation turnpoint/container"
    )
}

/// With no `network` it makes one.
pub fn start_holder(network: Option<&str>) -> Result<Child> {
    let namespace =
        network.map(File::open).transpose().context("cannot find the container's network")?;
    let enter = move || {
        Ok(match &namespace {
            Some(it) => move_into_link_name_space(it.as_fd(), Some(LinkNameSpaceType::Network)),
            // SAFETY: it does not unshare the descriptor table.
            None => unsafe { unshare_unsafe(UnshareFlags::NEWNET) },
        }?)
    };
    let mut holder = Command::new("/proc/self/exe");
    holder
        .arg0("turnpoint")
        .arg(HOLDER_VERB)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .kill_on_drop(true);
    // SAFETY: the child makes one system call.
    unsafe { holder.pre_exec(enter) };
    holder.spawn().context("cannot enter the container's network")
}

/// It ends with the shim.
pub fn hold() -> ExitCode {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    ExitCode::SUCCESS
}
