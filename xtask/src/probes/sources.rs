//! One digest of everything that decides the object's content, apart from the compiler.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{CRATE, compile, toolchain};
use crate::digest;

pub fn digest(repository: &Path) -> Result<String> {
    let mut files = Vec::new();
    for directory in [CRATE, "inspector-common"] {
        collect(&repository.join(directory), &mut files)?;
    }
    files.sort();

    let settings = compile::CARGO_FLAGS.iter().chain(compile::RUSTC_FLAGS);
    let settings = settings.chain([&toolchain::LINKER_VERSION]);
    let mut parts: Vec<Vec<u8>> = settings.map(|setting| setting.as_bytes().to_vec()).collect();
    for file in files {
        parts.push(file.strip_prefix(repository)?.as_os_str().as_bytes().to_vec());
        parts.push(fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?);
    }
    Ok(digest::of_parts(parts))
}

fn collect(directory: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = fs::read_dir(directory);
    for entry in entries.with_context(|| format!("cannot list {}", directory.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            if name != "target" {
                collect(&entry.path(), files)?;
            }
        } else if !is_editor_litter(&name) {
            files.push(entry.path());
        }
    }
    Ok(())
}

/// Such files are never committed, so a stamp that covered one would be stale in every clone.
fn is_editor_litter(name: &str) -> bool {
    name.starts_with(['.', '#']) || name.ends_with('~') || name.ends_with(".orig")
}
