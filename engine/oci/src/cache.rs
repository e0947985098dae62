//! Layers as a registry sent them, at `TENANT/DIGEST`, so that images which share one fetch it once.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::DirBuilderExt},
    path::PathBuf,
    time::SystemTime,
};

use rustix::fs::{AtFlags, CWD, linkat};
use turnpoint_model::Tenant;

use crate::blob::{Blob, Sha256};

pub struct Cache {
    pub path: PathBuf,
    /// For each tenant. The least recently used layers go first.
    pub max_bytes: u64,
}

/// One tenant's part.
pub struct Shelf(Cache);

impl Cache {
    pub(crate) fn shelf(&self, tenant: &Tenant) -> io::Result<Shelf> {
        let path = self.path.join(tenant.0.as_str());
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        Ok(Shelf(Self { path, ..*self }))
    }
}

impl Shelf {
    /// One that was damaged is dropped, and so is fetched again.
    pub fn find(&self, digest: Sha256) -> Option<Blob> {
        let path = self.0.path.join(digest.hex());
        let blob = File::open(&path).and_then(Blob::whole).ok()?;
        if blob.digest().ok() != Some(digest) {
            let _ = fs::remove_file(path);
            return None;
        }
        let _ = blob.file.set_modified(SystemTime::now());
        Some(blob)
    }

    /// A file with no name, of which neither a failure nor a crash leaves anything.
    pub fn draft(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.0.path)
    }

    pub fn keep(&self, drafts: &[(Sha256, Blob)]) -> io::Result<()> {
        for (digest, blob) in drafts {
            let unnamed = format!("/proc/self/fd/{}", blob.file.as_raw_fd());
            // Another pull may have kept it first.
            let _ =
                linkat(CWD, unnamed, CWD, self.0.path.join(digest.hex()), AtFlags::SYMLINK_FOLLOW);
        }
        let mut kept = Vec::new();
        for entry in fs::read_dir(&self.0.path)?.flatten() {
            let Ok(found) = entry.metadata() else { continue };
            kept.push((found.modified()?, found.len(), entry.path()));
        }
        kept.sort();
        let mut total_bytes = 0;
        for (_, bytes, path) in kept.into_iter().rev() {
            total_bytes += bytes;
            if total_bytes > self.0.max_bytes {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}
