//! A sandbox's small, immutable records, each in a file named by its digest.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use turnpoint_model::{Digest, ImageId};

use crate::{
    Context, Error, Result, random,
    state_dir::{remove, sync},
};

#[derive(Clone)]
pub struct Blobs(pub(super) PathBuf);

impl Blobs {
    pub fn create(&self) -> Result<()> {
        let made = fs::create_dir_all(&self.0).and_then(|()| sync(&self.0.join("..")));
        made.context("make a folder for the sandbox")
    }

    pub fn remove_all(&self) -> Result<()> {
        remove(&self.0)
    }

    /// Removes all but these. Nothing may be put meanwhile.
    pub fn keep_only(&self, digests: &BTreeSet<Digest>) -> Result<()> {
        for entry in fs::read_dir(&self.0).context("list the sandbox's records")? {
            let entry = entry.context("list the sandbox's records")?;
            let digest = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if digest.is_none_or(|digest| !digests.contains(&digest)) {
                remove(&entry.path())?;
            }
        }
        Ok(())
    }

    /// Durable on return.
    pub fn put(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        // One that has been damaged is mended, so that the new checkpoint does not inherit it.
        if fs::read(self.path(digest)).is_ok_and(|stored| stored == bytes) {
            return Ok(digest);
        }
        let partial = self.0.join(format!("partial-{}", ImageId::from(random())));
        let written = write(&partial, bytes)
            .and_then(|()| fs::rename(&partial, self.path(digest)))
            .and_then(|()| sync(&self.0));
        written.inspect_err(|_| _ = fs::remove_file(&partial)).context("store a record")?;
        Ok(digest)
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.path(digest).exists()
    }

    pub fn get(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.path(digest);
        let damaged = |how: String| Error::Corrupt(format!("{} {how}", path.display()));
        let bytes = fs::read(&path).map_err(|cause| damaged(format!("cannot be read: {cause}")))?;
        if Digest::of(&bytes) == digest {
            Ok(bytes)
        } else {
            Err(damaged("does not match its digest".into()))
        }
    }

    /// Gives another sandbox of the same tenant these records, durably.
    pub fn share(&self, digests: impl Iterator<Item = Digest>, with: &Self) -> Result<()> {
        for digest in digests.filter(|&digest| !with.path(digest).exists()) {
            if fs::hard_link(self.path(digest), with.path(digest)).is_err() {
                with.put(&self.get(digest)?)?;
            }
        }
        sync(&with.0).context("store a record")
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.0.join(digest.to_string())
    }
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}
