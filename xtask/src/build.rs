//! One build of the workspace, and the executables that it made.
//!
//! Cargo picks a dependency's features from the packages that it is asked for, so building or
//! testing them one by one would compile the same dependencies several times over. The whole
//! workspace is always selected, and test executables are then run directly.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::layout::{self, Layout};
use crate::shell::Run;

const PRODUCT: &str = "turnpoint";
pub const ZFS_HELPER: &str = "turnpoint-zfs";

#[derive(Args, Clone, Copy)]
pub struct Profile {
    /// Use an optimised build
    #[arg(long)]
    release: bool,
}

impl Profile {
    pub const RELEASE: Self = Self { release: true };

    pub fn folder(self) -> &'static str {
        if self.release { "release" } else { "debug" }
    }

    pub fn flag(self) -> &'static str {
        if self.release { "--profile=release" } else { "--profile=dev" }
    }
}

pub struct Built {
    pub turnpoint: PathBuf,
    pub tests: Vec<TestProgram>,
}

pub struct TestProgram {
    /// The name of its cargo target.
    pub name: String,
    /// Its package's directory.
    pub package: PathBuf,
    pub executable: PathBuf,
}

/// Builds `turnpoint`, and whatever else the cargo flags in `targets` select.
pub fn workspace(layout: &Layout, profile: Profile, targets: &[&str]) -> Result<Built> {
    let mut cargo = layout.cargo();
    cargo.args(["build", "--workspace", profile.flag(), "--bin", PRODUCT]).args(targets);
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = cargo.output().context("cannot start cargo")?;
    ensure!(output.status.success(), "the workspace does not build; cargo's errors are above");
    parse(&String::from_utf8_lossy(&output.stdout))
}

/// Builds the ZFS helper, which only that feature has. It finds its libraries where set-up put them.
pub fn zfs_helper(layout: &Layout, profile: Profile) -> Result<PathBuf> {
    let mut cargo = zfs_helper_cargo(layout, "rustc");
    let libraries = layout::zfs_libraries();
    cargo.args([profile.flag(), "--bin", ZFS_HELPER, "--"]);
    cargo
        .arg(format!("-Clink-arg=-Wl,--disable-new-dtags,-rpath,{}", libraries.display()))
        .run()?;
    Ok(layout.target.join(profile.folder()).join(ZFS_HELPER))
}

pub fn zfs_helper_cargo(layout: &Layout, verb: &str) -> Command {
    let mut cargo = layout.cargo();
    cargo.args([verb, "--package", ZFS_HELPER, "--features", "libzfs"]);
    cargo.env("PKG_CONFIG_PATH", layout::zfs_libraries());
    cargo
}

fn parse(messages: &str) -> Result<Built> {
    let (mut turnpoint, mut tests) = (None, Vec::new());
    for message in messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        let Some(executable) = message["executable"].as_str().map(PathBuf::from) else { continue };
        let name = message["target"]["name"].as_str().context("cargo named no target")?;
        if message["profile"]["test"] == true {
            let package = message["manifest_path"].as_str().map(Path::new).and_then(Path::parent);
            let package = package.context("cargo named no manifest")?.to_owned();
            tests.push(TestProgram { name: name.to_owned(), package, executable });
        } else if name == PRODUCT {
            turnpoint = Some(executable);
        }
    }
    tests.sort_by(|a, b| (&a.package, &a.name).cmp(&(&b.package, &b.name)));
    Ok(Built { turnpoint: turnpoint.context("cargo built no turnpoint binary")?, tests })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tells_the_product_from_its_own_unit_tests() {
        let artifact = |executable: Option<&str>, test: bool| {
            json!({
                "manifest_path": "/repo/cli/Cargo.toml",
                "target": { "name": "turnpoint" },
                "profile": { "test": test },
                "executable": executable,
            })
        };
        let messages =
            [artifact(None, false), artifact(Some("/bin"), false), artifact(Some("/unit"), true)];
        let built = parse(&messages.map(|message| message.to_string()).join("\n")).unwrap();
        assert_eq!(built.turnpoint, Path::new("/bin"));
        let [test] = &built.tests[..] else { panic!("expected one test program") };
        assert_eq!(test.package, Path::new("/repo/cli"));
        assert_eq!(test.executable, Path::new("/unit"));
    }
}
