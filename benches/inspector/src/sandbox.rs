//! A sandbox, driven through the command line. It is removed when dropped.

use std::{fs, path::Path, process::Command, thread::sleep, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Options,
    daemon::Daemon,
    process::{Run, wait_until},
};

/// The plainest survivor.
pub const SLEEP: &[&str] = &["sleep", "86400"];

pub struct Sandbox<'a> {
    daemon: &'a Daemon,
    name: String,
    init_pid: u64,
}

#[derive(Deserialize)]
pub struct Turn {
    verdict: String,
    reason: String,
    checkpoint_ms: f64,
}

impl<'a> Sandbox<'a> {
    pub fn create(daemon: &'a Daemon, name: &str, rootfs: &Path) -> Result<Self> {
        let created: Value =
            json(daemon.command(&["create", name, "--json", "--rootfs"]).arg(rootfs))?;
        let init_pid = created["init_pid"].as_u64().context("`create` named no init")?;
        Ok(Self { daemon, name: name.to_owned(), init_pid })
    }

    /// One in which `survivor` has started, gone to sleep and been saved.
    pub fn at_rest(
        daemon: &'a Daemon,
        name: &str,
        rootfs: &Path,
        survivor: &[&str],
    ) -> Result<Self> {
        let sandbox = Self::create(daemon, name, rootfs)?;
        let job = sandbox.start(survivor)?;
        wait_until(&format!("sandbox {name} has a turn with the verdict `none`"), || {
            sleep(Duration::from_millis(500));
            Ok(sandbox.turn()?.verdict == "none")
        })?;
        sandbox.require_running(job)?;
        Ok(sandbox)
    }

    fn command(&self, verb: &str, arguments: &[&str]) -> Command {
        self.daemon.command(&[&[verb, &self.name], arguments].concat())
    }

    pub fn sh(&self, script: &str) -> Result<()> {
        self.command("exec", &["--", "sh", "-ec", script]).run().map(drop)
    }

    pub fn upload(&self, local: &Path, path: &str) -> Result<()> {
        self.command("upload", &[]).arg(local).arg(path).run().map(drop)
    }

    /// Starts a background job, and returns its number.
    pub fn start(&self, command: &[&str]) -> Result<u64> {
        let started: Value =
            json(self.command("exec", &["--json", "--detach", "--"]).args(command))?;
        started["command"].as_u64().context("`exec` named no job")
    }

    /// Fails if the job had ended by itself.
    pub fn stop(&self, job: u64) -> Result<()> {
        self.require_running(job)?;
        self.command("signal", &[&job.to_string(), "KILL"]).run()?;
        wait_until("a killed job has ended", || Ok(!self.is_running(job)?))
    }

    fn is_running(&self, job: u64) -> Result<bool> {
        let jobs: Vec<Value> = json(&mut self.command("jobs", &["--json"]))?;
        Ok(jobs.iter().any(|one| one["command"] == job && one["exit"].is_null()))
    }

    fn require_running(&self, job: u64) -> Result<()> {
        if self.is_running(job)? {
            return Ok(());
        }
        let output = self.command("attach", &[&job.to_string()]).output()?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        bail!("the job in sandbox {} ended early: {}", self.name, stderr.trim())
    }

    /// Ends the turn, and waits until it is durable.
    pub fn turn(&self) -> Result<Turn> {
        json(&mut self.command("turn", &["--wait", "--json"]))
    }

    /// Plays one read-only turn, and returns how long its verdict took.
    pub fn verdict_ms(&self, options: &Options) -> Result<f64> {
        sleep(Duration::from_millis(options.think_ms));
        self.command("exec", &["--", "cat", "/etc/passwd"]).run()?;
        let Turn { verdict, reason, checkpoint_ms } = self.turn()?;
        let name = &self.name;
        ensure!(verdict == "none", "a read-only turn in {name} was saved as {verdict}: {reason}");
        Ok(checkpoint_ms)
    }

    /// One round of read-only turns.
    pub fn verdicts_ms(&self, options: &Options) -> Result<Vec<f64>> {
        (0..options.turns).map(|_| self.verdict_ms(options)).collect()
    }

    /// All the CPU time that its processes have had, in user space and in the kernel.
    pub fn cpu_ms(&self) -> Result<f64> {
        let listing = fs::read_to_string(format!("/proc/{}/cgroup", self.init_pid))?;
        let cgroup = listing.lines().find_map(|line| line.strip_prefix("0::/"));
        let cgroup = cgroup.context("the sandbox has no v2 cgroup")?;
        let stat = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
            .into_iter()
            .find_map(|root| fs::read_to_string(format!("{root}/{cgroup}/cpu.stat")).ok())
            .with_context(|| format!("cgroup {cgroup} has no cpu.stat"))?;
        let usage_us = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
        Ok(usage_us.context("cpu.stat has no usage_usec")?.parse::<f64>()? / 1e3)
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        // If this fails, the purge at the end removes it.
        let _ = self.command("rm", &[]).run();
    }
}

fn json<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    serde_json::from_str(&command.run()?)
        .with_context(|| format!("cannot read what {command:?} printed"))
}
