//! Calls `turnpoint`, and gives up on a call that hangs or is interrupted.

use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

const CALL_LIMIT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(2);

pub struct Cli {
    pub binary: PathBuf,
    pub state: PathBuf,
    /// Set by a signal.
    pub interrupted: Arc<AtomicBool>,
}

impl Cli {
    /// It runs in its own process group: on a Ctrl-C, we decide what stops and in which order.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).env("TURNPOINT_STATE_DIR", &self.state).process_group(0);
        command
    }

    /// Returns its standard output. Any exit code but 0 is an error.
    pub fn call(&self, arguments: &[&str]) -> Result<String> {
        self.call_with_input(arguments, "")
    }

    pub fn call_with_input(&self, arguments: &[&str], input: &str) -> Result<String> {
        let line = format!("`turnpoint {}`", arguments.join(" "));
        let [mut stdin, stdout, stderr] =
            [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut command = self.command(arguments);
        command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let mut child = command.spawn().with_context(|| format!("cannot start {line}"))?;
        let status = wait_or_kill(&mut child, CALL_LIMIT, || self.is_interrupted())?;
        ensure!(!self.is_interrupted(), "interrupted");
        let status = status.with_context(|| format!("{line} gave no answer in {CALL_LIMIT:?}"))?;
        ensure!(status.success(), "{line} failed ({status}): {}", content(stderr)?.trim_end());
        content(stdout)
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}

/// `None` if the child had to be killed.
pub fn wait_or_kill(
    child: &mut Child,
    limit: Duration,
    give_up: impl Fn() -> bool,
) -> Result<Option<ExitStatus>> {
    let started = Instant::now();
    while started.elapsed() < limit && !give_up() {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(POLL);
    }
    child.kill()?;
    child.wait()?;
    Ok(None)
}

fn content(mut file: fs::File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
