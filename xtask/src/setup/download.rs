//! Downloads that are pinned by their digest.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::step::Workshop;
use crate::digest;

/// Unpacks into the scratch directory the first of `urls` that has the right content.
pub fn unpack(workshop: &Workshop, urls: &[&str], sha256: &str) -> Result<()> {
    let archive = workshop.scratch.join("archive");
    let mut failures = Vec::new();
    for url in urls {
        match fetch(workshop, url, sha256, &archive) {
            Ok(()) => {
                let mut tar = Command::new("tar");
                tar.args(["--extract", "--no-same-owner", "--file"]).arg(&archive);
                return workshop.run(tar.current_dir(&workshop.scratch));
            }
            Err(error) => failures.push(format!("{url}: {error:#}")),
        }
    }
    bail!("no download worked; check the network and any proxy:\n  {}", failures.join("\n  "))
}

fn fetch(workshop: &Workshop, url: &str, sha256: &str, file: &Path) -> Result<()> {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "3"]);
    curl.args(["--connect-timeout", "30", "--max-time", "600", "--output"]).arg(file).arg(url);
    workshop.run(&mut curl)?;
    let found = digest::of(&fs::read(file)?);
    ensure!(found == sha256, "its SHA-256 is {found}, not {sha256}");
    Ok(())
}
