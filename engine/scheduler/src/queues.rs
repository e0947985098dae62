//! The orders that [`Deadlines`](crate::Deadlines) is compared with.

use std::{collections::VecDeque, time::Duration};

use crate::{Job, JobId, Limits, Next, Scheduler, slots::Slots};

/// Serves jobs in their order of arrival.
pub struct Queues {
    slots: Slots,
    normal: VecDeque<(JobId, u64)>,
    urgent: Option<VecDeque<(JobId, u64)>>,
}

impl Queues {
    pub fn first_come(limits: Limits) -> Self {
        Self { slots: Slots::new(limits), normal: VecDeque::new(), urgent: None }
    }

    /// As in Crab: a job that somebody waits for moves to a second queue, which is served first.
    pub fn normal_and_urgent(limits: Limits) -> Self {
        Self { urgent: Some(VecDeque::new()), ..Self::first_come(limits) }
    }
}

impl Scheduler for Queues {
    fn submit(&mut self, id: JobId, job: Job, _: Duration) {
        self.normal.push_back((id, job.cost.bytes));
    }

    fn hurry(&mut self, id: JobId, _: Duration) {
        if let Some(urgent) = &mut self.urgent
            && let Some(place) = self.normal.iter().position(|job| job.0 == id)
        {
            urgent.extend(self.normal.remove(place));
        }
    }

    fn remove(&mut self, id: JobId) {
        self.slots.free(id);
        for queue in self.urgent.iter_mut().chain([&mut self.normal]) {
            queue.retain(|job| job.0 != id);
        }
    }

    fn next(&mut self, _: Duration) -> Next {
        let urgent = self.urgent.as_mut().filter(|queue| !queue.is_empty());
        let queue = urgent.unwrap_or(&mut self.normal);
        match queue.pop_front_if(|job| self.slots.have_room(job.1)) {
            Some((id, bytes)) => {
                self.slots.take(id, bytes);
                Next::Start(id)
            }
            None => Next::Nothing,
        }
    }
}
