//! The jobs that are running, and the limits on them.

use std::collections::HashMap;

use crate::{JobId, Limits};

pub struct Slots {
    pub limits: Limits,
    bytes: HashMap<JobId, u64>,
}

impl Slots {
    pub fn new(limits: Limits) -> Self {
        Self { limits, bytes: HashMap::new() }
    }

    pub fn running(&self) -> usize {
        self.bytes.len()
    }

    pub fn have_room(&self, bytes: u64) -> bool {
        let all = self.bytes.values().fold(bytes, |sum, &more| sum.saturating_add(more));
        self.running() == 0 || self.running() < self.limits.workers && all <= self.limits.bytes
    }

    pub fn take(&mut self, id: JobId, bytes: u64) {
        self.bytes.insert(id, bytes);
    }

    pub fn free(&mut self, id: JobId) {
        self.bytes.remove(&id);
    }
}
