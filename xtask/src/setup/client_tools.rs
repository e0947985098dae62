//! Node.js, Temporal's server and Prometheus, from conda-forge. Debian 12 lacks one, and has another too old.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use crate::shell::Run;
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
    workshop.run(conda::create_for(folder, &layout::client_tools())?.args(PACKAGES))
}
