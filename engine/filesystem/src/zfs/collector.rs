//! Destroys what was removed, as soon as ZFS allows. Each step waits for a transaction group, so
//! this has a thread of its own. What a crash leaves is removed again at the next start.

use std::{
    collections::HashMap,
    io,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use turnpoint_model::SnapshotId;
use turnpoint_zfs::Request;

use super::{
    Pool,
    index::{Hold, State},
    lineage::{Key, Step},
};
use crate::context::unless_missing;

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LAST_DELAY: Duration = Duration::from_secs(30);
const SNAPSHOTS_AT_ONCE: usize = 500;

/// Datasets whose last step failed: a shim still has one mounted, say, or someone has put a snapshot,
/// hold or clone of their own on it.
#[derive(Default)]
pub struct Collector(HashMap<Key, Setback>);

struct Setback {
    delay: Duration,
    until: Instant,
    why: String,
}

impl Collector {
    pub fn run(mut self, pool: &Pool) {
        let mut state = pool.index.lock();
        while !pool.is_closed.load(Relaxed) {
            state = match self.begin(pool, &mut state) {
                Some(work) => {
                    drop(state);
                    self.finish(pool, work);
                    pool.index.lock()
                }
                None => {
                    let now = Instant::now();
                    let waits =
                        self.0.values().filter_map(|it| it.until.checked_duration_since(now));
                    pool.index.wait(state, waits.min().unwrap_or(LAST_DELAY))
                }
            };
        }
    }

    /// With no other user of the pool. Returns why some things would not go.
    pub fn drain(mut self, pool: &Pool, patience: Duration) -> Vec<String> {
        loop {
            let work = self.begin(pool, &mut pool.index.lock());
            match work {
                Some(work) => self.finish(pool, work),
                None if self.0.values().all(|setback| setback.delay > patience) => {
                    return self.0.into_values().map(|setback| setback.why).collect();
                }
                None => std::thread::sleep(FIRST_DELAY),
            }
        }
    }

    fn begin<'a>(&mut self, pool: &'a Pool, state: &mut State) -> Option<(Step, String, Hold<'a>)> {
        let (now, steps) = (Instant::now(), Vec::from_iter(state.lineage.steps()));
        self.0.retain(|key, _| steps.iter().any(|step| step.subject() == *key));
        let step = steps.into_iter().find(|step| {
            self.0.get(&step.subject()).is_none_or(|setback| setback.until <= now)
                && !state.is_claimed(step.subject())
                && step.claims().into_iter().all(|key| state.is_idle(key))
        })?;
        let (name, hold) = match step.claims() {
            claims if claims.is_empty() => {
                (state.name(step.subject()), pool.index.share(state, vec![step.subject()]))
            }
            claims => (state.name(claims[0]), pool.index.claim(state, claims)),
        };
        Some((step, name, hold))
    }

    fn finish(&mut self, pool: &Pool, (step, name, _hold): (Step, String, Hold)) {
        let key = step.subject();
        let Err(cause) = take(pool, &step, &name) else { return drop(self.0.remove(&key)) };
        let earlier = self.0.get(&key).map(|setback| setback.delay);
        let delay = earlier.map_or(FIRST_DELAY, |delay| LAST_DELAY.min(2 * delay));
        if delay == LAST_DELAY && earlier != Some(delay) {
            tracing::warn!(dataset = name, %cause, "what was removed is still in use, and keeps its space");
        }
        let why = format!("{name}: {cause}");
        self.0.insert(key, Setback { delay, until: Instant::now() + delay, why });
    }
}

fn take(pool: &Pool, step: &Step, name: &str) -> io::Result<()> {
    let run = |request| pool.home.helpers.run(request);
    let note = |step: &Step| pool.index.change(|state| state.lineage.apply(step));
    match step {
        Step::DestroySnapshots(key, snapshots) => {
            let (mut batches, mut outcome) =
                (Vec::from_iter(snapshots.chunks(SNAPSHOTS_AT_ONCE)), Ok(()));
            while let Some(batch) = batches.pop() {
                let names = batch.iter().map(|snapshot| format!("{name}@{snapshot}"));
                match run(Request::DestroySnapshots(names.collect())) {
                    Ok(()) => note(&Step::DestroySnapshots(*key, batch.into())),
                    // One that is in use must not keep the others.
                    Err(_) if batch.len() > 1 => {
                        batches.extend(batch.chunks(batch.len().div_ceil(2)))
                    }
                    failure => outcome = failure,
                }
            }
            return outcome;
        }
        Step::Destroy(_) => unless_missing(run(Request::Destroy(name.into())))?,
        Step::RollBack(_, snapshot) => run(Request::RollBack(format!("{name}@{snapshot}")))?,
        Step::Promote { of, .. } => {
            // The helper may have died after the call, and a second one would undo the first.
            let ([origin], parent) =
                (pool.home.helpers.get(name, ["origin"])?, pool.index.lock().name(*of));
            if origin.split('@').next() == Some(&parent) {
                let snapshots = pool.home.helpers.ask(&Request::Snapshots(parent))?;
                let is_ours = |name: &&String| {
                    name.rsplit('@').next().is_some_and(|it| it.parse::<SnapshotId>().is_ok())
                };
                if let Some(other) = snapshots.iter().find(|name| !is_ours(name)) {
                    return Err(io::Error::other(format!("a promotion would move {other}")));
                }
                run(Request::Promote(name.into()))?;
            }
        }
    }
    note(step);
    if matches!(step, Step::Destroy(_)) {
        pool.remove_empty_groups();
    }
    Ok(())
}
