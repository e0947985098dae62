//! Runs the host's own programs.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Output, Stdio},
};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

/// Root's own `PATH` may lack these, where Debian puts runc and iptables.
pub fn search_path() -> String {
    format!("{}:/usr/local/sbin:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default())
}

/// As a shell in `folder` would.
pub fn find(program: &str, folder: &Path) -> Option<PathBuf> {
    let places = if program.contains('/') {
        vec![folder.into()]
    } else {
        Vec::from_iter(std::env::split_paths(&search_path()))
    };
    places.into_iter().map(|place| place.join(program)).find(|path| path.is_file())
}

/// It is out of reach of Ctrl-C, which is for the run to act on.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path()).stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    command
}

/// Its stdout, if it succeeds.
pub async fn run(command: &mut Command) -> Result<String> {
    let line = format!(
        "{:?}",
        Vec::from_iter(
            [command.as_std().get_program()].into_iter().chain(command.as_std().get_args())
        )
    );
    let Output { status, stdout, stderr } =
        command.output().await.with_context(|| format!("cannot start {line}"))?;
    ensure!(
        status.success(),
        "{line} failed ({status}): {}",
        String::from_utf8_lossy(&stderr).trim()
    );
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}
