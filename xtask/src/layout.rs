//! Where things are: the repository, cargo's output and the caches.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::root;
use crate::shell::which;

/// Holds what set-up makes. Only root writes to it.
pub const CACHE: &str = "/var/cache/turnpoint-dev";
pub const CRIU: &str = "/usr/local/lib/turnpoint/criu";
/// The variable that names the one to test with.
pub const FIRECRACKER: &str = "TURNPOINT_FIRECRACKER";

pub fn demo_root() -> PathBuf {
    Path::new(CACHE).join("demo-root")
}

pub fn test_root() -> PathBuf {
    Path::new(CACHE).join("test-root")
}

pub fn image_root() -> PathBuf {
    Path::new(CACHE).join("image-root")
}

pub fn python_environment() -> PathBuf {
    Path::new(CACHE).join("python")
}

pub fn python() -> PathBuf {
    Path::new(CACHE).join("python/bin/python")
}

/// Has Node.js, Temporal and Prometheus in its `bin`.
pub fn client_tools() -> PathBuf {
    Path::new(CACHE).join("client-tools")
}

/// Has PostgreSQL and SeaweedFS in its `bin`.
pub fn services() -> PathBuf {
    Path::new(CACHE).join("services")
}

pub fn registry() -> PathBuf {
    Path::new(CACHE).join("bin/docker-registry")
}

pub fn cases_root() -> PathBuf {
    Path::new(CACHE).join("cases-root")
}

pub fn grpcurl() -> PathBuf {
    Path::new(CACHE).join("bin/grpcurl")
}

pub fn zfs_libraries() -> PathBuf {
    Path::new(CACHE).join("libzfs")
}

pub fn lab() -> PathBuf {
    Path::new(CACHE).join("lab")
}

pub fn lab_qemu() -> PathBuf {
    lab().join("qemu")
}

pub fn lab_disk() -> PathBuf {
    lab().join("disk.img")
}

/// Holds the probes' toolchain, which whoever runs cargo installs.
pub fn tool_cache() -> Result<PathBuf> {
    if root::is_root() {
        return Ok(Path::new(CACHE).join("tools"));
    }
    let caches = path_from("XDG_CACHE_HOME")?.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(caches.context("HOME is not set")?.join("turnpoint-dev/tools"))
}

pub struct Layout {
    pub repository: PathBuf,
    pub target: PathBuf,
    /// This program.
    pub xtask: PathBuf,
}

impl Layout {
    pub fn discover() -> Result<Self> {
        // Checkouts may share a target directory, so the one that runs us outranks the one that
        // built us.
        let package = path_from("CARGO_MANIFEST_DIR")?.unwrap_or(env!("CARGO_MANIFEST_DIR").into());
        let repository = package.parent().context("xtask is not inside a repository")?.to_owned();
        let target = path_from("CARGO_TARGET_DIR")?.unwrap_or_else(|| repository.join("target"));
        let xtask = env::current_exe().context("cannot find this program's own file")?;
        Ok(Self { repository, target, xtask })
    }

    /// Cargo at the repository's root, as if started from the user's shell.
    pub fn cargo(&self) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.current_dir(&self.repository).env("CARGO_TARGET_DIR", &self.target);
        // `cargo run` describes this package to us in variables. Some build scripts watch those,
        // and would run again whenever xtask and the shell took turns.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(&name);
            }
        }
        cargo
    }
}

/// The path in a variable, made absolute because children run in other directories.
pub fn path_from(variable: &str) -> Result<Option<PathBuf>> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    value.map(path::absolute).transpose().with_context(|| format!("cannot resolve {variable}"))
}

/// Set-up does not install it.
pub fn firecracker() -> Result<PathBuf> {
    let found = path_from(FIRECRACKER)?.or_else(|| path::absolute(which("firecracker")?).ok());
    found.with_context(|| format!("there is no `firecracker` on PATH, or in {FIRECRACKER}"))
}
