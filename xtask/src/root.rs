//! Becoming root for the steps that need it. Cargo never runs through sudo, so it uses the caller's
//! own toolchain and leaves no file of root's in the checkout or the home directory.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{search_path, which};

/// Variables that sudo would drop: the project's, cargo's, and those that say how to download.
const KEPT_PREFIXES: &[&str] = &["TURNPOINT_", "RUST_", "CARGO_MANIFEST_DIR", "SSL_CERT_", "PIP_"];
const KEPT_SUFFIXES: &[&str] = &["_proxy", "_PROXY"];

pub fn is_root() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// A command that runs `program` as root, with `variables` set.
pub fn command(program: impl AsRef<OsStr>, variables: &[(&str, &OsStr)]) -> Result<Command> {
    if is_root() {
        let mut command = Command::new(program);
        command.env("PATH", search_path()).envs(variables.iter().copied());
        return Ok(command);
    }
    let sudo = which("sudo").context("this needs root: install sudo, or run it as root")?;
    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names: Vec<String> = inherited.filter(|name| is_kept(name)).collect();
    names.extend(variables.iter().map(|&(name, _)| name.to_owned()));
    let mut command = Command::new(sudo);
    if !names.is_empty() {
        command.arg(format!("--preserve-env={}", names.join(",")));
    }
    command.envs(variables.iter().copied()).arg("--").arg(program);
    Ok(command)
}

fn is_kept(name: &str) -> bool {
    KEPT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || KEPT_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}
