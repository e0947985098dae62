//! Debian's `docker-registry`. It is unpacked and not installed, which would start it as a service.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use crate::layout;
use crate::shell::Run;

const SCRIPT: &str =
    "apt-get download docker-registry || { apt-get update; apt-get download docker-registry; }
    dpkg-deb --extract docker-registry_*.deb . && cp usr/bin/docker-registry \"$0\"";

pub fn step() -> Step {
    Step {
        name: "registry",
        description: "Debian's docker-registry, not as a service".into(),
        destination: layout::registry(),
        packages: &[],
        recipe: vec![SCRIPT.into()],
        works: |registry| Command::new(registry).arg("--version").succeeds(),
        make,
    }
}

fn make(workshop: &Workshop, binary: &Path) -> Result<()> {
    workshop.run(Command::new("sh").args(["-c", SCRIPT]).arg(binary).current_dir(&workshop.scratch))
}
