//! The probes' own run time, against the CPU time of work inside a sandbox and outside any.

use std::{thread::sleep, time::Duration};

use anyhow::Result;

use super::{Part, flush};
use crate::{
    Options,
    bpf::{Statistics, Usage},
    daemon::Daemon,
    outside::Outside,
    report::{Breakdown, ProgramCost, Report},
    sandbox::{SLEEP, Sandbox},
    work::{self, Work},
};

const IDLE: Duration = Duration::from_millis(500);

/// One round: the time that the probes' is set against, and what each program used.
type Round = (f64, Vec<Usage>);

pub fn run(options: &Options, daemon: &Daemon, report: &mut Report) -> Result<()> {
    let outside = Outside::create(&daemon.scratch, &options.rootfs)?;
    work::generate(options, &outside.tmp)?;
    outside.sh(work::PREPARE)?;
    let sandbox = Sandbox::at_rest(daemon, "watched", &options.rootfs, SLEEP)?;
    work::install(&outside.tmp, &sandbox)?;
    let statistics = Statistics::enable(daemon.pid()?)?;

    for (work, target) in [(Work::Compile, 0.01), (Work::Unpack, 0.03)] {
        let (mut within, mut without) = (vec![], vec![]);
        for round in 0..options.rounds {
            // Nothing is deleted between rounds, as a filesystem finishes that later.
            let script = work.script(&format!("{}{round}", work.name()));
            flush(&outside.tmp)?;
            within.push(statistics.during(|| inside(&sandbox, &script))?);
            sandbox.turn()?;
            without.push(statistics.during(|| outside.sh(&script))?);
        }
        add(report, &statistics, &format!("{} inside", work.name()), &within, Some(target));
        add(report, &statistics, &format!("{} outside", work.name()), &without, Some(0.01));
    }

    // The probes run for the whole host. This shows how much of the figures above is other work.
    flush(&outside.tmp)?;
    let idle = || {
        sleep(IDLE);
        Ok(IDLE.as_secs_f64() * 1e3)
    };
    let rounds = (0..options.rounds).map(|_| statistics.during(idle));
    add(report, &statistics, "no work, by the clock", &rounds.collect::<Result<Vec<_>>>()?, None);
    Ok(())
}

/// Runs a script in the sandbox, and returns its CPU time in milliseconds.
fn inside(sandbox: &Sandbox, script: &str) -> Result<f64> {
    let before_ms = sandbox.cpu_ms()?;
    sandbox.sh(script)?;
    Ok(sandbox.cpu_ms()? - before_ms)
}

fn add(
    report: &mut Report,
    statistics: &Statistics,
    case: &str,
    rounds: &[Round],
    target: Option<f64>,
) {
    let total_ms = |used: &[Usage]| used.iter().map(|one| one.time_ns as f64 / 1e6).sum::<f64>();
    let (probes_ms, work_ms): (Vec<_>, Vec<_>) =
        rounds.iter().map(|(work_ms, used)| (total_ms(used), *work_ms)).unzip();
    report.add(Part::Probes, case, &probes_ms, &work_ms, target);

    let costs = statistics.programs.iter().enumerate().map(|(index, program)| {
        let runs: u64 = rounds.iter().map(|(_, used)| used[index].runs).sum();
        let time_ns: u64 = rounds.iter().map(|(_, used)| used[index].time_ns).sum();
        ProgramCost {
            name: program.name.clone(),
            hooks: program.hooks.clone(),
            runs: runs as f64 / rounds.len() as f64,
            ns_per_run: time_ns as f64 / runs.max(1) as f64,
            total_ms: time_ns as f64 / 1e6 / rounds.len() as f64,
        }
    });
    let mut programs: Vec<_> = costs.collect();
    programs.sort_by(|a, b| b.total_ms.total_cmp(&a.total_ms));
    report.breakdowns.push(Breakdown { case: case.to_owned(), programs });
}
