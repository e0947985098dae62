use std::{collections::HashMap, time::Duration};

use fastrand::Rng;
use turnpoint_scheduler::{
    Cost, Deadlines, Job, JobId, Limits, Next, Queues, Scheduler,
    simulation::{self, Turn},
};

fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

fn limits(workers: usize) -> Limits {
    Limits { workers, bytes: 100 }
}

fn all(limits: Limits) -> [Box<dyn Scheduler>; 3] {
    [
        Box::new(Queues::first_come(limits)),
        Box::new(Queues::normal_and_urgent(limits)),
        Box::new(Deadlines::new(limits)),
    ]
}

fn job(cost_ms: u64, wait_ms: u64) -> Job {
    Job { cost: Cost { time: ms(cost_ms), bytes: 0 }, wait: ms(wait_ms) }
}

fn submit(scheduler: &mut dyn Scheduler, jobs: &[Job]) {
    (0..).zip(jobs).for_each(|(id, &job)| scheduler.submit(JobId(id), job, ms(0)));
}

fn start(scheduler: &mut dyn Scheduler, now: Duration) -> Option<u64> {
    match scheduler.next(now) {
        Next::Start(id) => Some(id.0),
        _ => None,
    }
}

fn run_one(scheduler: &mut dyn Scheduler, now: Duration) -> Option<u64> {
    start(scheduler, now).inspect(|&id| scheduler.remove(JobId(id)))
}

#[test]
fn each_has_its_order() {
    let orders = all(limits(1)).map(|mut scheduler| {
        let jobs = [job(10, 9000), job(10, 2000), job(1500, 3000), job(400, 9000), job(10, 9000)];
        submit(&mut *scheduler, &jobs);
        [3, 4].into_iter().for_each(|id| scheduler.hurry(JobId(id), ms(0)));
        Vec::from_iter(std::iter::from_fn(|| run_one(&mut *scheduler, ms(0))))
    });
    assert_eq!(orders, [[0, 1, 2, 3, 4], [3, 4, 0, 1, 2], [4, 3, 2, 1, 0]]);
}

#[test]
fn a_burst_with_time_to_spare_leaves_workers_for_what_is_awaited() {
    let scheduler = &mut Deadlines::new(limits(4));
    submit(scheduler, &[job(100, 4100); 6]);
    assert_eq!([0; 2].map(|_| start(scheduler, ms(0))), [Some(0), Some(1)]);
    // The last is to start by 2 s, and two workers take 150 ms over the three before it.
    assert_eq!(scheduler.next(ms(0)), Next::AskAt(ms(1850)));
    scheduler.hurry(JobId(5), ms(10));
    assert_eq!([0; 2].map(|_| start(scheduler, ms(10))), [Some(5), None]);
    assert_eq!([0; 2].map(|_| start(scheduler, ms(1900))), [Some(2), None]);
}

#[test]
fn a_large_job_runs_alone_and_is_not_passed() {
    let scheduler = &mut Deadlines::new(limits(4));
    submit(
        scheduler,
        &[1, 500, 1].map(|bytes| Job { cost: Cost { time: ms(0), bytes }, wait: ms(0) }),
    );
    for id in 0..3 {
        assert_eq!([0; 2].map(|_| start(scheduler, ms(0))), [Some(id), None]);
        scheduler.remove(JobId(id));
    }
}

#[test]
fn a_stream_of_short_awaited_jobs_starves_nobody() {
    for (is_awaited, seconds) in [(true, 16), (false, 36)] {
        let scheduler = &mut Deadlines::new(limits(1));
        submit(scheduler, &[job(1000, 20_000)]);
        if is_awaited {
            scheduler.hurry(JobId(0), ms(0));
        }
        let served = (1..100).find(|&second| {
            let now = ms(second * 1000);
            scheduler.submit(JobId(second), job(1, 0), now);
            scheduler.hurry(JobId(second), now);
            run_one(scheduler, now) == Some(0)
        });
        assert_eq!(served, Some(seconds));
    }
}

#[test]
fn limits_hold_and_every_job_that_is_wanted_starts_once() {
    for seed in 0..100 {
        let workers = 1 + seed as usize % 5;
        for mut scheduler in all(limits(workers)) {
            let (mut rng, mut now) = (Rng::with_seed(seed), ms(0));
            let (mut queued, mut running) = (HashMap::new(), HashMap::new());
            for step in 0..600 {
                now += ms(rng.u64(..50));
                let some = JobId(rng.u64(step - step.min(20)..=step));
                match rng.u8(..4) {
                    _ if step >= 300 => running.drain().for_each(|(id, _)| scheduler.remove(id)),
                    0 => scheduler.hurry(some, now),
                    1 => {
                        scheduler.remove(some);
                        queued.remove(&some);
                        running.remove(&some);
                    }
                    _ => {
                        let cost = Cost { time: ms(rng.u64(..300)), bytes: rng.u64(..130) };
                        scheduler.submit(JobId(step), Job { cost, wait: ms(rng.u64(..5000)) }, now);
                        queued.insert(JobId(step), cost.bytes);
                    }
                }
                loop {
                    match scheduler.next(now) {
                        Next::Start(id) => running.insert(id, queued.remove(&id).unwrap()),
                        Next::AskAt(time) => break assert!(time > now, "seed {seed}"),
                        Next::Nothing => break,
                    };
                }
                assert!(running.len() <= workers, "seed {seed}");
                assert!(running.len() == 1 || running.values().sum::<u64>() <= 100, "seed {seed}");
                assert!(queued.is_empty() || !running.is_empty(), "seed {seed}: all stand idle");
            }
            assert!(queued.is_empty(), "seed {seed}");
        }
    }
}

fn turn(wait_ms: u64, cost_ms: u64, needs_worker: bool) -> Turn {
    let checkpoint = Cost { time: ms(cost_ms), bytes: 0 };
    Turn { wait: ms(wait_ms), calls: ms(10), checkpoint, needs_worker }
}

#[test]
fn a_simulation_adds_up_as_on_paper() {
    let script = [turn(100, 300, true), turn(400, 5, false)];
    let outcome = simulation::run(&mut Queues::first_come(limits(1)), &[&script, &script, &[]]);
    assert_eq!(outcome.checkpoints, [300, 5, 600, 5].map(ms));
    assert_eq!(outcome.exposed, [0, 200].map(ms));
    assert_eq!(outcome.job_times, [520, 720].map(ms));
}

#[test]
fn on_a_busy_host_deadlines_stall_agents_least() {
    let mut rng = Rng::with_seed(1);
    let scripts = Vec::from_iter((0..130).map(|agent| {
        let (wait, cost) = (1000 << (agent % 4), if agent % 5 == 0 { 200 } else { 30 });
        Vec::from_iter((0..30).map(|_| turn(rng.u64(wait..2 * wait), cost, true)))
    }));
    let scripts = Vec::from_iter(scripts.iter().map(Vec::as_slice));
    let [first_come, two_queues, deadlines] = all(limits(2)).map(|mut scheduler| {
        simulation::run(&mut *scheduler, &scripts).exposed.iter().sum::<Duration>()
    });
    assert!(
        deadlines * 2 < two_queues.min(first_come),
        "{deadlines:?} {two_queues:?} {first_come:?}"
    );
}
