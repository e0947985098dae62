//! A microVM's cut, from its start until it is on disk.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::sync::OwnedMutexGuard;
use turnpoint_model::{
    Changes, Cost, Image, ImageId, MAX_LISTED_PATHS, Rule, SavedState, SnapshotId, Verdict, excerpt,
};
use turnpoint_wire::shim::Ledger;

use super::{machine::Machine, memory::Dump};
use crate::{
    Cut, Plan, Result, Shim,
    auditor::{Sight, timed},
    guest::orders::{Listing, Order, Saved},
    ledger::{self, Line},
    store::NewParts,
};

pub struct Draft {
    pub plan: Plan,
    pub machine: Arc<Machine>,
    pub line: OwnedMutexGuard<Line>,
    pub parent: SavedState,
    pub parts: NewParts,
    pub rule: Rule,
    /// With none, it has its parent's, and its parent's image.
    pub snapshot: Option<SnapshotId>,
    /// With the image that it is to be, and that one's dump folder.
    pub dump: Option<(Dump, (ImageId, PathBuf))>,
    pub ledger: Ledger,
    pub sight: Option<Sight>,
    /// If the guest is to be asked what changed.
    pub lists_within: Option<Duration>,
    pub frozen: Duration,
    pub cost: Cost,
}

impl Draft {
    pub fn read_ledger(&mut self, shim: &Shim) -> Result<()> {
        self.line.read(shim, &self.parent, || ()).map(|(ledger, ())| self.ledger = ledger)
    }

    /// With its memory, the guest is left paused.
    pub fn take(&mut self, snapshot: SnapshotId, with_memory: bool) -> Result<()> {
        if with_memory {
            let image = self.parts.image(None)?;
            self.dump = Some((self.machine.pause_and_dump()?, image));
        }
        self.parts.snapshot_as(self.plan.instance, snapshot).map(|_| self.snapshot = Some(snapshot))
    }

    pub fn saved(&self) -> Saved {
        let image = self.dump.as_ref().map(|(_, (id, _))| *id);
        self.snapshot.map_or((&self.parent).into(), |snapshot| Saved { snapshot, image })
    }

    /// Puts it all on disk, and lists what changed.
    pub fn store(mut self) -> Result<Cut> {
        let (store, mut cost, mut dump_bytes) = (self.parts.store.clone(), self.cost, 0);
        cost.oracle_ms += cost.oracle_frozen_ms;
        let mut state = SavedState { fingerprints: None, ..self.parent.clone() };
        if let Some(snapshot) = self.snapshot {
            (state.snapshot, state.image) = (snapshot, None);
            cost.file_bytes = store.files.diff(self.parent.snapshot, snapshot)?.new_bytes;
        }
        if let Some((dump, image)) = &self.dump {
            let (image, packed) = self.machine.store(dump, &store, &self.plan.tenant, image)?;
            let image = Image { unflushed: self.rule == Rule::GuestSilent, ..image };
            (state.image, cost.process_bytes, dump_bytes) =
                (Some(image), packed.bytes, packed.dump_bytes);
        }
        let blobs = store.blobs(self.plan.sandbox);
        // Only a verdict that the caller chose can leave an image behind its jobs.
        let keeps_jobs = self.rule == Rule::Chosen(Verdict::None)
            && ledger::streams_moved(&self.ledger, &self.parent);
        let jobs;
        (state.sessions, jobs) = ledger::store(self.ledger, &self.parent.jobs, &blobs)?;
        if !keeps_jobs {
            state.jobs = jobs;
        }
        if let Some(sight) = self.sight {
            let kept = self.snapshot.is_none().then_some(None);
            state.fingerprints = Some(timed(&mut cost.oracle_ms, || sight.store(kept, &blobs))?);
        }
        // The checkpoint is whole without it.
        let listing =
            self.lists_within.and_then(|patience| self.machine.insist(Order::List, patience).ok());
        let changes = changes(listing.unwrap_or_default(), self.snapshot.is_some());
        store.counters.add(self.plan.sandbox, &changes);
        self.parts.keep(&state);
        Ok(Cut { state, rule: self.rule, changes, frozen: self.frozen, cost, dump_bytes })
    }
}

/// A guest's list, within the bounds that the host's own would keep.
pub fn changes(listing: Listing, has_files: bool) -> Changes {
    let Listing { mut paths, mut paths_omitted, mut processes, missed_by_probes } = listing;
    paths_omitted =
        paths_omitted.min(u32::MAX.into()) + paths.len().saturating_sub(MAX_LISTED_PATHS) as u64;
    paths.truncate(MAX_LISTED_PATHS);
    processes.truncate(MAX_LISTED_PATHS);
    for process in &mut processes {
        if process.name.len() > 512
            || process.name.contains(|c: char| c.escape_debug().len() > 2 || c.is_control())
        {
            process.name = excerpt(process.name.as_bytes(), 64);
        }
    }
    match has_files {
        true => Changes {
            paths,
            paths_omitted,
            processes,
            missed_by_probes: missed_by_probes.min(u32::MAX.into()),
            audit: None,
        },
        false => Changes { processes, ..Changes::default() },
    }
}
