//! Node.js, Temporal's server and Prometheus, from conda-forge. Debian 12 lacks one, and has another too old.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::step::{Step, Workshop};
use crate::shell::{Run, which};
use crate::{conda, layout};

const PACKAGES: [&str; 3] = ["nodejs=24", "prometheus", "temporalio-cli"];

pub fn step() -> Step {
    Step {
        name: "client-tools",
        description: "Node.js, Temporal and Prometheus, from conda-forge".into(),
        destination: layout::client_tools(),
        packages: &[],
        recipe: PACKAGES.map(str::to_owned).into(),
        works: |folder| Command::new(folder.join("bin/node")).arg("--version").succeeds(),
        make,
    }
}

fn make(workshop: &Workshop, folder: &Path) -> Result<()> {
    let micromamba = which("micromamba")
        .context("micromamba is not on the PATH; see https://mamba.readthedocs.io to install it")?;
    let mut create = conda::create(&micromamba, folder);
    workshop.run(create.arg("--relocate-prefix").arg(layout::client_tools()).args(PACKAGES))
}
