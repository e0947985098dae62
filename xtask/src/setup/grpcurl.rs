//! grpcurl, the stock client with which the tests drive the API. Debian 12 does not package it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::download;
use super::step::{Step, Workshop};
use crate::shell::{Run, which};
use crate::{conda, layout};

const VERSION: &str = "1.9.3";
const RELEASE: &str = "https://github.com/fullstorydev/grpcurl/releases/download/v1.9.3/grpcurl_1.9.3_linux_x86_64.tar.gz";
const RELEASE_SHA256: &str = "a926b62a85787ccf73ef8736b3ae554f1242e39d92bb8767a79d6dd23b11d1d5";

pub fn step() -> Step {
    Step {
        name: "grpcurl",
        description: "grpcurl".into(),
        destination: layout::grpcurl(),
        packages: &["ca-certificates", "curl"],
        recipe: vec![VERSION.into()],
        works: |grpcurl| Command::new(grpcurl).arg("-version").succeeds(),
        make,
    }
}

fn make(workshop: &Workshop, binary: &Path) -> Result<()> {
    let found = obtain(workshop).context("put a grpcurl on PATH, and set-up will use that")?;
    fs::copy(found, binary)?;
    Ok(())
}

fn obtain(workshop: &Workshop) -> Result<PathBuf> {
    if let Some(installed) = which("grpcurl") {
        return Ok(installed);
    }
    if conda::is_available() {
        let prefix = workshop.scratch.join("conda");
        conda::install(&format!("grpcurl={VERSION}"), &prefix)?;
        return Ok(prefix.join("bin/grpcurl"));
    }
    download::unpack(workshop, &[RELEASE], RELEASE_SHA256)?;
    Ok(workshop.scratch.join("grpcurl"))
}
