//! The host's own packages.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, which};

pub const TO_BUILD: &[&str] = &["build-essential", "pkg-config"];
pub const TO_RUN: &[&str] = &["btrfs-progs", "iproute2", "mount", "util-linux"];
pub const TO_TEST: &[&str] =
    &["curl", "git", "iptables", "openssl", "procps", "python3", "runc", "zstd"];

/// Those of `wanted` that are not fully installed.
pub fn missing(wanted: Vec<&str>) -> Result<Vec<&str>> {
    ensure!(
        which("apt-get").is_some(),
        "set-up needs Debian or Ubuntu; docs/development.md lists what it installs"
    );
    let format = "--showformat=${Package} ${db:Status-Status}\n";
    Ok(absent(wanted, &Command::new("dpkg-query").args(["--show", format]).read()?))
}

fn absent<'a>(mut wanted: Vec<&'a str>, listing: &str) -> Vec<&'a str> {
    wanted.sort_unstable();
    wanted.dedup();
    let installed: Vec<_> = listing.lines().filter_map(|l| l.strip_suffix(" installed")).collect();
    wanted.retain(|package| !installed.contains(package));
    wanted
}

pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    println!("Installing packages with apt");
    // One dead third-party source fails the update, though the lists that matter have arrived.
    if let Err(error) = apt_get("update").read() {
        eprintln!("warning: going on with the package lists at hand, since {error:#}");
    }
    let mut install = apt_get("install");
    install.args(["--yes", "--no-install-recommends", "--no-remove"]).args(packages);
    install.read().map(drop).context("cannot install packages")
}

fn apt_get(verb: &str) -> Command {
    let mut apt_get = Command::new("apt-get");
    apt_get.env("DEBIAN_FRONTEND", "noninteractive");
    // Ubuntu would otherwise restart the machine's services after an install.
    apt_get.env("NEEDRESTART_SUSPEND", "1");
    apt_get.args(["-o", "DPkg::Lock::Timeout=600", "-o", "Acquire::Retries=3", verb]);
    apt_get
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_counts_only_when_fully_installed() {
        let listing =
            "curl installed\nmake half-installed\nmount config-files\nxz-utils installed\n";
        let wanted = vec!["xz", "mount", "curl", "make", "xz"];
        assert_eq!(absent(wanted, listing), ["make", "mount", "xz"]);
    }
}
