use std::{cell::Cell, path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use serde::Serialize;
use turnpoint_bench::{Progress, Report, Results, Table, Tools, Workload};
use turnpoint_shim::Criu;

use super::Context;
use crate::{
    host::{CriuChoice, require_root},
    output,
    progress::Spinner,
    signals::{Interrupted, Interrupts},
    units,
};

const INEXACT: u8 = 3;

/// Compare ways of saving sandboxes, on recorded runs with faults
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint bench benches/workloads/scripted.toml
  turnpoint bench mine.toml --set sandboxes=16 --set policies=none,turnpoint --out dense
  turnpoint bench mine.toml --resume
  turnpoint bench mine.toml --simulate

It runs a daemon of its own, and leaves the state directory alone. It exits 1 if a job failed, and
3 if one of Turnpoint's own restores was not exact. docs/harness.md describes the workload file.")]
pub struct Bench {
    /// A TOML file that names the traces, policies and faults
    workload: PathBuf,
    /// The folder for results and the report [default: WORKLOAD's name, with -results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Keep the results that are in that folder, and run what is missing
    #[arg(long)]
    resume: bool,
    /// Run nothing, and need no root: play the costs in that folder against each scheduler, at
    /// these numbers of sandboxes [default: 16,64,256,1000]
    #[arg(
        long, value_name = "N,…", conflicts_with = "resume", num_args = 0..=1, require_equals = true,
        value_delimiter = ',', default_missing_value = "16,64,256,1000",
        value_parser = clap::value_parser!(u16).range(1..=1024),
    )]
    simulate: Vec<u16>,
    /// How many checkpoints a simulation takes at once [default: the cores that the results had]
    #[arg(long, value_name = "N", requires = "simulate", value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
    /// Override a key of the workload; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Start every trace from this tree
    #[arg(long, value_name = "DIR|TAR", value_parser = units::absolute)]
    rootfs: Option<String>,
    /// Where to keep the sandboxes while it runs; a disk, not memory
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    #[command(flatten)]
    criu: CriuChoice,
}

impl Bench {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        let workload = Workload::read(&self.workload, &self.set, self.rootfs.as_deref());
        let workload =
            workload.with_context(|| format!("cannot use {}", self.workload.display()))?;
        workload
            .unknown_keys
            .iter()
            .for_each(|key| output::note(&format!("passing over the unknown key `{key}`")));
        workload.unplayable().iter().for_each(|line| output::note(line));
        let folder = self.out.unwrap_or_else(|| format!("{}-results", workload.name).into());
        if !self.simulate.is_empty() {
            let densities = Vec::from_iter(self.simulate.into_iter().map(usize::from));
            let simulation = Report::new(&workload, &Results::read(&folder)?)
                .simulate(&densities, self.workers.map(usize::from))?;
            show(context, &simulation, simulation.tables())?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut results = Results::open(&folder, self.resume)?;

        let tools = || {
            require_root("bench")?;
            let criu = Criu::find(self.criu.criu.as_deref())?.0.path().into();
            // A rebuild may replace the file, and a killed daemon must come back as it was.
            Ok(Tools {
                turnpoint: format!("/proc/{}/exe", std::process::id()).into(),
                criu,
                scratch_in: self.scratch,
            })
        };
        let (spinner, mut interrupts, signal) =
            (Spinner::new(), Interrupts::catch()?, Cell::new(None));
        let tell = |progress| match progress {
            Progress::Doing(what) => spinner.say(&what),
            Progress::Did(what) => spinner.suspend(|| output::note(&what)),
        };
        let stop = async { signal.set(Some(interrupts.next().await)) };
        let running = turnpoint_bench::run(&workload, tools, &mut results, stop, &tell);
        let ran = spinner.during(running, async || None).await;

        let report = Report::new(&workload, &results);
        let tables = report.tables();
        if !tables.is_empty() {
            report.write()?;
            show(context, &report.json(), tables)?;
            report.warnings().iter().for_each(|line| output::note(line));
            output::note(&format!("the report is {}", folder.join("report.html").display()));
        }
        ran?;
        match signal.get() {
            Some(signal) => Err(Interrupted(signal).into()),
            None if !report.broken_promises().is_empty() => Ok(INEXACT.into()),
            None if !report.failures().is_empty() => Ok(ExitCode::FAILURE),
            None => Ok(ExitCode::SUCCESS),
        }
    }
}

fn show(context: &Context, json: &impl Serialize, tables: Vec<Table>) -> Result<()> {
    if context.json {
        return output::json(json);
    }
    tables.into_iter().try_for_each(|table| {
        output::line(&table.title)?;
        output::rows(table.rows)?;
        output::line("")
    })
}
