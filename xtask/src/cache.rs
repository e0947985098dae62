//! Making things so that an interruption leaves either all of one or none of it.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Keeps other runs out of a cache until the returned file is dropped.
pub fn lock(cache: &Path) -> Result<File> {
    let open = || {
        fs::create_dir_all(cache)?;
        File::create(cache.join("lock"))
    };
    let file = open().with_context(|| format!("cannot write to {}", cache.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            println!("Waiting for another run to finish with {}", cache.display());
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    Ok(file)
}

/// Has `make` create a file or directory under a temporary name, then gives it the real one.
pub fn publish(destination: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let partial = partial_name(destination);
    remove(&partial)?;
    if let Some(parent) = destination.parent() {
        fs::create_dir_all(parent).with_context(|| format!("cannot make {}", parent.display()))?;
    }
    if let Err(error) = make(&partial) {
        // The first error matters more, and the next run removes what this one cannot.
        let _ = remove(&partial);
        return Err(error);
    }
    if destination.is_dir() {
        discard(destination)?;
    }
    fs::rename(&partial, destination)
        .with_context(|| format!("cannot put {} in place", destination.display()))
}

/// Removes a published directory, which is never seen half removed under its own name.
fn discard(directory: &Path) -> Result<()> {
    let old = directory.with_added_extension("old");
    remove(&old)?;
    fs::rename(directory, &old)?;
    remove(&old)
}

/// Removes a file or a directory, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    };
    removed.with_context(|| format!("cannot remove {}", path.display()))
}

fn partial_name(destination: &Path) -> PathBuf {
    destination.with_added_extension("partial")
}
