//! PostgreSQL and SeaweedFS, from conda-forge. Debian 12 lacks one, and would start the other as a service.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use crate::shell::Run;
use crate::{conda, layout};

const PACKAGES: [&str; 2] = ["postgresql", "seaweedfs"];

pub fn step() -> Step {
    Step {
        name: "services",
        description: "PostgreSQL and SeaweedFS, from conda-forge, not as services".into(),
        destination: layout::services(),
        packages: &[],
        recipe: PACKAGES.map(str::to_owned).into(),
        works: |folder| Command::new(folder.join("bin/postgres")).arg("--version").succeeds(),
        make,
    }
}

fn make(workshop: &Workshop, folder: &Path) -> Result<()> {
    workshop.run(conda::create_for(folder, &layout::services())?.args(PACKAGES))
}
