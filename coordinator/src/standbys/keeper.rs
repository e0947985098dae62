//! Makes standbys while the host has nothing better to do, and removes those that are not wanted.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::pool::{Chore, Litter, Wish};
use crate::Coordinator;

const TIDY_PERIOD: Duration = Duration::from_secs(5);
const LOAD_PERIOD: Duration = Duration::from_millis(100);
/// The host is idle if one part in this many of its processors' time is.
const IDLE_SHARE: u64 = 3;

pub async fn keep(coordinator: Weak<Coordinator>) {
    while let Some(this) = coordinator.upgrade() {
        let next = || {
            let mut pool = this.standbys.pool();
            (
                pool.next_chore(this.standbys.budget, Instant::now()),
                std::mem::take(&mut pool.litter),
            )
        };
        let (chore, Litter { instances, states }) = next();
        for instance in instances {
            this.discard(instance).await;
        }
        for state in states {
            this.release(state.parts()).await;
        }
        match chore {
            Some(Chore::Measure(Wish { plan, state, .. })) => {
                let instance = plan.instance;
                match this
                    .engine(move |engine| engine.runtimes.of(&plan).standby_bytes(&state))
                    .await
                {
                    Ok(bytes) => this.standbys.pool().measured(instance, bytes),
                    Err(_) => this.standbys.pool().failed(instance),
                }
            }
            Some(Chore::Make(wish)) if is_idle(&this).await => make(&this, wish).await,
            Some(Chore::Make(_)) => {}
            None => _ = timeout(TIDY_PERIOD, this.standbys.changed.notified()).await,
        }
    }
}

async fn make(this: &Arc<Coordinator>, Wish { plan, state, .. }: Wish) {
    let instance = plan.instance;
    match this.engine(move |engine| engine.runtimes.of(&plan).stand_by(&plan, &state)).await {
        Ok(()) => this.standbys.pool().made(instance, Instant::now()),
        Err(error) => {
            tracing::warn!(%error, "a standby was not made");
            this.standbys.pool().failed(instance);
        }
    }
}

async fn is_idle(this: &Coordinator) -> bool {
    let ticks = || spare_ticks(&std::fs::read_to_string("/proc/stat").ok()?);
    let before = ticks();
    sleep(LOAD_PERIOD).await;
    let has_time = before.zip(ticks()).is_some_and(|(before, after)| {
        after.0.saturating_sub(before.0) * IDLE_SHARE >= after.1.saturating_sub(before.1)
    });
    has_time && this.engine.workers.are_idle()
}

/// The time that the host had to spare, and all of it. Work that is niced would give way.
fn spare_ticks(stat: &str) -> Option<(u64, u64)> {
    let kinds = Vec::from_iter(stat.split_whitespace().skip(1).take(8).flat_map(str::parse::<u64>));
    let [_user, nice, _system, idle, waiting, ..] = kinds[..] else { return None };
    Some((nice + idle + waiting, kinds.iter().sum()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn niced_work_and_waits_for_the_disk_are_spare_time() {
        let stat = "cpu  1 2 4 8 16 32 64 128 256 512\ncpu0 1 1 1 1";
        assert_eq!(super::spare_ticks(stat), Some((2 + 8 + 16, 255)));
    }
}
