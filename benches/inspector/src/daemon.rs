//! The run's own daemon and scratch folder, from their start to the removal of all that they hold.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail};

use crate::{
    Options,
    process::{Run, wait_until},
};

pub struct Daemon {
    /// Holds the state directory, and whatever else the run writes.
    pub scratch: PathBuf,
    bin: PathBuf,
    /// `None` once the clean-up has begun.
    process: Option<Child>,
}

impl Daemon {
    pub fn start(options: &Options) -> Result<Self> {
        // Not /tmp, which is often memory: the daemon may make a filesystem image here.
        let scratch = tempfile::Builder::new().prefix("turnpoint-bench-").tempdir_in("/var/tmp")?;
        let log = scratch.path().join("daemon.log");
        let mut daemon =
            Self { scratch: scratch.path().to_owned(), bin: options.bin.clone(), process: None };
        let mut serve = daemon.command(&["serve", "--criu"]);
        serve.arg(&options.criu).stdin(Stdio::null()).stdout(Stdio::null());
        let process = serve.stderr(File::create(&log)?).spawn();
        daemon.process = Some(process.context("cannot start `turnpoint serve`")?);
        // From here on something may be mounted in it, so it must not go before a purge.
        let _ = scratch.keep();

        wait_until("the daemon is ready", || {
            if let Some(Some(status)) = daemon.process.as_mut().map(Child::try_wait).transpose()? {
                bail!("the daemon ended ({status}): {}", fs::read_to_string(&log)?.trim());
            }
            Ok(daemon.command(&["status"]).run().is_ok())
        })?;
        Ok(daemon)
    }

    pub fn pid(&self) -> Result<u32> {
        self.process.as_ref().map(Child::id).context("the daemon was stopped")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.bin);
        command.arg("--state-dir").arg(self.scratch.join("state")).args(arguments);
        command
    }

    pub fn clean_up(&mut self) -> Result<()> {
        let Some(mut process) = self.process.take() else { return Ok(()) };
        process.kill()?;
        process.wait()?;
        let scratch = self.scratch.display();
        let left = || format!("cannot clean up, so {scratch} is left");
        if self.scratch.join("state").exists() {
            self.command(&["purge", "--yes"]).run_uninterrupted().with_context(left)?;
        }
        fs::remove_dir_all(&self.scratch).with_context(left)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Err(error) = self.clean_up() {
            eprintln!("{error:#}");
        }
    }
}
