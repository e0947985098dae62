//! The cache of imported root trees, each named by its source's fingerprint.

use std::{
    collections::HashSet,
    path::Path,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
};

use turnpoint_model::{Digest, SnapshotId};

use crate::Result;

const MAX_BASES: usize = 16;

/// Where a filesystem keeps them. A base that it has is whole.
pub trait Shelf {
    fn has(&self, digest: Digest) -> bool;

    /// `fill` gets an empty directory.
    fn build(&self, digest: Digest, fill: &dyn Fn(&Path) -> Result<()>) -> Result<()>;

    fn snapshot(&self, digest: Digest, to: SnapshotId) -> Result<()>;

    fn destroy(&self, digest: Digest) -> Result<()>;
}

pub struct Bases {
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
    /// With those that there are, oldest first.
    pub fn new(cached: Vec<Digest>) -> Self {
        Self {
            state: Mutex::new(State { cached, claimed: HashSet::new() }),
            released: Condvar::new(),
        }
    }

    /// Snapshots a base as `to`. If it is not cached, `fill` first builds it.
    pub fn snapshot(
        &self,
        shelf: &dyn Shelf,
        digest: Digest,
        to: SnapshotId,
        fill: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        let _claim = self.claim(digest);
        if !shelf.has(digest) {
            shelf.build(digest, fill)?;
        }
        let mut state = self.lock();
        state.cached.retain(|other| *other != digest);
        state.cached.push(digest);
        drop(state);
        // Trimming comes first, so that its failure cannot leave `to` behind.
        self.trim(shelf, MAX_BASES)?;
        shelf.snapshot(digest, to)
    }

    /// Removes the least recently used idle bases until `keep` are left.
    pub fn trim(&self, shelf: &dyn Shelf, keep: usize) -> Result<()> {
        let mut state = self.lock();
        while state.cached.len() > keep
            && let Some(idle) = state.cached.iter().position(|base| !state.claimed.contains(base))
        {
            shelf.destroy(state.cached[idle])?;
            state.cached.remove(idle);
        }
        Ok(())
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
