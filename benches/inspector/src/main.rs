//! The inspector's micro-benchmarks. They link none of the product: they drive a built `turnpoint`,
//! as root, with a daemon and a state directory of their own. `docs/benchmarks.md` has the method.

mod archives;
mod bpf;
mod criu_stats;
mod daemon;
mod outside;
mod parts;
mod process;
mod report;
mod runc;
mod samples;
mod sandbox;
mod table;
mod work;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, builder::RangedU64ValueParser};

use crate::{daemon::Daemon, parts::Part, report::Report};

/// Measure what a verdict and the probes cost, against baselines taken in the same run
#[derive(Parser)]
#[command(after_help = "Exits 0 if every target is met, 3 if one is missed, and 1 on a failure.")]
pub struct Options {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// The `turnpoint` to measure
    #[arg(long, value_name = "PATH", value_parser = existing)]
    bin: PathBuf,
    /// A Debian root tree with gcc, tar, Python and nginx
    #[arg(long, value_name = "DIR", value_parser = existing)]
    #[arg(default_value = "/var/cache/turnpoint-dev/test-root")]
    rootfs: PathBuf,
    /// The CRIU that both runc and the daemon use
    #[arg(long, value_name = "PATH", value_parser = existing)]
    #[arg(default_value = "/usr/local/lib/turnpoint/criu")]
    criu: PathBuf,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
    /// How often each figure alternates with its baseline
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = at_least(1))]
    rounds: usize,
    /// Read-only turns in each round
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = at_least(1))]
    turns: usize,
    /// The wait for the model before each turn
    #[arg(long, value_name = "MS", default_value_t = 100)]
    think_ms: u64,
    /// Files in the small tree
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = at_least(10))]
    small_tree: usize,
    /// Files in the large tree
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = at_least(10))]
    large_tree: usize,
    /// Busy sandboxes, of which half unpack and half compile
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = at_least(1))]
    neighbours: usize,
    /// C files in the compile
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = at_least(1))]
    sources: usize,
    /// Files in the archive that is unpacked
    #[arg(long, value_name = "N", default_value_t = 20_000, value_parser = at_least(1))]
    archive_files: usize,
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(path)
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..)
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("{}: {error:#}", env!("CARGO_BIN_NAME"));
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root; run it with `sudo`");
    let mut parts = Part::value_variants().to_vec();
    parts.retain(|part| options.parts.is_empty() || options.parts.contains(part));
    if parts.contains(&Part::Verdict) {
        runc::require()?;
    }
    process::catch_signals().context("cannot catch signals")?;

    let mut daemon = Daemon::start(options)?;
    let mut report = Report::default();
    for part in parts {
        eprintln!("measuring: {}", part.name());
        // One part's failure should not cost the figures of the others.
        if let Err(error) = part.run(options, &daemon, &mut report) {
            process::check_signals()?;
            report.failures.push(format!("{}: {error:#}", part.name()));
        }
    }
    match options.json {
        true => println!("{}", serde_json::to_string(&report)?),
        false => print!("{}", table::render(&report)),
    }
    daemon.clean_up()?;

    ensure!(report.failures.is_empty(), "{}", report.failures.join("\n"));
    let missed = report.figures.iter().any(|figure| figure.met == Some(false));
    Ok(ExitCode::from(if missed { 3 } else { 0 }))
}
