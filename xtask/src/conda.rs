//! Tools that Debian and rustup may lack, taken from conda-forge where micromamba is installed.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache;
use crate::shell::{Run, which};

pub fn is_available() -> bool {
    which("micromamba").is_some()
}

/// Installs a package as the directory `prefix`. It must not depend on where it is installed.
pub fn install(package: &str, prefix: &Path) -> Result<()> {
    let micromamba = which("micromamba").context("micromamba is not installed")?;
    println!("Installing {package} from conda-forge");
    cache::publish(prefix, |partial| create(&micromamba, partial).arg(package).read().map(drop))
}

/// Makes a folder that works once it has been renamed to `destination`. It still needs its packages.
pub fn create_for(folder: &Path, destination: &Path) -> Result<Command> {
    let micromamba = which("micromamba")
        .context("micromamba is not on the PATH; see https://mamba.readthedocs.io to install it")?;
    let mut create = create(&micromamba, folder);
    create.arg("--relocate-prefix").arg(destination);
    Ok(create)
}

/// It still needs its packages.
pub fn create(micromamba: &Path, prefix: &Path) -> Command {
    let mut create = Command::new(micromamba);
    create
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    create
}
