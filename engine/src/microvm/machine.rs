//! The daemon's hold on one Firecracker: orders to its guest, and snapshots of its memory.
//!
//! Firecracker writes the pages that have changed since its last snapshot into one sparse file. That is
//! emptied only once they are in an image, of which the instance then keeps a copy as its *base*. So the
//! base and that file are always the whole memory, whichever cuts were dropped or failed.

use std::{
    fs,
    io::ErrorKind,
    os::fd::OwnedFd,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::OFlags,
    process::{Pid, PidfdFlags, pidfd_open},
};
use serde_json::json;
use turnpoint_chunks::Packed;
use turnpoint_model::{Image, ImageId, Tenant};
use turnpoint_wire::{frame::Message, machine};

use super::{
    fit,
    memory::{Dump, Stored},
    pages,
};
use crate::{Context, Error, Result, Store, guest::orders::Order};

/// In the instance's directory.
pub const BASE: &str = "base";
/// While this is there, pages may be missing from both, and the next snapshot has to have all.
const IN_DOUBT: &str = "in-doubt";
/// In Firecracker's.
const DIFF: &str = "diff";
const STATE: &str = "state";
const TRIAL: &str = "trial";

pub struct Machine {
    firecracker: turnpoint_shim::machine::Machine,
    pidfd: OwnedFd,
    directory: PathBuf,
    memory_bytes: u64,
}

impl Machine {
    pub fn new(pid: u32, directory: PathBuf, memory_bytes: u64) -> Result<Self> {
        let reach = || {
            let process = Pid::from_raw(pid as i32).ok_or(ErrorKind::NotFound)?;
            let pidfd = pidfd_open(process, PidfdFlags::empty())?;
            let firecracker = turnpoint_shim::machine::Machine::of_process(pid)?;
            std::io::Result::Ok(Self { firecracker, pidfd, directory, memory_bytes })
        };
        match reach() {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => {
                Err(Error::Gone)
            }
            other => other.context("reach Firecracker"),
        }
    }

    /// For an order that must not be given twice.
    pub fn ask<T: Message>(&self, order: Order, patience: Duration) -> Result<T> {
        self.try_order(&machine::Order::Other(order), Instant::now() + patience)
    }

    /// For a guest that may still be booting, or resetting its vsock after a snapshot.
    pub fn insist<T: Message>(&self, order: Order, patience: Duration) -> Result<T> {
        let (order, start) = (machine::Order::Other(order), Instant::now());
        loop {
            match self.try_order(&order, start + patience) {
                Err(Error::Silent) if start.elapsed() < patience => {
                    thread::sleep(Duration::from_millis(1) + start.elapsed() / 64)
                }
                other => return other,
            }
        }
    }

    fn try_order<T: Message>(&self, order: &machine::Order<Order>, deadline: Instant) -> Result<T> {
        match self.firecracker.ask(order, deadline) {
            Ok(answer) => {
                answer.map_err(|why| Error::Shim(format!("the microVM's guest says: {why}")))
            }
            Err(cause) => {
                tracing::debug!(%cause, "a guest gave no answer");
                Err(if self.has_ended() { Error::Gone } else { Error::Silent })
            }
        }
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        self.unless_gone(
            self.firecracker.set_paused(is_paused).context("pause or resume the microVM"),
        )
    }

    /// It stays paused.
    pub fn pause_and_dump(&self) -> Result<Dump> {
        let (firecracker, doubt) = (&self.firecracker, self.directory.join(IN_DOUBT));
        let trial = firecracker.open(TRIAL, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC);
        let is_diff =
            !doubt.exists() && trial.and_then(|it| pages::tells_holes_apart(&it)).unwrap_or(false);
        let dump = || {
            fs::write(&doubt, "")?;
            firecracker.set_paused(true)?;
            let kind = if is_diff { "Diff" } else { "Full" };
            let files =
                json!({"snapshot_type": kind, "snapshot_path": STATE, "mem_file_path": DIFF});
            firecracker.api("PUT", "/snapshot/create", &files)?;
            let base = self.directory.join(BASE);
            let base = base.try_exists()?.then(|| Stored::copy_at(base)).transpose();
            let base = if is_diff { base? } else { None };
            let [state, diff] = [STATE, DIFF].map(|name| firecracker.open(name, OFlags::RDONLY));
            fs::remove_file(&doubt)?;
            std::io::Result::Ok(Dump {
                state: state?,
                diff: diff?,
                base,
                memory_bytes: self.memory_bytes,
            })
        };
        self.unless_gone(dump().context("snapshot the microVM"))
    }

    /// No other dump may be taken before this returns.
    pub fn store(
        &self,
        dump: &Dump,
        store: &Store,
        tenant: &Tenant,
        &(id, ref folder): &(ImageId, PathBuf),
    ) -> Result<(Image, Packed)> {
        fs::copy(self.directory.join(fit::NAME), folder.join(fit::NAME))
            .context("store the microVM's memory")?;
        let packed = dump.pack(store, tenant, id, folder).inspect_err(|error| {
            // The base may be damaged.
            let _ = (!error.is_no_space()).then(|| fs::write(self.directory.join(IN_DOUBT), ""));
        })?;
        let stored = Stored { folder: store.images.folder(id), digest: packed.digest };
        // Without this the next diff is only larger.
        if stored.copy_to(&self.directory.join(BASE)).is_ok() {
            let _ = self.firecracker.remove(DIFF);
        }
        Ok((Image { id, digest: packed.digest, linked: true, unflushed: false }, packed))
    }

    /// Adds what the guest printed last.
    pub fn explain(&self, error: Error) -> Error {
        let words = turnpoint_shim::machine::last_words(&self.directory);
        match error {
            Error::Gone => Error::Shim(format!("the microVM ended as it started{words}")),
            Error::Silent => Error::Shim(format!("{error}{words}")),
            other => other,
        }
    }

    fn unless_gone<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| if self.has_ended() { Error::Gone } else { error })
    }

    /// Its sockets close just before it has.
    fn has_ended(&self) -> bool {
        let moment = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&moment)) == Ok(1)
    }
}
