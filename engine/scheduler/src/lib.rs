//! Decides which of a host's checkpoints is taken next.
//!
//! The crate has no I/O and no clock: a time is a [`Duration`] since any fixed moment. So the same
//! code runs in the daemon and in a [`simulation`].

mod deadlines;
mod forecast;
mod queues;
pub mod simulation;
mod slots;

use std::time::Duration;

pub use deadlines::Deadlines;
pub use forecast::Forecast;
pub use queues::Queues;

/// Rises with each job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

/// What is expected of a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Job {
    pub cost: Cost,
    /// Until its agent is back from the model.
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// For which it has a worker.
    pub time: Duration,
    /// That it writes.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub workers: usize,
    /// Of all the jobs that are running. A job that is larger by itself runs alone.
    pub bytes: u64,
}

impl Limits {
    pub const USUAL_BYTES: u64 = 1 << 30;

    /// A checkpoint spends much of its time waiting for the disk.
    pub fn usual_workers(cores: usize) -> usize {
        2 * cores
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Start(JobId),
    /// Nothing starts before then, unless the scheduler is told something first.
    AskAt(Duration),
    /// Nothing starts until the scheduler is told something.
    Nothing,
}

/// After telling it anything, call [`next`](Self::next) until that starts no job.
pub trait Scheduler: Send {
    fn submit(&mut self, id: JobId, job: Job, now: Duration);

    /// Somebody has begun to wait for a job. It may be running or gone already.
    fn hurry(&mut self, id: JobId, now: Duration);

    /// A job has ended, or is no longer wanted.
    fn remove(&mut self, id: JobId);

    /// A job that it names counts as running from now.
    fn next(&mut self, now: Duration) -> Next;
}
