use std::{cell::Cell, path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use turnpoint_bench::{Progress, Report, Results, Tools, Workload};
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
            if context.json {
                output::json(&report.json())?;
            }
            for table in tables.into_iter().filter(|_| !context.json) {
                output::line(&table.title)?;
                output::rows(table.rows)?;
                output::line("")?;
            }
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
