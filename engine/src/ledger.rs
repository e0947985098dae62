//! Moves sessions and jobs between a shim and a manifest.

use std::collections::BTreeMap;

use turnpoint_model::{CommandId, Digest, Job, SavedState};
use turnpoint_wire::shim::{Ledger, Reply, Request, SavedJob};

use crate::{Blobs, Error, Result, Shim, shim::Dialogue};

/// A connection for reading the ledger. It stays open, since a new one would be much of what a
/// quiet turn costs.
#[derive(Default)]
pub struct Line(Option<Dialogue>);

impl Line {
    /// Does other work while the shim answers. It leaves out the records that `parent` has.
    pub fn read<T>(
        &mut self,
        shim: &Shim,
        parent: &SavedState,
        meanwhile: impl FnOnce() -> T,
    ) -> Result<(Ledger, T)> {
        let known = parent.jobs.iter().map(|job| (job.command.0, job.version)).collect();
        let mut dialogue = self.0.take().map_or_else(|| shim.dial(), Ok)?;
        dialogue.say(&Request::Ledger { known })?;
        let done = meanwhile();
        let ledger = match dialogue.hear()? {
            Reply::Ledger(ledger) => ledger,
            other => return Err(Error::unexpected(&other)),
        };
        self.0 = Some(dialogue);
        Ok((ledger, done))
    }
}

/// Whether the init in `parent`'s image would be out of step with these jobs.
pub fn streams_moved(ledger: &Ledger, parent: &SavedState) -> bool {
    let now = ledger.jobs.iter().filter(|job| job.open).map(|job| (job.command, job.version));
    now.ne(parent.jobs.iter().filter(|job| job.open).map(|job| (job.command.0, job.version)))
}

pub fn store(
    ledger: Ledger,
    parent: &[Job],
    blobs: &Blobs,
) -> Result<(BTreeMap<String, Digest>, Vec<Job>)> {
    let job = |SavedJob { command, version, open, remaining_ms, record }| {
        let command = CommandId(command);
        let record = match (record, parent.iter().find(|job| job.command == command)) {
            (Some(bytes), _) => blobs.put(&bytes)?,
            (None, Some(known)) => known.record,
            (None, None) => {
                return Err(Error::Shim(format!("the shim left out command {command}")));
            }
        };
        Ok(Job { command, version, open, remaining_ms, record })
    };
    let sessions =
        ledger.sessions.into_iter().map(|(name, record)| Ok((name, blobs.put(&record)?)));
    Ok((sessions.collect::<Result<_>>()?, ledger.jobs.into_iter().map(job).collect::<Result<_>>()?))
}

pub fn load(state: &SavedState, blobs: &Blobs) -> Result<Ledger> {
    let job = |&Job { command, version, open, remaining_ms, record }| {
        Ok(SavedJob {
            command: command.0,
            version,
            open,
            remaining_ms,
            record: Some(blobs.get(record)?.into()),
        })
    };
    let sessions =
        state.sessions.iter().map(|(name, &record)| Ok((name.clone(), blobs.get(record)?.into())));
    Ok(Ledger {
        sessions: sessions.collect::<Result<_>>()?,
        jobs: state.jobs.iter().map(job).collect::<Result<_>>()?,
    })
}
