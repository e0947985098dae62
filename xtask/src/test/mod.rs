//! Runs the suites, and sums them up in one closing line.

mod libtest;
mod lint;
mod runner;
mod suite;
mod tally;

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
    /// Run the full counts, not the quick form
    #[arg(long)]
    long: bool,
    #[command(flatten)]
    profile: Profile,
    /// Passed to each test program: a filter on test names, for example
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(layout: &Layout, options: &Options) -> Result<ExitCode> {
    let suites = suite::select(&layout.repository, options.suite.as_deref())?;
    let mut tally = Tally::default();
    if let Err(error) = run_all(layout, options, &suites, &mut tally) {
        tally.fail("preparing the suites", &error);
    }
    if tally.is_empty() {
        tally.fail("the whole run", &anyhow!("it found no test"));
    }
    println!("\n{tally}");
    Ok(if tally.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn run_all(layout: &Layout, options: &Options, suites: &[Suite], tally: &mut Tally) -> Result<()> {
    setup::ensure(layout, suites.iter().map(Suite::goal).max().context("there is no suite")?)?;
    if suites.contains(&Suite::Lint) {
        timed("lint", || lint::run(layout, options.long, tally));
    }
    let targets: &[&str] = match suites {
        [Suite::Lint] => return Ok(()),
        [Suite::Demo] => &[],
        [Suite::BlackBox(name)] => &["--test", name],
        _ => &["--tests"],
    };
    let built = timed("build", || build::workspace(layout, options.profile, targets))?;
    let mut runner = Runner { layout, options, built: &built, tally };
    for suite in suites {
        match suite {
            Suite::Lint => {}
            Suite::Unit => timed(suite.name(), || runner.unit()),
            Suite::Demo => timed(suite.name(), || runner.demo()),
            Suite::BlackBox(name) => timed(name, || runner.black_box(name)),
        }
    }
    Ok(())
}

fn timed<T>(title: &str, work: impl FnOnce() -> T) -> T {
    println!("\n== {title}");
    let started = Instant::now();
    let result = work();
    println!("== {title} took {} s", started.elapsed().as_secs());
    result
}
