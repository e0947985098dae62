//! A `RUSTC_WRAPPER` that makes symbol names the same in every checkout.
//!
//! Cargo hashes the absolute path of a dependency outside the workspace, as `inspector-common` is
//! for the probes, into `-C metadata`, and rustc hashes that into every symbol. Remapping paths
//! does not reach it, so this replaces it with the package's name and version.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::compile::TARGET;

const MARKER: &str = "TURNPOINT_XTASK_WRAPS_RUSTC";

/// Has `cargo` call this program in place of rustc.
pub fn install(cargo: &mut Command, xtask: &Path) {
    cargo.env("RUSTC_WRAPPER", xtask).env(MARKER, "1");
}

/// Returns `Ok` only if this process was not started as the wrapper.
pub fn become_rustc_if_asked() -> Result<()> {
    if env::var_os(MARKER).is_none() {
        return Ok(());
    }
    let mut arguments = env::args_os().skip(1);
    let rustc = arguments.next().context("the rustc wrapper was given no compiler")?;
    let package = ["CARGO_PKG_NAME", "CARGO_PKG_VERSION"].map(|v| env::var(v).unwrap_or_default());
    let error = Command::new(rustc).args(rewrite(arguments.collect(), &package.join("-"))).exec();
    Err(error).context("cannot start rustc")
}

fn rewrite(mut arguments: Vec<OsString>, package: &str) -> Vec<OsString> {
    // Build scripts and macros run on the host, and none of their symbols reach the object.
    if arguments.iter().any(|argument| argument == TARGET) {
        for argument in &mut arguments {
            if argument.as_encoded_bytes().starts_with(b"metadata=") {
                *argument = format!("metadata={package}").into();
            }
        }
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn only_crates_for_the_kernel_are_renamed() {
        assert_eq!(
            rewrite(words("-C metadata=1f3a --target bpfel-unknown-none"), "aya-ebpf-0.2.1"),
            words("-C metadata=aya-ebpf-0.2.1 --target bpfel-unknown-none")
        );
        assert_eq!(rewrite(words("-C metadata=1f3a"), "syn-2.0.0"), words("-C metadata=1f3a"));
    }
}
