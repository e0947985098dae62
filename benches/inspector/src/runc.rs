//! The baseline: a container of runc's, from its default spec. It is deleted when dropped.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Options, criu_stats, process::Run};

/// Root's own `PATH` may lack these, where Debian puts runc and iptables.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/sbin:/sbin";

pub struct Container {
    /// Also the name of its cgroups, so no other run may have it.
    id: String,
    bundle: PathBuf,
}

pub fn require() -> Result<()> {
    // With no iptables, CRIU cannot lock the container's network.
    for program in ["runc", "iptables-restore"] {
        ensure!(
            std::env::split_paths(&search_path()).any(|folder| folder.join(program).exists()),
            "the `verdict` part needs {program}; install it with \
             `apt-get install --no-install-recommends runc iptables`, or name the other parts"
        );
    }
    Ok(())
}

fn search_path() -> String {
    format!("{}:{SYSTEM_PATH}", std::env::var("PATH").unwrap_or_default())
}

impl Container {
    pub fn start(options: &Options, scratch: &Path, name: &str, command: &[&str]) -> Result<Self> {
        let id = format!("turnpoint-bench-{}-{name}", std::process::id());
        let bundle = scratch.join(&id);
        fs::create_dir_all(bundle.join("bin"))?;
        // Since 1.2, runc ignores `--criu` and looks only on `PATH`.
        symlink(&options.criu, bundle.join("bin/criu"))?;
        let container = Self { id, bundle };

        container.runc(&["spec"]).run()?;
        let config = container.bundle.join("config.json");
        let mut spec: Value = serde_json::from_slice(&fs::read(&config)?)?;
        // The default spec mounts it read-only.
        spec["root"]["path"] = serde_json::to_value(&options.rootfs)?;
        spec["process"]["args"] = json!(command);
        spec["process"]["terminal"] = json!(false);
        fs::write(config, spec.to_string())?;

        // The container inherits these streams, and a file of the host's would fail its dump.
        let mut run = container.runc(&["--log", "runc.log", "run", "--detach", &container.id]);
        let status =
            run.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        ensure!(status.success(), "runc cannot start {name}: {}", container.errors("runc.log"));
        Ok(container)
    }

    /// Returns how long CRIU says that it was frozen, in milliseconds.
    pub fn checkpoint(&self) -> Result<f64> {
        let dump = self.bundle.join("dump");
        let mut checkpoint = self.runc(&["checkpoint", "--leave-running"]);
        checkpoint.arg("--image-path").arg(&dump).arg("--work-path").arg(&dump).arg(&self.id);
        checkpoint.run().with_context(|| self.errors("dump/dump.log"))?;
        let times = criu_stats::frozen_ms(&fs::read(dump.join("stats-dump"))?);
        fs::remove_dir_all(dump)?;
        times.context("CRIU's stats-dump has no frozen time")
    }

    /// A checkpoint that files could be saved with: it is paused from before the dump until after.
    pub fn paused_ms(&self) -> Result<f64> {
        self.runc(&["pause", &self.id]).run()?;
        let start = Instant::now();
        self.checkpoint()?;
        let paused = start.elapsed();
        self.runc(&["resume", &self.id]).run()?;
        Ok(paused.as_secs_f64() * 1e3)
    }

    fn runc(&self, arguments: &[&str]) -> Command {
        let mut runc = Command::new("runc");
        runc.env("PATH", format!("{}/bin:{}", self.bundle.display(), search_path()));
        runc.current_dir(&self.bundle).arg("--root").arg(self.bundle.join("state")).args(arguments);
        runc
    }

    /// The log goes with the scratch folder, so what it says must be in the error.
    fn errors(&self, log: &str) -> String {
        let log = fs::read_to_string(self.bundle.join(log)).unwrap_or_default();
        let errors = log.lines().filter(|line| line.to_lowercase().contains("error"));
        errors.collect::<Vec<_>>().join("\n")
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if let Err(error) = self.runc(&["delete", "--force", &self.id]).run_uninterrupted() {
            eprintln!("cannot remove the container and cgroups {}: {error:#}", self.id);
        }
    }
}
