//! A virtual environment with what the Python package's tests and linters need.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use crate::layout;
use crate::shell::Run;

const REQUIREMENTS: &str = include_str!("../../../clients/python/requirements-dev.txt");

pub fn step() -> Step {
    Step {
        name: "python",
        description:
            "grpcio, pytest, ruff, mypy, the agent frameworks and the providers' clients, from PyPI"
                .into(),
        destination: layout::python_environment(),
        packages: &["ca-certificates", "python3-venv"],
        recipe: vec![REQUIREMENTS.into()],
        works: |folder| {
            Command::new(folder.join("bin/python")).args(["-c", "import grpc"]).succeeds()
        },
        make,
    }
}

/// It is moved afterwards, which breaks its scripts but not `python -m`.
fn make(workshop: &Workshop, folder: &Path) -> Result<()> {
    let requirements = workshop.scratch.join("requirements.txt");
    std::fs::write(&requirements, REQUIREMENTS)?;
    workshop.run(Command::new("/usr/bin/python3").args(["-m", "venv"]).arg(folder))?;
    let mut pip = Command::new(folder.join("bin/python"));
    workshop.run(pip.args(["-m", "pip", "install", "-r"]).arg(requirements))
}
