//! Runs the waves that have no result yet.

use std::{cell::Cell, pin::pin, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tonic::Status;

use crate::{
    Results, Tools, Workload,
    hosts::Yard,
    job::{Part, Player, Purpose},
    plan::{self, Wave},
    results::WaveRecord,
    rig::{Machine, Rig, Scratch, load_during, programs},
    workload::{Origin, Saves, Shape},
};

pub enum Progress {
    /// What is going on now. The next one replaces it.
    Doing(String),
    /// A wave has ended.
    Did(String),
}

/// If `stop` completes, the wave that is under way is given up. Either way, all that the run made is
/// removed. A wave in which a job failed counts as not done, unless a second try could hide a wrong
/// restore of Turnpoint's.
pub async fn run(
    workload: &Workload,
    tools: impl FnOnce() -> Result<Tools>,
    results: &mut Results,
    stop: impl Future<Output = ()>,
    tell: &dyn Fn(Progress),
) -> Result<()> {
    let all = plan::waves(workload);
    let is_done = |wave: Wave| {
        results.of(wave).is_some_and(|it| {
            let mut judgements = it.jobs.iter().flat_map(|job| &job.judgements);
            let broke_promise =
                wave.policy.promises_exactness() && judgements.any(|it| !it.differences.is_empty());
            broke_promise || it.jobs.iter().all(|job| job.error.is_none())
        })
    };
    let waves = Vec::from_iter((1..).zip(all.iter().copied()).filter(|&(_, wave)| !is_done(wave)));
    if waves.is_empty() {
        return Ok(());
    }
    check(&waves, results)?;
    let tools = tools()?;

    tell(Progress::Doing("starting a daemon".into()));
    let scratch = Scratch::make(&tools).await?;
    let ran = async {
        let mut rig = Rig::start(&tools, &scratch).await?;
        let playing = async {
            for (number, wave) in waves {
                let title = title(wave, number, all.len());
                let record = measure(wave, &mut rig, &|what| {
                    tell(Progress::Doing(format!("{title}: {what}")))
                })
                .await?;
                tell(Progress::Did(format!("{title}: {}", outcome(&record))));
                results.add(record)?;
            }
            Ok(())
        };
        let played = tokio::select! {
            played = playing => played,
            () = pin!(stop) => Ok(()),
        };
        rig.daemon.kill();
        played
    };
    let ran = ran.await;
    tell(Progress::Doing("cleaning up".into()));
    ran.and(scratch.remove(&tools).await)
}

/// Finds what it can before the hours of work, and not among them.
fn check(waves: &[(usize, Wave)], results: &Results) -> Result<()> {
    let (then, now) = (&results.machine, Machine::this()?);
    ensure!(
        (&then.cpu, then.cores, &then.kernel, &then.turnpoint)
            == (&now.cpu, now.cores, &now.kernel, &now.turnpoint),
        "the results so far are from another machine or version, so times would not compare; choose another --out"
    );
    if waves.iter().any(|(_, wave)| wave.policy.is_stock) {
        Yard::check_programs()?;
    }
    for (_, wave) in waves {
        if let Saves::Chosen { command, folder } = &wave.policy.saves {
            ensure!(
                programs::find(&command[0], folder).is_some(),
                "the policy {} needs {}, which is not there",
                wave.policy.name,
                command[0]
            );
        }
    }
    for task in
        waves.iter().filter(|(_, wave)| wave.number == 0).flat_map(|(_, wave)| &wave.point.tasks)
    {
        if let Origin::Rootfs(rootfs) = &task.start.origin {
            std::fs::metadata(rootfs)
                .with_context(|| format!("{} cannot start from {rootfs}", task.name))?;
        }
    }
    Ok(())
}

/// Where sandboxes run side by side, the oracle gets a play of its own, so that it slows none that is timed.
async fn measure(wave: Wave<'_>, rig: &mut Rig, doing: &dyn Fn(String)) -> Result<WaveRecord> {
    let settings = &wave.point.settings;
    let is_judged = settings.oracle
        && wave.policy.saves != Saves::Never
        && (!settings.faults.is_empty() || settings.shape != Shape::Replay);
    if is_judged && settings.sandboxes == 1 && settings.shape != Shape::Rollouts {
        return play(wave, Purpose::Both, rig, doing).await;
    }
    let mut timed = play(wave, Purpose::Timing, rig, doing).await?;
    if is_judged {
        let judged = play(wave, Purpose::Judging, rig, &|what| {
            doing(format!("again, for the oracle: {what}"))
        })
        .await?;
        for (job, again) in timed.jobs.iter_mut().zip(judged.jobs) {
            // The timed play has a judgement only for a restore that failed outright.
            job.judgements.extend(again.judgements);
            job.error = job.error.take().or(again.error);
        }
    }
    Ok(timed)
}

async fn play(
    wave: Wave<'_>,
    purpose: Purpose,
    rig: &mut Rig,
    doing: &dyn Fn(String),
) -> Result<WaveRecord> {
    let (scripts, Wave { point, policy, repeat, number }) = (wave.scripts(), wave);
    let turns = Cell::new(0);
    let tick = || {
        turns.update(|count| count + 1);
        doing(format!("{} turns played", turns.get()));
    };
    let mut players = Vec::new();
    for script in &scripts {
        doing(format!("preparing {}", script.task.name));
        let host = rig.templates.host(script.task, &point.settings, policy.is_stock).await;
        let host = host.with_context(|| format!("cannot prepare {}", script.task.name))?;
        players.push(Player::new(
            Part {
                script,
                policy,
                settings: &point.settings,
                daemon: &rig.daemon,
                purpose,
                tick: &tick,
            },
            host,
        )?);
    }

    let gap = Duration::from_secs_f64(point.settings.ramp / players.len() as f64);
    let jobs = (0..).zip(&mut players).map(async |(place, player)| {
        tokio::time::sleep(gap * place).await;
        player.play().await
    });
    let load = load_during(&rig.daemon, join_all(jobs)).await?;

    doing("removing its sandboxes".into());
    let mut jobs = Vec::new();
    for player in players {
        jobs.push(player.finish().await.context("cannot remove a job's sandbox")?);
    }
    Ok(WaveRecord {
        point: point.id.clone(),
        policy: policy.name.clone(),
        repeat,
        number,
        load,
        jobs,
    })
}

fn title(wave: Wave, number: usize, of: usize) -> String {
    let Wave { point, policy, .. } = wave;
    let jobs = match point.settings.sandboxes {
        1 => point.tasks[wave.number].name.clone(),
        several => format!("{several} jobs"),
    };
    format!("[{number}/{of}] {}, {jobs} {}", policy.name, point.label()).trim_end().into()
}

fn outcome(wave: &WaveRecord) -> String {
    let judged = Vec::from_iter(
        wave.jobs.iter().flat_map(|job| &job.judgements).map(|it| it.differences.is_empty()),
    );
    let mut parts = vec![format!("{:.1} s", wave.load.seconds)];
    parts.extend((!judged.is_empty()).then(|| {
        format!("{} of {} restores exact", judged.iter().filter(|&&it| it).count(), judged.len())
    }));
    parts.extend(
        wave.jobs
            .iter()
            .filter_map(|job| Some(format!("{} failed {}", job.trace, job.error.as_ref()?)))
            .take(3),
    );
    parts.join(", ")
}

/// An error and its causes, with only the message of a call's status.
pub fn describe(error: &anyhow::Error) -> String {
    let said = |cause: &(dyn std::error::Error + 'static)| {
        cause
            .downcast_ref::<Status>()
            .map_or_else(|| cause.to_string(), |status| status.message().into())
    };
    Vec::from_iter(error.chain().map(said)).join(": ")
}
