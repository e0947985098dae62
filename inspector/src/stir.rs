//! Whether the processes have changed since the baseline, and which. No I/O.

use turnpoint_inspector_common::Activity;
use turnpoint_model::{ProcessChange, ProcessChangeKind, Stir};

use crate::{
    events::Events,
    survey::{Process, Survey},
};

pub struct Baseline {
    pub survey: Survey,
    pub activity: Activity,
    /// Until the survivors are seen asleep again after the thaw, they count as having run. One that
    /// was not quite parked goes on with no wake-up for a probe to see.
    pub is_settled: bool,
}

pub fn changes(old: &Survey, new: &Survey, events: &Events) -> Vec<ProcessChange> {
    fn twin<'a>(survey: &'a Survey, pid: &u32, process: &Process) -> Option<&'a Process> {
        let starts = |other: &Process| other.start_ticks.zip(process.start_ticks);
        survey.processes.get(pid).filter(|other| starts(other).is_none_or(|(a, b)| a == b))
    }
    let change = |process: &Process, kind| ProcessChange {
        pid: process.inner_pid,
        name: process.name.clone(),
        kind,
    };
    let ended = old.processes.iter().filter(|(pid, process)| twin(new, pid, process).is_none());
    let others = new.processes.iter().filter_map(|(pid, now)| {
        let kind = match twin(old, pid, now) {
            None => ProcessChangeKind::Started,
            Some(was) if events.ran.contains(&now.inner_pid) || was.threads != now.threads => {
                ProcessChangeKind::Ran
            }
            Some(was)
                if events.reached.contains(&now.inner_pid)
                    || was.fingerprint != now.fingerprint
                    || was.nameless.zip(now.nameless).is_some_and(|(was, now)| was != now) =>
            {
                ProcessChangeKind::Reached
            }
            Some(_) => return None,
        };
        Some(change(now, kind))
    });
    ended.map(|(_, process)| change(process, ProcessChangeKind::Ended)).chain(others).collect()
}

/// `activity` is `None` if a hook on processes is missing.
pub fn stir(
    baseline: &Baseline,
    now: &Survey,
    activity: Option<Activity>,
    changes: &[ProcessChange],
) -> Option<Stir> {
    let (was, then) = (&baseline.survey, baseline.activity);
    let any = |kind| changes.iter().any(|change| change.kind == kind);
    let had_survivors = !was.processes.is_empty();
    let moved =
        |stamp: fn(&Activity) -> u64| activity.is_none_or(|now| stamp(&now) != stamp(&then));
    let reasons = [
        (any(ProcessChangeKind::Started), Stir::Started),
        (any(ProcessChangeKind::Ended), Stir::Ended),
        (had_survivors && activity.is_none(), Stir::Unwatched),
        (any(ProcessChangeKind::Ran) || had_survivors && moved(|a| a.ran_ns), Stir::Ran),
        (had_survivors && !baseline.is_settled, Stir::Ran),
        (
            any(ProcessChangeKind::Reached) || had_survivors && moved(|a| a.reached_ns),
            Stir::Reached,
        ),
        ((was.ipc, was.inherited) != (now.ipc, now.inherited), Stir::Namespace),
        (
            (was.opaque || now.opaque) && (was.has_restartable || moved(|a| a.spawned_ns)),
            Stir::Opaque,
        ),
    ];
    reasons.into_iter().find_map(|(holds, stir)| holds.then_some(stir))
}
