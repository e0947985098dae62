//! The kernel that microVMs boot, made from Debian's cloud kernel.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::lab;
use super::step::{Step, Workshop};

const SUITE: &str = "trixie";
const PACKAGES: &str = "busybox-static linux-image-cloud-amd64";
const SCRIPT: &str = include_str!("../../../kernel-assets/guest.sh");
/// Where the daemon looks for it.
const DESTINATION: &str = "/usr/local/lib/turnpoint/guest";

pub fn step() -> Step {
    Step {
        name: "guest-kernel",
        description: "Debian's cloud kernel, for microVMs".into(),
        destination: DESTINATION.into(),
        packages: &[
            "ca-certificates",
            "debian-archive-keyring",
            "kmod",
            "lz4",
            "mmdebstrap",
            "xz-utils",
            "zstd",
        ],
        recipe: [SUITE, PACKAGES, SCRIPT].map(str::to_owned).into(),
        works: |directory| directory.join("vmlinux").is_file(),
        make,
    }
}

fn make(workshop: &Workshop, directory: &Path) -> Result<()> {
    let [packages, script] = ["packages", "guest.sh"].map(|name| workshop.scratch.join(name));
    lab::unpack(workshop, SUITE, PACKAGES, &packages)?;
    fs::write(&script, SCRIPT)?;
    workshop.run(Command::new("sh").arg(script).arg(packages).arg(directory))
}
