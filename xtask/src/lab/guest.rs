//! Boots a fresh guest for each job, and makes sure that it ran the job to its end.
//!
//! Host and guest talk through the exchange folder, which is `/lab` in the guest. The host puts the
//! scripts there. The guest touches `.pulse` while it lives, and writes `.status` last of all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Kernel, job, qemu};
use crate::cache;
use crate::layout::{self, CACHE, Layout};
use crate::shell::tail;
use crate::test::libtest::{self, Outcome};

const BOOT_SCRIPT: &str = include_str!("../../lab/boot.sh");
const SUPERVISE_SCRIPT: &str = include_str!("../../lab/supervise.sh");
const POOL_SCRIPT: &str = include_str!("../../lab/pool.sh");
/// It has to cover the boot, on a busy host.
const PULSE_LIMIT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(100);
/// Emulation is about ten times as slow.
const PATIENCE_S: &str = "1200";
/// By the clock of a guest with microVMs, which is slowed.
const SLOWED_PATIENCE_S: &str = "180";

pub struct Guest {
    kernel: Kernel,
    exchange: PathBuf,
    /// For one job.
    limit: Duration,
    /// If its jobs are to use ZFS.
    zfs_helper: Option<PathBuf>,
    /// If their sandboxes are to be microVMs.
    firecracker: Option<PathBuf>,
    /// Where their output goes, if not to ours.
    pub log: Option<File>,
    _lock: File,
}

impl Guest {
    /// Empties the exchange folder. What the jobs leave in it stays until the next run.
    pub fn prepare(layout: &Layout, kernel: Kernel, limit: Duration) -> Result<Self> {
        Self::prepare_in(&layout.target.join("lab"), kernel, limit)
    }

    /// One that can run beside another.
    pub fn prepare_second(layout: &Layout, kernel: Kernel, limit: Duration) -> Result<Self> {
        Self::prepare_in(&layout.target.join("lab/second"), kernel, limit)
    }

    fn prepare_in(folder: &Path, kernel: Kernel, limit: Duration) -> Result<Self> {
        let lock = cache::lock(folder)?;
        let exchange = folder.join(kernel.to_string());
        cache::remove(&exchange)?;
        fs::create_dir(&exchange)?;
        let modules = kernel.directory().join("lib/modules");
        let boot = format!("CACHE={CACHE} MODULES={}\n{BOOT_SCRIPT}", modules.display());
        fs::write(exchange.join(".boot"), boot)?;
        fs::write(exchange.join(".supervise"), SUPERVISE_SCRIPT)?;
        Ok(Self {
            kernel,
            exchange,
            limit,
            zfs_helper: None,
            firecracker: None,
            log: None,
            _lock: lock,
        })
    }

    /// Each job gets a pool, which the tests' daemons then use.
    pub fn with_zfs(self, helper: PathBuf) -> Self {
        Self { zfs_helper: Some(helper), ..self }
    }

    /// Each job gets a KVM, which QEMU emulates too.
    pub fn with_microvms(self, firecracker: PathBuf) -> Self {
        Self { firecracker: Some(firecracker), ..self }
    }

    /// Runs `command` as root. Of the host's variables it gets only those that are set on it.
    pub fn run(&self, command: &mut Command) -> Result<Outcome> {
        self.boot(command, |qemu| watch(qemu, &self.exchange, self.limit, PULSE_LIMIT))
    }

    /// Kills QEMU when it is time. It is an error if the command ends before then.
    pub fn cut_power(
        &self,
        command: &mut Command,
        mut is_time: impl FnMut() -> bool,
    ) -> Result<()> {
        let cut = |qemu: &mut Child| {
            let started = Instant::now();
            while !is_time() && started.elapsed() < self.limit {
                ensure!(qemu.try_wait()?.is_none(), "the guest stopped by itself");
                thread::sleep(Duration::from_millis(2));
            }
            qemu.kill()?;
            let status = qemu.wait()?;
            ensure!(is_time(), "the guest was stopped after {:?}", self.limit);
            Ok(status)
        };
        self.boot(command, cut).map(drop)
    }

    pub fn exchange(&self) -> &Path {
        &self.exchange
    }

    fn boot(
        &self,
        command: &mut Command,
        wait: impl FnOnce(&mut Child) -> Result<ExitStatus>,
    ) -> Result<Outcome> {
        for stale in [".status", qemu::CONSOLE] {
            cache::remove(&self.exchange.join(stale))?;
        }
        let mut script = Vec::new();
        if let Some(helper) = &self.zfs_helper {
            let tools = self.kernel.directory().join("zfs/bin");
            script.extend(format!("PATH={}:$PATH\n{POOL_SCRIPT}", tools.display()).bytes());
            command.env("TURNPOINT_ZFS_HELPER", helper);
        }
        if let Some(firecracker) = &self.firecracker {
            script.extend(b"modprobe kvm_amd || exit\n");
            command.env(layout::FIRECRACKER, firecracker).env("TURNPOINT_TEST_MICROVMS", "1");
        }
        let patience = if self.firecracker.is_some() { SLOWED_PATIENCE_S } else { PATIENCE_S };
        command.envs(["TURNPOINT_TEST_PATIENCE_S", "CASE_TIMEOUT_S"].map(|name| (name, patience)));
        script.extend(job::script(command));
        fs::write(self.exchange.join(".job"), script)?;
        let mut qemu = qemu::boot(self.kernel, &self.exchange, self.firecracker.is_some());
        let echo: Box<dyn Write + Send> = match &self.log {
            Some(log) => Box::new(log.try_clone()?),
            None => Box::new(io::stdout()),
        };
        libtest::run_and_wait(&mut qemu, echo, |qemu| {
            wait(qemu).map_err(|error| self.with_console(&error))
        })
    }

    /// Any exit code but 0 is an error.
    pub fn check(&self, command: &mut Command) -> Result<()> {
        let status = self.run(command)?.status;
        ensure!(status.success(), "it failed in the guest ({status})");
        Ok(())
    }

    /// Keeps the log under a name of its own, since the next boot writes another.
    fn with_console(&self, error: &anyhow::Error) -> anyhow::Error {
        let keep = || {
            let log = fs::read(self.exchange.join(qemu::CONSOLE))?;
            let mut name = tempfile::Builder::new();
            let kept = name.prefix("failed-").suffix(".log").tempfile_in(&self.exchange)?.keep()?.1;
            fs::write(&kept, &log)?;
            let log = String::from_utf8_lossy(&log);
            // The cause comes before a panic's first line, and only a stack trace after it.
            let cause = log.split_inclusive("Kernel panic").next().unwrap_or_default();
            eprintln!("\nThe end of the guest's console:\n{}\n", tail(cause));
            anyhow::Ok(kept)
        };
        match keep() {
            Ok(log) => anyhow!("{error:#}; its console is in {}", log.display()),
            Err(_) => anyhow!("{error:#}"),
        }
    }
}

/// Waits for QEMU, and returns the job's status. QEMU's own is 0 even after a panic.
fn watch(
    qemu: &mut Child,
    exchange: &Path,
    limit: Duration,
    pulse_limit: Duration,
) -> Result<ExitStatus> {
    let started = Instant::now();
    let (mut pulse, mut last_pulse) = (None, started);
    let status = loop {
        if let Some(status) = qemu.try_wait()? {
            break status;
        }
        let touched = exchange.join(".pulse").metadata().and_then(|file| file.modified()).ok();
        if touched != pulse {
            (pulse, last_pulse) = (touched, Instant::now());
        }
        let is_hung = last_pulse.elapsed() > pulse_limit;
        if is_hung || started.elapsed() > limit {
            qemu.kill()?;
            qemu.wait()?;
            ensure!(!is_hung, "the guest hung: it gave no sign of life for {pulse_limit:?}");
            bail!("the guest was stopped after {limit:?}; `--timeout` allows more");
        }
        thread::sleep(POLL);
    };
    ensure!(status.success(), "QEMU failed ({status})");
    let code = fs::read_to_string(exchange.join(".status")).ok();
    let code = code.and_then(|code| code.trim().parse::<u8>().ok());
    let code = code.context("the guest panicked or stopped before its job ended")?;
    Ok(ExitStatus::from_raw(i32::from(code) << 8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_guest_that_reports_and_stops_has_a_status() {
        let (short, long) = (Duration::from_millis(200), Duration::from_secs(120));
        for (guest, limit, pulse_limit, expected) in [
            ("echo 0 >.status", long, long, "exit status: 0"),
            ("echo 101 >.status", long, long, "exit status: 101"),
            ("true", long, long, "the guest panicked"),
            (": >.status", long, long, "the guest panicked"),
            ("echo 0 >.status; exit 1", long, long, "QEMU failed"),
            ("echo 0 >.status; exec sleep 600", long, short, "the guest hung"),
            ("exec sleep 600", short, long, "the guest was stopped"),
        ] {
            let exchange = tempfile::tempdir().unwrap();
            let mut shell = Command::new("sh");
            let mut qemu = shell.args(["-c", guest]).current_dir(&exchange).spawn().unwrap();
            let ended = watch(&mut qemu, exchange.path(), limit, pulse_limit);
            let said = ended.map_or_else(|error| error.to_string(), |status| status.to_string());
            assert!(said.starts_with(expected), "{guest}: {said}");
        }
    }
}
