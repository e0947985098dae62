//! CRIU, built from Debian's source tarball, since the packaged ones fail on recent kernels.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use anyhow::Result;

use super::download;
use super::step::{Step, Workshop};
use crate::shell::Run;

const VERSION: &str = "4.2.1";
const SHA256: &str = "29ec0ee09e296479fe7048c80980e8ef1d0684d0b0204c2b101dfea19f6725b9";
/// The pool keeps only current versions. The snapshot archive keeps every file, by its SHA-1.
const URLS: &[&str] = &[
    "https://deb.debian.org/debian/pool/main/c/criu/criu_4.2.1.orig.tar.xz",
    "https://snapshot.debian.org/file/943aa42a53e9678fee0c8cb85c544afa2d331229",
];
const MAKE_ARGUMENTS: &[&str] = &["criu", "WERROR=0"];
const PACKAGES: &[&str] = &[
    "ca-certificates",
    "curl",
    "libbsd-dev",
    "libcap-dev",
    "libnet1-dev",
    "libnftables-dev",
    "libnl-3-dev",
    "libprotobuf-c-dev",
    "libprotobuf-dev",
    "protobuf-c-compiler",
    "protobuf-compiler",
    "uuid-dev",
    "xz-utils",
];

pub fn step() -> Step {
    Step {
        name: "criu",
        description: format!("CRIU {VERSION}, built from Debian's source"),
        destination: crate::layout::CRIU.into(),
        packages: PACKAGES,
        recipe: vec![SHA256.into(), MAKE_ARGUMENTS.join(" ")],
        // An upgrade of the host can take away a library that it was linked to.
        works: |criu| Command::new(criu).arg("--version").read().is_ok_and(|v| v.contains(VERSION)),
        make,
    }
}

fn make(workshop: &Workshop, binary: &Path) -> Result<()> {
    download::unpack(workshop, URLS, SHA256)?;
    let source = workshop.scratch.join(format!("criu-{VERSION}"));
    let jobs = format!("--jobs={}", thread::available_parallelism().map_or(1, usize::from));
    workshop.run(Command::new("make").current_dir(&source).arg(jobs).args(MAKE_ARGUMENTS))?;
    fs::copy(source.join("criu/criu"), binary)?;
    Ok(())
}
