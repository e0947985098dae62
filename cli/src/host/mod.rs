//! The verbs that work on the host itself, and are not clients of the API.

use std::{path::Path, process::ExitCode};

#[derive(clap::Subcommand)]
pub enum Verb {
    Serve,
}

impl Verb {
    pub fn is_daemon(&self) -> bool {
        matches!(self, Self::Serve)
    }

    pub fn run(self, _state_dir: &Path, _json: bool) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not written yet")
    }
}
