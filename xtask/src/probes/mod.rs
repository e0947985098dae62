//! Builds `inspector-ebpf` into the object that the inspector embeds.
//!
//! The object is committed so that `cargo build` needs only stable Rust. A stamp beside it says
//! what it was built from.

mod compile;
mod sources;
mod stamp;
mod toolchain;
pub mod wrapper;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use self::stamp::Stamp;
use self::toolchain::Toolchain;
use crate::layout::Layout;
use crate::shell::Run;
use crate::{cache, digest};

const CRATE: &str = "inspector-ebpf";
const OBJECT: &str = "kernel-assets/probes.bpf.o";
const STAMP: &str = "kernel-assets/probes.stamp";
const REMEDY: &str = "run `cargo xtask probes` and commit kernel-assets/";

pub fn build(layout: &Layout) -> Result<()> {
    let toolchain = Toolchain::discover()?;
    // The lock file is settled first, since it is one of the sources. They are then hashed before
    // the build, so that an edit during it leaves the object stale and not falsely fresh.
    layout.cargo().current_dir(directory(layout)?).args(["fetch", "--quiet"]).run()?;
    let sources = sources::digest(&layout.repository)?;
    let object = compile::object(layout, &toolchain)?;
    let stamp = Stamp { sources, rustc: toolchain.version, object: digest::of(&object) };
    replace(&layout.repository.join(OBJECT), &object)?;
    replace(&layout.repository.join(STAMP), stamp.to_string().as_bytes())?;
    println!("Built {OBJECT} ({} bytes)", object.len());
    Ok(())
}

/// Fails if the object is stale. It compares digests, and needs no toolchain.
pub fn check(layout: &Layout) -> Result<()> {
    stamp::verify(&layout.repository).map(drop)
}

/// Whether this compiler built the object, and so should build the same bytes again.
pub fn is_reproducible_here(layout: &Layout) -> Result<bool> {
    Ok(stamp::verify(&layout.repository)?.rustc == Toolchain::discover()?.version)
}

/// Fails unless a fresh build gives the committed bytes.
pub fn reproduce(layout: &Layout) -> Result<()> {
    let rebuilt = digest::of(&compile::object(layout, &Toolchain::discover()?)?);
    let stamp = stamp::verify(&layout.repository)?;
    ensure!(rebuilt == stamp.object, "a rebuild differs from {OBJECT}: {REMEDY}");
    Ok(())
}

/// `cargo VERB` for the host's target, which is enough for lints and needs no BPF toolchain.
pub fn cargo(layout: &Layout, verb: &str) -> Result<Command> {
    let mut cargo = layout.cargo();
    cargo.current_dir(directory(layout)?).arg(verb);
    cargo.env("CARGO_TARGET_DIR", compile::target_directory(layout));
    Ok(cargo)
}

fn directory(layout: &Layout) -> Result<PathBuf> {
    let directory = layout.repository.join(CRATE);
    ensure!(directory.join("Cargo.toml").is_file(), "{CRATE}/Cargo.toml is missing");
    Ok(directory)
}

/// Leaves an equal file untouched, since a new mtime would rebuild all that embeds it.
fn replace(path: &Path, content: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    cache::publish(path, |partial| Ok(fs::write(partial, content)?))
}
