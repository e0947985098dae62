//! A file for each part. Each alternates a figure with its baseline, so that drift hits both.

mod neighbours;
mod probes;
mod tree;
mod verdict;

use std::{fs::File, path::Path};

use anyhow::Result;

use crate::{Options, daemon::Daemon, report::Report};

/// In the order in which they run. `tree` is last, as btrfs is busy long after a large tree goes.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// A read-only turn's verdict, against runc's freeze for a checkpoint
    Verdict,
    /// The probes' run time, against the CPU time of the work that they see
    Probes,
    /// That verdict beside busy sandboxes, against a quiet host
    Neighbours,
    /// That verdict in a large tree, against a small one
    Tree,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Verdict => "verdict",
            Self::Probes => "probes",
            Self::Neighbours => "neighbours",
            Self::Tree => "tree",
        }
    }

    pub fn run(self, options: &Options, daemon: &Daemon, report: &mut Report) -> Result<()> {
        match self {
            Self::Verdict => verdict::run(options, daemon, report),
            Self::Probes => probes::run(options, daemon, report),
            Self::Neighbours => neighbours::run(options, daemon, report),
            Self::Tree => tree::run(options, daemon, report),
        }
    }
}

/// Writes out a filesystem's dirty data, which would otherwise go to disk in mid-measurement.
fn flush(folder: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}
