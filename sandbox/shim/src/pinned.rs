//! The daemon may name a folder by one of its own descriptors, which it can close and use again.

use std::{
    fs::File,
    ops::Deref,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use crate::{Context, Result};

/// A path that leads to one folder for as long as this lives.
pub struct Pinned {
    path: PathBuf,
    _folder: File,
}

impl Pinned {
    pub fn open(path: &Path) -> Result<Self> {
        let folder = File::open(path).context(format!("open {}", path.display()))?;
        Ok(Self { path: format!("/proc/self/fd/{}", folder.as_raw_fd()).into(), _folder: folder })
    }
}

impl Deref for Pinned {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}
