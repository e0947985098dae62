//! The daemon's order: by when a job would stall its agent.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use crate::{Cost, Job, JobId, Limits, Next, Scheduler, slots::Slots};

/// A longer wait is not relied on.
const LONGEST_SLACK: Duration = Duration::from_secs(30);
/// A job that is this late counts as awaited, since its agent may never come back.
const PATIENCE: Duration = Duration::from_secs(10);
/// Among awaited jobs, short ones go first, which stalls agents least in all. So that a long one
/// does not starve, only those that come within this many times its own length may pass it.
const PASSING: u32 = 16;

/// Awaited jobs go first, and then the others, by when they are due. While all have time to spare,
/// a burst is spread over half of the workers.
pub struct Deadlines {
    slots: Slots,
    queued: HashMap<JobId, Queued>,
    order: BTreeSet<(Rank, JobId)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Awaited(Duration),
    /// Halfway to the latest start that would be hidden, since the model may be quicker this time.
    Due(Duration),
}

struct Queued {
    cost: Cost,
    rank: Rank,
}

impl Deadlines {
    pub fn new(limits: Limits) -> Self {
        Self { slots: Slots::new(limits), queued: HashMap::new(), order: BTreeSet::new() }
    }

    fn hurry_the_overdue(&mut self, now: Duration) {
        let unawaited = self.order.range((Rank::Due(Duration::ZERO), JobId(0))..);
        let overdue = Vec::from_iter(unawaited.map_while(|&(rank, id)| match rank {
            Rank::Due(due) if due + PATIENCE <= now => Some((id, due + PATIENCE)),
            _ => None,
        }));
        overdue.into_iter().for_each(|(id, since)| self.hurry(id, since));
    }

    /// Until when so few workers are enough for the whole queue.
    fn calm_until(&self, workers: usize) -> Duration {
        let mut ahead = Duration::ZERO;
        let latest = self.order.iter().map(|(rank, id)| {
            let Rank::Due(due) = rank else { return Duration::ZERO };
            let latest = due.saturating_sub(ahead);
            ahead += self.queued[id].cost.time / workers as u32;
            latest
        });
        latest.min().unwrap_or_default()
    }
}

impl Scheduler for Deadlines {
    fn submit(&mut self, id: JobId, Job { cost, wait }: Job, now: Duration) {
        let slack = wait.saturating_sub(cost.time).min(LONGEST_SLACK);
        let rank = Rank::Due(now + slack / 2);
        self.queued.insert(id, Queued { cost, rank });
        self.order.insert((rank, id));
    }

    fn hurry(&mut self, id: JobId, now: Duration) {
        if let Some(job) = self.queued.get_mut(&id)
            && matches!(job.rank, Rank::Due(_))
        {
            self.order.remove(&(job.rank, id));
            job.rank = Rank::Awaited(now + job.cost.time * PASSING);
            self.order.insert((job.rank, id));
        }
    }

    fn remove(&mut self, id: JobId) {
        self.slots.free(id);
        if let Some(job) = self.queued.remove(&id) {
            self.order.remove(&(job.rank, id));
        }
    }

    fn next(&mut self, now: Duration) -> Next {
        self.hurry_the_overdue(now);
        let Some(&(_, id)) = self.order.first() else { return Next::Nothing };
        let bytes = self.queued[&id].cost.bytes;
        // No smaller job goes in its place, or a large one might never find room.
        if !self.slots.have_room(bytes) {
            return Next::Nothing;
        }
        let few = self.slots.limits.workers.div_ceil(2).max(1);
        if self.slots.running() >= few {
            let until = self.calm_until(few);
            if now < until {
                return Next::AskAt(until);
            }
        }
        self.remove(id);
        self.slots.take(id, bytes);
        Next::Start(id)
    }
}
