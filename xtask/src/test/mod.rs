//! Runs the suites, and sums them up in one closing line.

mod emulated;
pub mod libtest;
mod lint;
pub mod runner;
pub mod suite;
pub mod tally;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use clap::Args;

use self::runner::Runner;
use self::suite::Suite;
use self::tally::Tally;
use crate::build::{self, Profile};
use crate::layout::Layout;
use crate::setup;

#[derive(Args)]
pub struct Options {
    /// lint, unit, demo, or the name of a file in tests/suites [default: all of them]
    suite: Option<String>,
    #[command(flatten)]
    how: How,
}

/// How a suite is run, here or in the lab.
#[derive(Args)]
pub struct How {
    /// Run the full counts, not the quick form
    #[arg(long)]
    long: bool,
    #[command(flatten)]
    pub profile: Profile,
    /// Passed to each test program: a filter on test names, for example
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(layout: &Layout, options: &Options) -> Result<ExitCode> {
    let suites = suite::select(&layout.repository, options.suite.as_deref())?;
    Ok(sum_up(|tally| run_all(layout, options, &suites, tally)))
}

/// Does the work, and prints the closing line.
pub fn sum_up(work: impl FnOnce(&mut Tally) -> Result<()>) -> ExitCode {
    let mut tally = Tally::default();
    if let Err(error) = work(&mut tally) {
        tally.fail("preparing the suites", &error);
    }
    if tally.is_empty() {
        tally.fail("the whole run", &anyhow!("it found no test"));
    }
    println!("\n{tally}");
    if tally.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn run_all(layout: &Layout, options: &Options, suites: &[Suite], tally: &mut Tally) -> Result<()> {
    setup::ensure(layout, suites.iter().map(Suite::goal).max().context("there is no suite")?)?;
    if suites.contains(&Suite::Lint) {
        timed("lint", || lint::run(layout, options.how.long, tally));
    }
    let targets = match suites {
        [Suite::Lint] => return Ok(()),
        [one] => one.targets(),
        _ => vec!["--tests"],
    };
    let built = timed("build", || build::workspace(layout, options.how.profile, &targets))?;
    let mut runner = Runner { layout, how: &options.how, built: &built, guest: None, tally };
    if let [one] = suites {
        runner.run(one);
        return Ok(());
    }
    // The lab runs one guest at a time.
    let (later, others): (Vec<_>, Vec<_>) =
        suites.iter().partition(|it| it.name() == suite::MICROVM);
    let others = others.into_iter().filter(|suite| suite.name() != suite::ZFS);
    let outcome = emulated::run_zfs_beside(layout, &options.how, &built, || {
        others.for_each(|it| runner.run(it))
    });
    runner.tally.add(suite::ZFS, outcome);
    later.into_iter().for_each(|suite| runner.run(suite));
    Ok(())
}

pub fn timed<T>(title: &str, work: impl FnOnce() -> T) -> T {
    println!("\n== {title}");
    let started = Instant::now();
    let result = work();
    println!("== {title} took {} s", started.elapsed().as_secs());
    result
}
