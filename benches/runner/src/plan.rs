//! Decides what runs when, and draws each job's waits and fault. No policy has a say in those.

use std::{f64::consts::TAU, time::Duration};

use fastrand::Rng;
use turnpoint_harness::trace::Trace;

use crate::workload::{FaultKind, Point, Policy, Settings, Task, Waits, Workload};

/// The standard normal's 95th percentile.
const Z95: f64 = 1.6449;

/// Jobs that start together under one policy.
#[derive(Clone, Copy)]
pub struct Wave<'a> {
    pub point: &'a Point,
    pub policy: &'a Policy,
    pub repeat: usize,
    /// Among those that it takes to play every trace.
    pub number: usize,
}

/// One play of one trace.
pub struct Script<'a> {
    pub task: &'a Task,
    /// Before each turn.
    pub waits: Vec<Duration>,
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub kind: FaultKind,
    /// From 2, so that there is a turn's end to go back to.
    pub turn: usize,
    /// From 0 to 1: how late in its span it strikes.
    pub lateness: f64,
}

/// The policies take turns, and a different one goes first each time, so that a drift in the
/// machine's speed falls on all of them.
pub fn waves(workload: &Workload) -> Vec<Wave<'_>> {
    let mut waves = Vec::new();
    let repeats = workload.points.iter().map(|point| point.settings.repeats).max().unwrap_or(0);
    for repeat in 0..repeats {
        for point in workload.points.iter().filter(|point| repeat < point.settings.repeats) {
            for number in 0..point.tasks.len().div_ceil(point.settings.sandboxes) {
                let policies =
                    point.policies.iter().cycle().skip(repeat + number).take(point.policies.len());
                waves.extend(policies.map(|policy| Wave { point, policy, repeat, number }));
            }
        }
    }
    waves
}

impl<'a> Wave<'a> {
    /// Traces are used again to fill it.
    pub fn scripts(self) -> Vec<Script<'a>> {
        let Point { settings, tasks, .. } = self.point;
        let script = |job: usize| {
            let seed = blake3::hash(format!("{} {} {job}", settings.seed, self.repeat).as_bytes());
            let mut rng = Rng::with_seed(u64::from_le_bytes(seed.as_bytes().as_chunks().0[0]));
            let task = &tasks[job % tasks.len()];
            let waits = waits(&task.recording.trace, settings, &mut rng);
            // Dealt in order, so that a few jobs are enough to meet every kind.
            let kind = settings.faults.iter().cycle().nth(job + self.repeat);
            Script {
                task,
                waits,
                fault: kind.and_then(|&kind| fault(kind, &task.recording.trace, &mut rng)),
            }
        };
        (0..settings.sandboxes)
            .map(|place| script(self.number * settings.sandboxes + place))
            .collect()
    }
}

/// A gap between timestamps is taken whole. Taking the replay's own call time off it would give a
/// slow policy shorter waits.
fn waits(trace: &Trace, settings: &Settings, rng: &mut Rng) -> Vec<Duration> {
    let seconds = trace.turns.iter().map(|turn| {
        turn.wait.map_or_else(|| draw(settings.wait, rng), |wait| wait.time.as_secs_f64())
    });
    seconds.map(|seconds| Duration::from_secs_f64((seconds / settings.speed).min(1e9))).collect()
}

fn draw(Waits { median, p95 }: Waits, rng: &mut Rng) -> f64 {
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
    if median == 0.0 { 0.0 } else { median * (p95 / median).powf(normal / Z95).min(1e9) }
}

fn fault(kind: FaultKind, trace: &Trace, rng: &mut Rng) -> Option<Fault> {
    let turns = (1..).zip(&trace.turns).skip(1);
    let fitting = turns.filter(|(_, turn)| kind == FaultKind::Wait || turn.reaches_sandbox());
    let (turn, _) = rng.choice(Vec::from_iter(fitting))?;
    Some(Fault { kind, turn, lateness: rng.f64() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::tests::read;

    #[test]
    fn policies_take_turns_and_meet_the_same_jobs() {
        let text = "repeats = 2\nspeed = 4\nfaults = ['call', 'oom']\npolicies = ['none', 'chat']";
        let workload = read(text, &[]).unwrap();
        let waves = waves(&workload);
        let order = Vec::from_iter(
            waves.iter().map(|it| format!("{}{}{}", it.repeat, it.number, it.policy.name)),
        );
        assert_eq!(order.join(" "), "00none 00chat 01chat 01none 10chat 10none 11none 11chat");

        let drawn = Vec::from_iter(
            waves
                .iter()
                .map(|wave| wave.scripts().remove(0))
                .map(|it| (it.waits, it.fault.unwrap())),
        );
        assert!(drawn.chunks(2).all(|pair| pair[0] == pair[1]));
        assert_ne!(drawn[0].0, drawn[4].0);
        assert_eq!(
            [0, 2, 4].map(|at| drawn[at].1.kind),
            [FaultKind::Call, FaultKind::Oom, FaultKind::Oom]
        );
        for (waits, fault) in drawn {
            assert_eq!(waits[0], Duration::from_millis(500));
            assert!(
                [3, 5, 7, 9].contains(&fault.turn),
                "{fault:?} is in no later turn that has a call"
            );
        }
    }

    #[test]
    fn drawn_waits_have_the_median_and_the_tail_that_were_asked_for() {
        let mut rng = Rng::with_seed(1);
        let mut drawn =
            Vec::from_iter((0..20_000).map(|_| draw(Waits { median: 4.0, p95: 16.0 }, &mut rng)));
        drawn.sort_by(f64::total_cmp);
        assert!((drawn[10_000] - 4.0).abs() < 0.15 && (drawn[19_000] - 16.0).abs() < 0.8);
        assert_eq!(draw(Waits { median: 3.0, p95: 3.0 }, &mut rng), 3.0);
        assert_eq!(draw(Waits { median: 0.0, p95: 0.0 }, &mut rng), 0.0);
    }
}
