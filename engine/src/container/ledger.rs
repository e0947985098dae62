//! Moves sessions and jobs between a shim and a manifest.

use std::collections::BTreeMap;

use turnpoint_model::{CommandId, Digest, Job, SavedState};
use turnpoint_wire::shim::{Ledger, Reply, Request, SavedJob};

use crate::{Blobs, Error, Result, Shim};

/// Returns what waits for the answer. That leaves out the records that `parent` has.
pub fn request(shim: &Shim, parent: &SavedState) -> Result<impl FnOnce() -> Result<Ledger>> {
    let known = parent.jobs.iter().map(|job| (job.command.0, job.version)).collect();
    let mut dialogue = shim.dial()?;
    dialogue.say(&Request::Ledger { known })?;
    Ok(move || match dialogue.hear()? {
        Reply::Ledger(ledger) => Ok(ledger),
        other => Err(Error::unexpected(&other)),
    })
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
