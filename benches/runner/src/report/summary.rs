//! What one policy's waves at one point come to.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    results::{CheckpointRecord, JobRecord, TurnRecord, WaveRecord},
    workload::{RuntimeKind, Settings},
};

/// A wave, and the same jobs' wave with no checkpoints and no faults.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub wave: &'a WaveRecord,
    pub baseline: Option<&'a WaveRecord>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Share {
    pub count: usize,
    pub of: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Quantiles {
    pub samples: usize,
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

/// Over repeats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub repeats: usize,
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub jobs_finished: Share,
    pub restores_exact: Share,
    /// Of the jobs that had a fault, a rewind or a fork: those whose later calls all exit as in the baseline.
    pub later_jobs_as_baseline: Share,
    pub later_calls_as_baseline: Share,
    pub calls_as_recorded: Share,
    pub calls_unplayable: usize,
    pub submissions_as_baseline: Share,
    pub submissions_as_recorded: Share,
    pub verdicts: BTreeMap<String, usize>,
    /// The share of `none`, without turns that only keep a to-do list.
    pub none_without_todo: Share,
    pub file_bytes_per_job: f64,
    pub process_bytes_per_job: f64,
    /// For microVMs: how much less those come to than a full Firecracker snapshot at every turn,
    /// which writes each byte of the guest's memory.
    pub percent_below_full_snapshots: Option<f64>,
    /// Of the checkpoints that had a freeze.
    pub frozen_ms: Option<Quantiles>,
    pub checkpoint_ms: Option<Quantiles>,
    pub exposed_ms: Option<Quantiles>,
    pub restore_ms: Option<Quantiles>,
    pub job_seconds: Option<Spread>,
    pub job_time_ratio: Option<Spread>,
    /// Of job time, that which was exposed or spent in restores.
    pub stalled_percent: Option<Spread>,
    /// In cores that were kept busy.
    pub host_cpu: Option<Spread>,
    pub host_peak_cpu: Option<Spread>,
    pub daemon_cpu: Option<Spread>,
    pub daemon_peak_bytes: u64,
}

/// Sorted.
pub struct Samples {
    pub frozen: Vec<f64>,
    pub checkpoint: Vec<f64>,
    pub exposed: Vec<f64>,
    pub restore: Vec<f64>,
}

pub fn jobs<'a>(
    pairs: &[Pair<'a>],
) -> impl Iterator<Item = (&'a JobRecord, Option<&'a JobRecord>)> {
    pairs.iter().flat_map(|&Pair { wave, baseline }| {
        let same = move |place: usize| baseline?.jobs.get(place).filter(|job| job.error.is_none());
        wave.jobs.iter().enumerate().map(move |(place, job)| (job, same(place)))
    })
}

/// Each call after a fault, a rewind or a fork: its turn, its exit code, and the baseline's.
pub fn later_calls<'a>(
    job: &'a JobRecord,
    baseline: &'a JobRecord,
) -> impl Iterator<Item = (usize, i32, i32)> {
    job.turns.iter().filter(|row| row.is_later && !row.is_lost).flat_map(|row| {
        let expected = baseline.turns.get(row.turn - 1).into_iter().flat_map(|it| &it.codes);
        row.codes.iter().zip(expected).map(|(&code, &expected)| (row.turn, code, expected))
    })
}

fn turns<'a>(pairs: &[Pair<'a>]) -> impl Iterator<Item = &'a TurnRecord> {
    jobs(pairs).flat_map(|(job, _)| &job.turns)
}

fn checkpoints<'a>(pairs: &[Pair<'a>]) -> impl Iterator<Item = &'a CheckpointRecord> {
    turns(pairs).filter_map(|turn| turn.checkpoint.as_ref())
}

fn stalled_ms(job: &JobRecord) -> f64 {
    let exposed = job.turns.iter().filter_map(|turn| turn.checkpoint.as_ref()?.exposed_ms);
    exposed.chain(job.restores.iter().map(|it| it.restore_ms)).fold(0.0, |sum, ms| sum + ms)
}

impl Samples {
    pub fn of(pairs: &[Pair]) -> Self {
        Self {
            frozen: sorted(checkpoints(pairs).map(|it| it.frozen_ms).filter(|&ms| ms > 0.0)),
            checkpoint: sorted(checkpoints(pairs).map(|it| it.checkpoint_ms)),
            exposed: sorted(checkpoints(pairs).filter_map(|it| it.exposed_ms)),
            restore: sorted(jobs(pairs).flat_map(|(job, _)| &job.restores).map(|it| it.restore_ms)),
        }
    }
}

impl Summary {
    pub fn with_snapshots_of(mut self, settings: &Settings) -> Self {
        let (turns, jobs) = (self.verdicts.values().sum::<usize>(), self.jobs_finished.of);
        let written = (self.file_bytes_per_job + self.process_bytes_per_job) * jobs as f64;
        let full = turns as f64 * (settings.memory_mib << 20) as f64;
        let applies = settings.runtime == RuntimeKind::Microvm && turns > 0;
        self.percent_below_full_snapshots = applies.then(|| 100.0 * (1.0 - written / full));
        self
    }

    pub fn of(pairs: &[Pair], samples: &Samples) -> Self {
        let all = || jobs(pairs).map(|(job, _)| job);
        let paired = || jobs(pairs).filter_map(|(job, baseline)| Some((job, baseline?)));
        let disturbed = paired().filter(|(job, _)| job.fault.is_some() || !job.restores.is_empty());
        let kept = || turns(pairs).filter(|row| !row.is_lost);
        let mut verdicts = BTreeMap::new();
        checkpoints(pairs).for_each(|it| *verdicts.entry(it.verdict.clone()).or_default() += 1);
        let per_job = |bytes: fn(&CheckpointRecord) -> u64| {
            checkpoints(pairs).map(bytes).sum::<u64>() as f64 / all().count().max(1) as f64
        };
        let finished = |pair: Pair<'_>| {
            Vec::from_iter(
                jobs(&[pair])
                    .filter(|(job, _)| job.error.is_none())
                    .map(|(job, same)| (job.time_ms, same.map(|it| it.time_ms))),
            )
        };
        Self {
            jobs_finished: all().map(|job| job.error.is_none()).collect(),
            restores_exact: all()
                .flat_map(|job| &job.judgements)
                .map(|it| it.differences.is_empty())
                .collect(),
            later_jobs_as_baseline: disturbed
                .map(|(job, baseline)| {
                    job.error.is_none() && later_calls(job, baseline).all(|it| it.1 == it.2)
                })
                .collect(),
            later_calls_as_baseline: paired()
                .flat_map(|(job, baseline)| later_calls(job, baseline))
                .map(|it| it.1 == it.2)
                .collect(),
            calls_as_recorded: Share {
                count: kept().map(|row| row.agreed).sum(),
                of: kept().map(|row| row.compared).sum(),
            },
            calls_unplayable: kept().map(|row| row.unplayable).sum(),
            submissions_as_baseline: paired()
                .filter(|(_, baseline)| baseline.submission.is_some())
                .map(|(job, baseline)| job.submission == baseline.submission)
                .collect(),
            submissions_as_recorded: all().filter_map(|job| job.submission_as_recorded).collect(),
            verdicts,
            none_without_todo: turns(pairs)
                .filter(|row| !row.is_todo_only)
                .filter_map(|row| Some(row.checkpoint.as_ref()?.verdict == "none"))
                .collect(),
            file_bytes_per_job: per_job(|it| it.file_bytes),
            process_bytes_per_job: per_job(|it| it.process_bytes),
            percent_below_full_snapshots: None,
            frozen_ms: Quantiles::of(&samples.frozen),
            checkpoint_ms: Quantiles::of(&samples.checkpoint),
            exposed_ms: Quantiles::of(&samples.exposed),
            restore_ms: Quantiles::of(&samples.restore),
            job_seconds: Spread::of_ratio(pairs, |pair| {
                finished(pair).into_iter().map(|(ms, _)| (ms, 1e3)).collect()
            }),
            job_time_ratio: Spread::of_ratio(pairs, |pair| {
                finished(pair).into_iter().filter_map(|(ms, same)| Some((ms, same?))).collect()
            }),
            stalled_percent: Spread::of_ratio(pairs, |Pair { wave, .. }| {
                let finished = wave.jobs.iter().filter(|job| job.error.is_none());
                finished.map(|job| (stalled_ms(job) * 100.0, job.time_ms)).collect()
            }),
            host_cpu: Spread::of_ratio(pairs, |Pair { wave, .. }| {
                vec![(wave.load.host_cpu_seconds, wave.load.seconds)]
            }),
            host_peak_cpu: Spread::of_ratio(pairs, |Pair { wave, .. }| {
                vec![(wave.load.host_peak_cores, 1.0)]
            }),
            daemon_cpu: Spread::of_ratio(pairs, |Pair { wave, .. }| {
                vec![(wave.load.daemon_cpu_seconds, wave.load.seconds)]
            }),
            daemon_peak_bytes: pairs
                .iter()
                .map(|pair| pair.wave.load.daemon_peak_bytes)
                .max()
                .unwrap_or(0),
        }
    }
}

impl FromIterator<bool> for Share {
    fn from_iter<I: IntoIterator<Item = bool>>(cases: I) -> Self {
        cases.into_iter().fold(Self::default(), |it, holds| Self {
            count: it.count + usize::from(holds),
            of: it.of + 1,
        })
    }
}

impl Quantiles {
    /// By nearest rank, so that each is a time that was measured.
    pub fn of(sorted: &[f64]) -> Option<Self> {
        let at = |percent: usize| {
            sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
        };
        Some(Self { samples: sorted.len(), p50: at(50)?, p95: at(95)?, p99: at(99)? })
    }
}

impl Spread {
    /// For each repeat, the sum of the first numbers over the sum of the second.
    fn of_ratio(pairs: &[Pair], terms: impl Fn(Pair) -> Vec<(f64, f64)>) -> Option<Self> {
        let mut sums = BTreeMap::<usize, (f64, f64)>::new();
        for &pair in pairs {
            for (above, below) in terms(pair) {
                let sum = sums.entry(pair.wave.repeat).or_default();
                *sum = (sum.0 + above, sum.1 + below);
            }
        }
        let ratios = sorted(
            sums.into_values().filter(|sum| sum.1 > 0.0).map(|(above, below)| above / below),
        );
        let (repeats, &min, &max) = (ratios.len(), ratios.first()?, ratios.last()?);
        Some(Self {
            repeats,
            median: f64::midpoint(ratios[(repeats - 1) / 2], ratios[repeats / 2]),
            min,
            max,
        })
    }
}

pub fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::Judgement;

    /// Each turn is its number, its exit code, and `l` if it came later or `x` if it was lost.
    fn job(time_ms: f64, turns: &[(usize, i32, char)]) -> JobRecord {
        let row = |&(turn, code, mark): &(usize, i32, char)| TurnRecord {
            turn,
            codes: vec![code],
            is_later: mark != ' ',
            is_lost: mark == 'x',
            ..TurnRecord::default()
        };
        let judgements = turns.iter().find(|it| it.2 == 'l').map(|it| Judgement {
            turn: 1,
            differences: vec![String::new(); usize::from(it.1 != 1)],
        });
        JobRecord {
            time_ms,
            turns: turns.iter().map(row).collect(),
            restores: judgements.iter().map(|_| Default::default()).collect(),
            judgements: judgements.into_iter().collect(),
            ..JobRecord::default()
        }
    }

    #[test]
    fn jobs_are_compared_with_their_own_baseline_and_a_failed_one_is_not_correct() {
        let wave = |repeat, jobs| WaveRecord { repeat, jobs, ..WaveRecord::default() };
        let clean = |ms| job(ms, &[(1, 0, ' '), (2, 1, ' ')]);
        let baseline = wave(0, vec![clean(100.0), clean(300.0)]);
        let same = job(150.0, &[(1, 9, ' '), (2, 137, 'x'), (2, 1, 'l')]);
        let other = job(350.0, &[(1, 0, ' '), (2, 2, 'l')]);
        let failed = JobRecord { error: Some("no".into()), ..same.clone() };
        let waves = [
            wave(0, vec![same.clone(), other]),
            wave(1, vec![same.clone(), failed]),
            wave(2, vec![same]),
        ];
        let pairs = Vec::from_iter(
            waves
                .iter()
                .map(|wave| Pair { wave, baseline: (wave.repeat < 2).then_some(&baseline) }),
        );

        let summary = Summary::of(&pairs, &Samples::of(&pairs));
        assert_eq!(summary.jobs_finished, Share { count: 4, of: 5 });
        assert_eq!(summary.restores_exact, Share { count: 4, of: 5 });
        assert_eq!(summary.later_jobs_as_baseline, Share { count: 2, of: 4 });
        assert_eq!(
            summary.job_time_ratio,
            Some(Spread { repeats: 2, median: 1.375, min: 1.25, max: 1.5 })
        );
    }

    #[test]
    fn a_quantile_is_the_nearest_rank() {
        let hundred = Vec::from_iter((1..=100).map(f64::from));
        assert_eq!(
            Quantiles::of(&hundred),
            Some(Quantiles { samples: 100, p50: 50.0, p95: 95.0, p99: 99.0 })
        );
        assert_eq!(
            Quantiles::of(&[1.0, 2.0, 9.0]),
            Some(Quantiles { samples: 3, p50: 2.0, p95: 9.0, p99: 9.0 })
        );
        assert_eq!(Quantiles::of(&[]), None);
    }
}
