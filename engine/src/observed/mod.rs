//! Judges the turns of a container that another runtime started. It is never frozen, and nothing is saved.
//!
//! The probes judge its processes. Its files have one witness, their change times, since its filesystem may
//! have no counter and no snapshots.

mod listing;
mod subject;

use std::path::PathBuf;

pub use subject::Subject;
use turnpoint_inspector::{Target, Tracker};
use turnpoint_model::{Changes, Files, MAX_LISTED_PATHS, Rule, Stir, decide};

use self::listing::Listing;
use crate::{Context, Engine, Error, Result};

pub struct Observed {
    cgroup: PathBuf,
    init_pid: u32,
    tracker: Tracker,
    /// `None` if the last look failed.
    last: Option<Look>,
}

struct Look {
    listing: Listing,
    /// A write that was under way may have gone on, with its change time set already.
    was_busy: bool,
    maps_for_writing: bool,
}

impl Engine {
    pub fn observe(&self, subject: &Subject) -> Result<Observed> {
        let cgroup = subject.cgroup()?;
        if cgroup.starts_with(self.runtimes.containers.cgroup.path()) {
            return Err(Error::Unfit("that is one of this daemon's own sandboxes".into()));
        }
        let init_pid = subject::first_process(&cgroup)?;
        let tracker = Tracker::new(&self.inspector, Target::foreign(cgroup.clone(), init_pid));
        let mut observed =
            Observed { cgroup, init_pid, tracker: tracker.context("watch it")?, last: None };
        observed.judge().map(|_| observed)
    }
}

impl Observed {
    /// After a failure, which calls for saving everything, so does the next turn.
    pub fn judge(&mut self) -> Result<(Rule, Changes)> {
        let last = self.last.take();
        if subject::first_process(&self.cgroup)? != self.init_pid {
            return Err(Error::Unfit("its first process has ended; attach to it again".into()));
        }
        let root = PathBuf::from(format!("/proc/{}/root", self.init_pid));
        let cut = self.tracker.cut_in_passing(|| Listing::take(&root));
        let (mut findings, listing, is_settled) = cut.context("inspect its processes")?;
        let listing = listing.context("list its files")?;
        let now =
            Look { listing, was_busy: !is_settled, maps_for_writing: findings.maps_for_writing() };
        let now = &*self.last.insert(now);
        let Some(last) = last else {
            return Ok((Rule::BothChanged(Stir::Unwatched), Changes::default()));
        };

        let (mut paths, has_lost_a_socket) = now.listing.changes_since(&last.listing);
        let is_hidden = findings.stir.is_some() && (last.maps_for_writing || now.maps_for_writing);
        let is_watching = findings.held().is_none_or(|all| all.iter().any(|it| it.watched));
        let held = (has_lost_a_socket || is_watching).then(|| "a file".into());
        let files = match paths.is_empty() && !is_hidden && !last.was_busy && !now.was_busy {
            true => Files::Same,
            false => Files::Changed { held },
        };
        let paths_omitted = paths.drain(paths.len().min(MAX_LISTED_PATHS)..).len() as u64;
        let processes = std::mem::take(&mut findings.processes);
        Ok((
            decide(files, findings.stir),
            Changes { paths, paths_omitted, processes, ..Changes::default() },
        ))
    }
}
