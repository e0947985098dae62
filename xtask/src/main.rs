//! The project's own tasks: set-up, demo, tests, the lab and the probe build.
//!
//! This crate links none of the product. It drives `cargo`, the system's tools and the built
//! `turnpoint` binary, so that it starts quickly on a machine where nothing is built yet.

mod build;
mod cache;
mod conda;
mod demo;
mod digest;
mod lab;
mod layout;
mod package;
mod probes;
mod root;
mod setup;
mod shell;
mod test;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::build::Profile;
use crate::layout::Layout;
use crate::setup::Goal;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Turnpoint's set-up, demo and tests")]
struct Arguments {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Play a scripted agent, crash its sandbox, and recover it
    Demo(Profile),
    /// The part of `demo` that runs as root
    #[command(hide = true)]
    Play { turnpoint: PathBuf },
    /// Run every suite, or the one named
    Test(test::Options),
    /// Run a suite or a command on Debian's kernels, in an emulated guest
    Lab(lab::Options),
    /// Make the .deb, the wheel and the npm tarball, in target/packages
    Package,
    /// Install what the demo and the tests need; they also do this by themselves
    Setup {
        /// Install only what this needs
        #[arg(value_enum, default_value = "tests")]
        goal: Goal,
    },
    /// The part of `setup` that runs as root
    #[command(hide = true)]
    Install { goal: Goal },
    /// Build inspector-ebpf into kernel-assets/probes.bpf.o
    Probes {
        /// Change nothing, and fail if the object is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    probes::wrapper::become_rustc_if_asked()?;
    let task = Arguments::parse().task;
    let layout = Layout::discover()?;
    match task {
        Task::Demo(profile) => demo::run(&layout, profile)?,
        Task::Play { turnpoint } => demo::play(&turnpoint)?,
        Task::Test(options) => return test::run(&layout, &options),
        Task::Lab(options) => return lab::run(&layout, &options),
        Task::Setup { goal } => {
            setup::ensure(&layout, goal)?;
            println!("All is set up.");
        }
        Task::Package => package::run(&layout)?,
        Task::Install { goal } => setup::install(goal)?,
        Task::Probes { check: false } => probes::build(&layout)?,
        Task::Probes { check: true } => {
            probes::check(&layout)?;
            println!("The probe object is up to date.");
        }
    }
    Ok(ExitCode::SUCCESS)
}
