//! What a sandbox's past says of its next checkpoint.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use turnpoint_model::AgentId;
use turnpoint_scheduler::{Cost, Forecast, Job};

#[derive(Default)]
pub struct Habits(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    forecast: Forecast,
    /// Since when each agent has been waiting for its model.
    away: HashMap<AgentId, Instant>,
}

impl Habits {
    pub fn left(&self, agent: &AgentId) {
        self.seen().away.insert(agent.clone(), Instant::now());
    }

    pub fn came_back(&self, agent: &AgentId) {
        let mut seen = self.seen();
        if let Some(since) = seen.away.remove(agent) {
            seen.forecast.saw_wait(since.elapsed());
        }
    }

    pub fn saw_cost(&self, cost: Cost) {
        self.seen().forecast.saw_cost(cost);
    }

    pub fn job(&self, since_the_turn_ended: Duration) -> Job {
        self.seen().forecast.job(since_the_turn_ended)
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
