//! The cargo invocation that builds for the BPF target on stable Rust.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::toolchain::Toolchain;
use super::wrapper;
use crate::layout::{Layout, path_from};
use crate::shell::Run;

pub const TARGET: &str = "bpfel-unknown-none";
pub const CARGO_FLAGS: &[&str] =
    &["--release", "--bin", "probes", "--target", TARGET, "-Zbuild-std=core"];
/// bpf-linker derives BTF from the debug information.
pub const RUSTC_FLAGS: &[&str] =
    &["--cfg=bpf_target_arch=\"x86_64\"", "-Cdebuginfo=2", "-Clink-arg=--btf"];

/// Builds the probes, and returns the object with BTF but no DWARF.
pub fn object(layout: &Layout, toolchain: &Toolchain) -> Result<Vec<u8>> {
    let library = toolchain.library_source()?;
    let linker = toolchain.linker(layout)?;
    let mut build = cargo_build(layout, &library)?;
    build
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker)
        .env("LD_LIBRARY_PATH", toolchain.libraries());
    build.run().context("cannot build the probes")?;

    let built = target_directory(layout).join(TARGET).join("release/probes");
    let stripped = built.with_extension("o");
    toolchain.objcopy().arg("--strip-debug").arg(&built).arg(&stripped).run()?;
    let object = fs::read(&stripped)?;
    for (path, _) in remapped_paths(layout, &library)? {
        ensure!(!mentions(&object, &path), "the object holds the local path {}", path.display());
    }
    Ok(object)
}

/// `library` is the standard library's source.
fn cargo_build(layout: &Layout, library: &Path) -> Result<Command> {
    let mut flags: Vec<String> = RUSTC_FLAGS.iter().map(|&flag| flag.to_owned()).collect();
    for (path, name) in remapped_paths(layout, library)? {
        flags.push(format!("--remap-path-prefix={}={name}", path.display()));
    }
    let mut cargo = super::cargo(layout, "build")?;
    cargo
        .arg("--locked")
        .args(CARGO_FLAGS)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        // Lets stable cargo accept `-Zbuild-std`.
        .env("RUSTC_BOOTSTRAP", "1")
        // Cargo has no public setting for a `rust-src` that is outside the toolchain.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    wrapper::install(&mut cargo, &layout.xtask);
    Ok(cargo)
}

/// Apart from the workspace's, so that neither build waits for the other's lock.
pub fn target_directory(layout: &Layout) -> PathBuf {
    layout.target.join("probes")
}

/// Each local path and its name in the object. Where one holds another, rustc takes the later.
fn remapped_paths(layout: &Layout, library: &Path) -> Result<Vec<(PathBuf, &'static str)>> {
    let cargo_home = path_from("CARGO_HOME")?.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = cargo_home.context("CARGO_HOME is not set")?.join("registry/src");
    // The linker runs in the crate's directory. With a path that works from there it copies source
    // lines into the BTF, and the verifier quotes them when it refuses a program.
    let mut paths = vec![
        (layout.repository.clone(), ".."),
        (target_directory(layout), "/target"),
        (library.to_owned(), "/rust/library"),
    ];
    // A registry's directory is named after its address, which differs for a mirror.
    for registry in fs::read_dir(registries).into_iter().flatten().flatten() {
        paths.push((registry.path(), "/crates"));
    }
    Ok(paths)
}

/// Whether a string in the object starts with the path. BTF and ELF put a NUL before each.
fn mentions(object: &[u8], path: &Path) -> bool {
    let needle = [b"\0", path.as_os_str().as_bytes(), b"/"].concat();
    object.windows(needle.len()).any(|window| window == needle)
}
