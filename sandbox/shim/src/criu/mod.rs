//! Finds CRIU, and dumps and restores through `criu swrk`.

pub mod entries;
mod explain;
mod requests;
mod rpc;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub use explain::describe_process;
pub use requests::Mount;
pub use rpc::{Moment, Worker};

use crate::{Context, Error, Result};

/// Older ones fail on current kernels.
const OLDEST_VERSION: [u32; 3] = [4, 2, 1];
/// By set-up, and by the package.
const INSTALLED: [&str; 2] = ["/usr/local/lib/turnpoint/criu", "/usr/lib/turnpoint/criu"];

#[derive(Clone, Debug)]
pub struct Criu {
    path: PathBuf,
}

impl Criu {
    /// The chosen CRIU, or else one that came with Turnpoint, or else the one on `PATH`; and its
    /// version, which is new enough.
    pub fn find(chosen: Option<&Path>) -> Result<(Self, String)> {
        let unfit = |found: String| Error::UnfitCriu { found };
        let search = std::env::var_os("PATH").unwrap_or_default();
        let usual = std::env::split_paths(&search).map(|directory| directory.join("criu"));
        let path = match chosen {
            Some(path) => std::path::absolute(path).ok(),
            None => {
                INSTALLED.map(PathBuf::from).into_iter().chain(usual).find(|path| path.is_file())
            }
        };
        let path = path.ok_or_else(|| unfit("CRIU is not installed".into()))?;
        let output = Command::new(&path).arg("--version").stdin(Stdio::null()).output();
        let output =
            output.map_err(|cause| unfit(format!("cannot run {}: {cause}", path.display())))?;
        let text = String::from_utf8_lossy(&output.stdout);
        match text.lines().find_map(|line| line.strip_prefix("Version: ")) {
            Some(version) if is_new_enough(version) => Ok((Self { path }, version.to_owned())),
            Some(version) => Err(unfit(format!("{} is CRIU {version}", path.display()))),
            None => Err(unfit(format!("{} does not say that it is CRIU", path.display()))),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// CRIU's own test of the kernel.
    pub fn check(&self) -> Result<()> {
        let mut command = Command::new(&self.path);
        let output = command.args(["--no-default-config", "check"]).output().context("run CRIU")?;
        if output.status.success() {
            return Ok(());
        }
        Err(Error::new(
            "pass `criu check`",
            explain::errors(&String::from_utf8_lossy(&output.stderr)),
        ))
    }
}

fn is_new_enough(version: &str) -> bool {
    let numbers =
        version.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse::<u32>().ok());
    numbers.ge(OLDEST_VERSION)
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_by_number() {
        let verdicts = ["3.17.1", "4.1.1", "4.2", "", "4.2.1", "4.2.1-1", "4.10", "5.0"];
        let fit = [false, false, false, false, true, true, true, true];
        assert_eq!(verdicts.map(super::is_new_enough), fit);
    }
}
