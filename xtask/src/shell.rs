//! Running other programs, with errors that name them.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// How much of a failed program's output is shown.
const TAIL_LINES: usize = 30;

/// More directories for [`which`] to search, in a variable that survives sudo.
pub const EXTRA_PATH: &str = "TURNPOINT_XTASK_PATH";

pub trait Run {
    /// Runs with its output on the terminal.
    fn run(&mut self) -> Result<()>;
    /// Returns its standard output. Its output is shown only if it fails.
    fn read(&mut self) -> Result<String>;
    /// Whether it starts and exits with 0. Its output is dropped.
    fn succeeds(&mut self) -> bool;
    /// The program's name, for messages.
    fn name(&self) -> String;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {}", self.name()))?;
        ensure!(status.success(), "{} failed ({status})", self.name());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot start {}", self.name()))?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        ensure!(
            output.status.success(),
            "{} failed ({}):\n{}",
            self.name(),
            output.status,
            tail(&(stdout + &String::from_utf8_lossy(&output.stderr)))
        );
        Ok(stdout)
    }

    fn succeeds(&mut self) -> bool {
        self.stdin(Stdio::null()).output().is_ok_and(|output| output.status.success())
    }

    fn name(&self) -> String {
        let program = Path::new(self.get_program());
        program.file_name().unwrap_or(program.as_os_str()).to_string_lossy().into_owned()
    }
}

/// The last lines of a log.
pub fn tail(log: &str) -> String {
    let lines: Vec<&str> = log.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

/// `PATH`, and after it the directories that Debian gives only to root's login shell.
pub fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

pub fn which(program: &str) -> Option<PathBuf> {
    let paths = [Some(search_path()), env::var_os(EXTRA_PATH)];
    let directories = paths.iter().flatten().flat_map(env::split_paths).filter(|d| d.is_absolute());
    directories.map(|directory| directory.join(program)).find(|file| {
        file.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_names_the_program_and_shows_its_last_words() {
        let mut failing = Command::new("/bin/sh");
        let error = failing.args(["-c", "seq 100; echo broken >&2; exit 3"]).read().unwrap_err();
        let message = error.to_string();
        assert!(message.starts_with("sh failed (exit status: 3):\n72\n"), "{message}");
        assert!(message.ends_with("100\nbroken"), "{message}");
    }
}
