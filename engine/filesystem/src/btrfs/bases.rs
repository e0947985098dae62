//! The cache of imported root trees, each named by its source's fingerprint.
//!
//! A tree is built in `<digest>.partial` and gets its real name from a snapshot, which is atomic
//! and durable: a base that exists is whole.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
};

use turnpoint_model::Digest;

use super::subvolume::{self, Subvolume};
use crate::Result;

const MAX_BASES: usize = 16;

pub struct Bases {
    directory: PathBuf,
    state: Mutex<State>,
    released: Condvar,
}

struct State {
    /// Least recently used first.
    cached: Vec<Digest>,
    claimed: HashSet<Digest>,
}

/// The sole right to build, use or remove one base.
struct Claim<'a> {
    bases: &'a Bases,
    digest: Digest,
}

impl Bases {
    pub fn open(directory: PathBuf) -> Result<Self> {
        let mut found = Vec::new();
        for name in subvolume::list::<String>(&directory)? {
            let path = directory.join(&name);
            match name.parse::<Digest>() {
                Ok(digest) => found.push((Subvolume::open(path)?.info()?.created, digest)),
                Err(_) if name.ends_with(".partial") => subvolume::destroy(&path)?,
                Err(_) => {}
            }
        }
        found.sort();
        let cached = found.into_iter().map(|(_, digest)| digest).collect();
        let state = Mutex::new(State { cached, claimed: HashSet::new() });
        Ok(Self { directory, state, released: Condvar::new() })
    }

    /// Snapshots a base as `to`. If it is not cached, `fill` first builds it in an empty directory.
    pub fn snapshot(
        &self,
        digest: Digest,
        to: PathBuf,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let claim = self.claim(digest);
        let path = self.directory.join(digest.to_string());
        let base = match Subvolume::open_snapshot(path.clone()) {
            Ok(base) => base,
            Err(_) => build(path, fill)?,
        };
        let mut state = self.lock();
        state.cached.retain(|other| *other != digest);
        state.cached.push(digest);
        drop(state);
        // Trimming comes first, so that its failure cannot leave `to` behind.
        self.trim(MAX_BASES)?;
        base.snapshot(to)?;
        drop(claim);
        Ok(())
    }

    /// Removes the least recently used idle bases until `keep` are left, and says how many went.
    pub fn trim(&self, keep: usize) -> Result<usize> {
        let mut state = self.lock();
        let mut removed = 0;
        while state.cached.len() > keep
            && let Some(idle) = state.cached.iter().position(|base| !state.claimed.contains(base))
        {
            subvolume::destroy(&self.directory.join(state.cached[idle].to_string()))?;
            state.cached.remove(idle);
            removed += 1;
        }
        Ok(removed)
    }

    fn claim(&self, digest: Digest) -> Claim<'_> {
        let waited = self.released.wait_while(self.lock(), |state| state.claimed.contains(&digest));
        waited.unwrap_or_else(PoisonError::into_inner).claimed.insert(digest);
        Claim { bases: self, digest }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.bases.lock().claimed.remove(&self.digest);
        self.bases.released.notify_all();
    }
}

fn build(path: PathBuf, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Subvolume> {
    let partial = path.with_extension("partial");
    subvolume::destroy(&path)?;
    subvolume::destroy(&partial)?;
    let built = Subvolume::create(partial.clone())
        .and_then(|staging| fill(&staging.path).and_then(|()| staging.snapshot(path)));
    if let Err(error) = subvolume::destroy(&partial) {
        tracing::warn!(%error, "an import's working copy stays until the next start");
    }
    built
}
