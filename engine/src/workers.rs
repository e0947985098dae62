//! Gives a [`Scheduler`] a clock, and jobs that wait for its word.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};
use turnpoint_scheduler::{Job, JobId, Next, Scheduler};

#[derive(Clone)]
pub struct Workers(Arc<Mutex<State>>);

struct State {
    scheduler: Box<dyn Scheduler>,
    origin: Instant,
    jobs: u64,
    unfinished: usize,
    queued: HashMap<JobId, oneshot::Sender<()>>,
    /// When the scheduler will next be asked of itself.
    alarm: Option<Duration>,
}

/// A place in the queue, and then a worker. Dropping it gives up either.
pub struct Worker {
    workers: Workers,
    id: JobId,
}

impl Workers {
    pub fn new(scheduler: Box<dyn Scheduler>) -> Self {
        let (origin, queued) = (Instant::now(), HashMap::new());
        Self(Arc::new(Mutex::new(State {
            scheduler,
            origin,
            jobs: 0,
            unfinished: 0,
            queued,
            alarm: None,
        })))
    }

    /// `awaited` completes once somebody waits for the job. It is safe to cancel.
    pub async fn acquire(&self, job: Job, awaited: impl Future<Output = ()>) -> Worker {
        let (start, mut started) = oneshot::channel();
        let id = self.change(|state, now| {
            state.jobs += 1;
            state.unfinished += 1;
            let id = JobId(state.jobs);
            state.queued.insert(id, start);
            state.scheduler.submit(id, job, now);
            id
        });
        let worker = Worker { workers: self.clone(), id };
        tokio::select! {
            biased;
            _ = &mut started => return worker,
            () = awaited => self.change(|state, now| state.scheduler.hurry(id, now)),
        }
        let _ = started.await;
        worker
    }

    /// Whether no job is queued or running.
    pub fn are_idle(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).unfinished == 0
    }

    fn change<T>(&self, tell: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = state.origin.elapsed();
        let told = tell(&mut state, now);
        state.alarm.take_if(|alarm| *alarm <= now);
        loop {
            match state.scheduler.next(now) {
                Next::Start(id) => _ = state.queued.remove(&id).map(|start| start.send(())),
                Next::AskAt(time) if state.alarm.is_none_or(|alarm| time < alarm) => {
                    state.alarm = Some(time);
                    let (this, time) = (self.clone(), state.origin + time);
                    drop(state);
                    this.wake_at(time);
                    return told;
                }
                Next::AskAt(_) | Next::Nothing => return told,
            }
        }
    }

    fn wake_at(self, time: Instant) {
        // With no runtime the daemon is stopping, and nothing waits.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                sleep_until(time).await;
                self.change(|_, _| ());
            });
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.workers.change(|state, _| {
            state.unfinished -= 1;
            state.queued.remove(&self.id);
            state.scheduler.remove(self.id);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::time::timeout;
    use turnpoint_scheduler::{Deadlines, Limits};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_job_starts_when_it_is_awaited_or_due_and_one_that_is_given_up_frees_its_place() {
        let workers = Workers::new(Box::new(Deadlines::new(Limits { workers: 2, bytes: 0 })));
        let (job, start) = (Job { wait: Duration::from_secs(8), ..Job::default() }, Instant::now());
        let _first = workers.acquire(job, pending()).await;
        let awaited = workers.acquire(job, ready(())).await;
        assert_eq!(start.elapsed().as_secs(), 0);

        assert!(timeout(Duration::from_secs(1), workers.acquire(job, ready(()))).await.is_err());
        drop(awaited);
        workers.acquire(job, pending()).await;
        assert_eq!(start.elapsed().as_secs(), 5);
    }
}
