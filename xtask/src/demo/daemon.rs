//! The demo's own daemon, from its start to the removal of all that it made.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::cli::{Cli, wait_or_kill};
use crate::cache;
use crate::shell::tail;

const START_LIMIT: Duration = Duration::from_secs(120);
const STOP_LIMIT: Duration = Duration::from_secs(30);
const LOG: &str = "daemon.log";

pub struct Daemon {
    pub cli: Cli,
    /// Holds the state directory and the log.
    directory: PathBuf,
    /// `None` once the clean-up has begun.
    process: Option<Child>,
}

impl Daemon {
    pub fn start(turnpoint: &Path, interrupted: Arc<AtomicBool>) -> Result<Self> {
        // Not /tmp, which is often memory: the daemon may make a filesystem image here.
        let directory =
            tempfile::Builder::new().prefix("turnpoint-demo-").tempdir_in("/var/tmp")?;
        let state = directory.path().join("state");
        let cli = Cli { binary: turnpoint.to_owned(), state, interrupted };
        let log = File::create(directory.path().join(LOG))?;
        let mut serve = cli.command(&["serve"]);
        serve.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let process = serve.spawn().context("cannot start `turnpoint serve`")?;
        Ok(Self { cli, directory: directory.keep(), process: Some(process) })
    }

    pub fn wait_until_ready(&mut self) -> Result<()> {
        let started = Instant::now();
        while let Err(error) = self.cli.call(&["status"]) {
            ensure!(!self.cli.is_interrupted(), error);
            if let Some(status) = self.process.as_mut().context("it was stopped")?.try_wait()? {
                bail!("the daemon ended ({status}); `turnpoint doctor` checks this machine");
            }
            ensure!(started.elapsed() < START_LIMIT, "the daemon did not get ready: {error:#}");
            thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    pub fn show_log(&self) {
        if let Ok(log) = fs::read_to_string(self.directory.join(LOG))
            && !log.is_empty()
            && !self.cli.is_interrupted()
        {
            eprintln!("\nThe end of the daemon's log:\n{}\n", tail(&log));
        }
    }

    pub fn clean_up(&mut self) -> Result<()> {
        let Some(mut process) = self.process.take() else { return Ok(()) };
        // No signal sets this new flag, so a second Ctrl-C cannot cut the clean-up short.
        self.cli.interrupted = Arc::default();
        if process.try_wait()?.is_none() {
            // SAFETY: the call has no preconditions. The child is not reaped, so the pid is its own.
            unsafe { libc::kill(process.id().cast_signed(), libc::SIGTERM) };
            wait_or_kill(&mut process, STOP_LIMIT, || false)?;
        }
        if self.cli.state.exists() {
            // After a failure the directory stays, since things may still be mounted in it.
            self.cli.call(&["purge", "--yes"]).with_context(|| {
                let (binary, state) = (self.cli.binary.display(), self.cli.state.display());
                format!("to finish cleaning up, run `{binary} purge --yes --state-dir {state}`")
            })?;
        }
        cache::remove(&self.directory)
    }
}

/// For a panic, such as printing causes once the terminal or pipe is gone.
impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.clean_up();
    }
}
