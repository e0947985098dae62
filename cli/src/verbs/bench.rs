use std::{
    cell::Cell,
    path::PathBuf,
    pin::{Pin, pin},
    process::ExitCode,
};

use anyhow::{Context as _, Result};
use serde::Serialize;
use turnpoint_bench::{
    Progress, Report, Results, Table, Tools, Workload,
    engine::{self, Sizes},
};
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
  turnpoint bench --engine --rootfs /var/cache/turnpoint-dev/test-root

It runs a daemon of its own, and leaves the state directory alone. It exits 1 if a job failed, and
3 if one of Turnpoint's own restores was not exact. docs/harness.md describes the workload file.")]
pub struct Bench {
    /// A TOML file that names the traces, policies and faults
    #[arg(required_unless_present = "engine")]
    workload: Option<PathBuf>,
    /// Play no workload: time freezes and restores against runc's, in a tree that has bash, Python
    /// and redis
    #[arg(long, requires = "rootfs", conflicts_with_all = ["workload", "out", "resume", "simulate", "set"])]
    engine: bool,
    /// How often each of those figures alternates with its baseline [default: 15]
    #[arg(long, value_name = "N", conflicts_with = "workload", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// How many turns, and sleeping sandboxes, to compare with ten; 0 leaves that out [default: 1000]
    #[arg(long, value_name = "N", conflicts_with = "workload")]
    many: Option<u16>,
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
    /// How many checkpoints a simulation takes at once [default: two for each core of the results]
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
        let Some(path) = &self.workload else { return self.time_the_engine(context).await };
        let workload = Workload::read(path, &self.set, self.rootfs.as_deref());
        let workload = workload.with_context(|| format!("cannot use {}", path.display()))?;
        workload
            .unknown_keys
            .iter()
            .for_each(|key| output::note(&format!("passing over the unknown key `{key}`")));
        workload.unplayable().iter().for_each(|line| output::note(line));
        let folder =
            self.out.clone().unwrap_or_else(|| format!("{}-results", workload.name).into());
        if !self.simulate.is_empty() {
            let densities = Vec::from_iter(self.simulate.iter().copied().map(usize::from));
            let simulation = Report::new(&workload, &Results::read(&folder)?)
                .simulate(&densities, self.workers.map(usize::from))?;
            show(context, &simulation, simulation.tables())?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut results = Results::open(&folder, self.resume)?;

        let (ran, signal) = attended(async |stop, tell| {
            turnpoint_bench::run(&workload, || self.tools(), &mut results, stop, tell).await
        })
        .await?;

        let report = Report::new(&workload, &results);
        let tables = report.tables();
        if !tables.is_empty() {
            report.write()?;
            show(context, &report.json(), tables)?;
            report.warnings().iter().for_each(|line| output::note(line));
            output::note(&format!("the report is {}", folder.join("report.html").display()));
        }
        ran?;
        match signal {
            Some(interrupted) => Err(interrupted.into()),
            None if !report.broken_promises().is_empty() => Ok(INEXACT.into()),
            None if !report.failures().is_empty() => Ok(ExitCode::FAILURE),
            None => Ok(ExitCode::SUCCESS),
        }
    }

    async fn time_the_engine(&self, context: &Context) -> Result<ExitCode> {
        let (rounds, many) = (self.rounds.unwrap_or(15).into(), self.many.unwrap_or(1000).into());
        let sizes = Sizes { rootfs: self.rootfs.clone().unwrap_or_default(), rounds, many };
        let tools = self.tools()?;
        let (figures, signal) =
            attended(async |stop, tell| engine::measure(&sizes, &tools, stop, tell).await).await?;
        let figures = figures?;
        show(context, &figures, vec![figures.table()])?;
        signal.map_or(Ok(ExitCode::SUCCESS), |interrupted| Err(interrupted.into()))
    }

    fn tools(&self) -> Result<Tools> {
        require_root("bench")?;
        Ok(Tools {
            // A rebuild may replace the file, and a killed daemon must come back as it was.
            turnpoint: format!("/proc/{}/exe", std::process::id()).into(),
            criu: Criu::find(self.criu.criu.as_deref())?.0.path().into(),
            scratch_in: self.scratch.clone(),
        })
    }
}

/// Shows the progress of `work`, which is given a future that completes at Ctrl-C.
async fn attended<T>(
    work: impl AsyncFnOnce(Pin<&mut dyn Future<Output = ()>>, &dyn Fn(Progress)) -> T,
) -> Result<(T, Option<Interrupted>)> {
    let (spinner, mut interrupts, signal) = (Spinner::new(), Interrupts::catch()?, Cell::new(None));
    let tell = |progress| match progress {
        Progress::Doing(what) => spinner.say(&what),
        Progress::Did(what) => spinner.suspend(|| output::note(&what)),
    };
    let stop = pin!(async { signal.set(Some(interrupts.next().await)) });
    let done = spinner.during(work(stop, &tell), async || None).await;
    Ok((done, signal.get().map(Interrupted)))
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
