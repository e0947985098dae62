//! The folder that holds all that a run makes. It is locked while the run lives, so the next run
//! can tell one that a killed run left, and remove it.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
};

use anyhow::{Context, Result};

use super::{
    Tools,
    programs::{command, run},
};
use crate::hosts::Yard;

const PREFIX: &str = "turnpoint-workload-";
const LOCK: &str = "lock";

pub struct Scratch {
    pub path: PathBuf,
    _lock: File,
}

impl Scratch {
    pub async fn make(tools: &Tools) -> Result<Self> {
        let cannot = || format!("cannot make a scratch folder in {}", tools.scratch_in.display());
        let parent = tools.scratch_in.canonicalize().with_context(cannot)?;
        for entry in fs::read_dir(&parent)?.flatten() {
            let is_roots = entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == 0);
            if is_roots
                && entry.file_name().to_string_lossy().starts_with(PREFIX)
                && let Ok(lock) = File::open(entry.path().join(LOCK))
                && lock.try_lock().is_ok()
            {
                Self { path: entry.path(), _lock: lock }.remove(tools).await?;
            }
        }
        let path =
            tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent).with_context(cannot)?.keep();
        // A stock container's root is no one on the host, and must reach its tree.
        fs::set_permissions(&path, Permissions::from_mode(0o711))?;
        let lock = tempfile::NamedTempFile::new_in(&path)?;
        lock.as_file().lock()?;
        Ok(Self { _lock: lock.persist(path.join(LOCK))?, path })
    }

    pub fn state(&self) -> PathBuf {
        self.path.join("state")
    }

    pub fn stock(&self) -> PathBuf {
        self.path.join("stock")
    }

    /// Its daemon must have ended.
    pub async fn remove(self, tools: &Tools) -> Result<()> {
        let removed = async {
            let cleared = Yard::clear(&self.stock()).await;
            run(command(&tools.turnpoint)
                .args(["purge", "--yes", "--state-dir"])
                .arg(self.state()))
            .await?;
            cleared.and_then(|()| Ok(fs::remove_dir_all(&self.path)?))
        };
        removed.await.with_context(|| format!("cannot clean up {}", self.path.display()))
    }
}
