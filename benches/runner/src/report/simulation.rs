//! Plays a run's recorded costs against each scheduler, at densities that the machine may not reach.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use turnpoint_scheduler::{
    Cost, Deadlines, Limits, Queues, Scheduler,
    simulation::{self, Turn},
};

use super::{
    Group, Report, Section, Table,
    summary::{Quantiles, jobs, sorted},
    tables::quantiles,
};
use crate::{results::JobRecord, workload::Shape};

const POLICY: &str = "turnpoint";

type Maker = fn(Limits) -> Box<dyn Scheduler>;

/// The last is the daemon's.
const SCHEDULERS: [(&str, Maker); 3] = [
    ("first-come", |limits| Box::new(Queues::first_come(limits))),
    ("two-queues", |limits| Box::new(Queues::normal_and_urgent(limits))),
    ("deadlines", |limits| Box::new(Deadlines::new(limits))),
];

#[derive(Serialize)]
pub struct Simulation {
    /// How many sandboxes ran at once when the costs were recorded.
    costs_from: usize,
    workers: usize,
    runs: Vec<Run>,
    /// For each real run that differs from that one only in its density.
    errors: Vec<Gap>,
}

#[derive(Serialize)]
struct Run {
    sandboxes: usize,
    scheduler: &'static str,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize)]
struct Gap {
    sandboxes: usize,
    real: Figures,
    simulated: Figures,
}

#[derive(Serialize)]
struct Figures {
    checkpoint_ms: Option<Quantiles>,
    exposed_ms: Option<Quantiles>,
    /// Of all the jobs' time.
    exposed_share: f64,
    job_seconds: f64,
}

impl Report<'_> {
    /// With no `workers`, there are as many as a daemon has on the machine of the results.
    pub fn simulate(&self, densities: &[usize], workers: Option<usize>) -> Result<Simulation> {
        fn real<'a>(section: &'a Section) -> Option<(&'a Section<'a>, &'a Group<'a>)> {
            let group = section.groups.iter().find(|group| group.policy.name == POLICY)?;
            (section.point.settings.shape == Shape::Replay).then_some((section, group))
        }
        let density = |section: &Section| section.point.settings.sandboxes;
        let source = self.sections.iter().filter_map(real).min_by_key(|it| density(it.0));
        let scripts = source.map(|(_, group)| Vec::from_iter(finished(group).map(script)));
        let ((source, _), scripts) = source.zip(scripts.filter(|it| !it.is_empty())).with_context(|| {
            format!(
                "{} has no finished replay under the policy `{POLICY}`; run the workload without --simulate first",
                self.results.folder.display()
            )
        })?;

        let usual = Limits::usual_workers(self.results.machine.cores);
        let workers = workers.unwrap_or(usual);
        let play = |make: Maker, sandboxes, workers| {
            let mut scheduler = make(Limits { workers, bytes: Limits::USUAL_BYTES });
            Figures::simulated(&mut *scheduler, &scripts, sandboxes)
        };
        let runs = densities.iter().flat_map(|&sandboxes| {
            SCHEDULERS.map(|(scheduler, make)| Run {
                sandboxes,
                scheduler,
                figures: play(make, sandboxes, workers),
            })
        });
        let rest = |section: &Section| {
            Vec::from_iter(section.point.swept.iter().filter(|it| it.0 != "sandboxes").cloned())
        };
        let alike = self.sections.iter().filter_map(real).filter(|it| rest(it.0) == rest(source));
        let errors = alike.map(|(section, group)| Gap {
            sandboxes: density(section),
            real: Figures::real(group),
            simulated: play(SCHEDULERS[2].1, density(section), usual),
        });
        Ok(Simulation {
            costs_from: density(source),
            workers,
            runs: runs.collect(),
            errors: errors.collect(),
        })
    }
}

fn finished<'a>(group: &Group<'a>) -> impl Iterator<Item = &'a JobRecord> {
    jobs(&group.pairs).map(|(job, _)| job).filter(|job| job.error.is_none())
}

/// A turn that a fault undid is left out, and so is its restore.
fn script(job: &JobRecord) -> Vec<Turn> {
    let time = |ms: f64| Duration::from_secs_f64(ms.clamp(0.0, 1e9) / 1e3);
    let turns = job.turns.iter().filter(|turn| !turn.is_lost).map(|turn| {
        let saved = turn.checkpoint.clone().unwrap_or_default();
        let bytes = saved.file_bytes.saturating_add(saved.process_bytes);
        Turn {
            wait: time(turn.wait_ms),
            calls: time(turn.calls_ms),
            checkpoint: Cost { time: time(saved.checkpoint_ms - saved.queued_ms), bytes },
            needs_worker: saved.frozen_ms > 0.0,
        }
    });
    turns.collect()
}

impl Figures {
    fn new(checkpoints: &[f64], exposed: &[f64], job_times: &[f64]) -> Self {
        let all_ms = job_times.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        Self {
            checkpoint_ms: Quantiles::of(checkpoints),
            exposed_ms: Quantiles::of(exposed),
            exposed_share: exposed.iter().sum::<f64>() / all_ms,
            job_seconds: all_ms / 1e3 / job_times.len().max(1) as f64,
        }
    }

    fn real(group: &Group) -> Self {
        let job_times = Vec::from_iter(finished(group).map(|job| job.time_ms));
        Self::new(&group.samples.checkpoint, &group.samples.exposed, &job_times)
    }

    /// In waves, as a real run has them, until every script has been played.
    fn simulated(scheduler: &mut dyn Scheduler, scripts: &[Vec<Turn>], sandboxes: usize) -> Self {
        let all = scripts
            .iter()
            .map(Vec::as_slice)
            .cycle()
            .take(scripts.len().next_multiple_of(sandboxes));
        let all = Vec::from_iter(all);
        let waves =
            Vec::from_iter(all.chunks(sandboxes).map(|wave| simulation::run(scheduler, wave)));
        let ms = |times: fn(&simulation::Outcome) -> &[Duration]| {
            sorted(waves.iter().flat_map(times).map(|time| time.as_secs_f64() * 1e3))
        };
        Self::new(&ms(|it| &it.checkpoints), &ms(|it| &it.exposed), &ms(|it| &it.job_times))
    }

    fn row(&self, sandboxes: usize, name: &str) -> Vec<String> {
        vec![
            sandboxes.to_string(),
            name.into(),
            quantiles(self.checkpoint_ms),
            quantiles(self.exposed_ms),
            format!("{:.3}%", self.exposed_share * 100.0),
            format!("{:.1}", self.job_seconds),
        ]
    }
}

impl Gap {
    fn rows(&self) -> [Vec<String>; 3] {
        let Self { sandboxes, real, simulated } = self;
        let off = |simulated: f64, real: f64| match real > 0.0 {
            true => format!("{:+.1}%", (simulated / real - 1.0) * 100.0),
            false => "-".into(),
        };
        let all_off = |of: fn(&Figures) -> Option<Quantiles>| match of(simulated).zip(of(real)) {
            Some((a, b)) => [off(a.p50, b.p50), off(a.p95, b.p95), off(a.p99, b.p99)].join(" / "),
            None => "-".into(),
        };
        let error = vec![
            sandboxes.to_string(),
            "error".into(),
            all_off(|it| it.checkpoint_ms),
            all_off(|it| it.exposed_ms),
            format!("{:+.3} points", (simulated.exposed_share - real.exposed_share) * 100.0),
            off(simulated.job_seconds, real.job_seconds),
        ];
        [real.row(*sandboxes, "real"), simulated.row(*sandboxes, "simulated"), error]
    }
}

impl Simulation {
    pub fn tables(&self) -> Vec<Table> {
        let table = |title, second, rows: Vec<Vec<String>>| {
            let header =
                ["sandboxes", second, "checkpoint, ms", "exposed, ms", "of job time", "job, s"];
            Table { title, rows: [vec![header.map(String::from).into()], rows].concat() }
        };
        let Self { costs_from, workers, runs, errors } = self;
        vec![
            table(
                format!(
                    "Simulated with workers={workers}, on the costs of sandboxes={costs_from}: p50 / p95 / p99"
                ),
                "scheduler",
                runs.iter().map(|run| run.figures.row(run.sandboxes, run.scheduler)).collect(),
            ),
            table("Against real runs".into(), "run", errors.iter().flat_map(Gap::rows).collect()),
        ]
    }
}
