//! A scripted agent that meets all four verdicts, crashes, and is recovered.

mod cli;
mod daemon;
mod narrator;
mod story;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::daemon::Daemon;
use crate::build::{self, Profile};
use crate::layout::{self, Layout};
use crate::root;
use crate::setup::{self, Goal};

/// Sets up, builds, and becomes the process that plays the demo.
pub fn run(layout: &Layout, profile: Profile) -> Result<()> {
    setup::ensure(layout, Goal::Demo)?;
    let built = build::workspace(layout, profile, &[])?;
    // With no parent left to die first, the prompt returns from a Ctrl-C only after the clean-up.
    Err(command(layout, &built.turnpoint)?.exec()).context("cannot start the demo")
}

/// The command that calls [`play`] as root.
pub fn command(layout: &Layout, turnpoint: &Path) -> Result<Command> {
    let mut command = root::command(&layout.xtask, &[])?;
    command.arg("play").arg(turnpoint);
    Ok(command)
}

pub fn play(turnpoint: &Path) -> Result<()> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    narrator::heading("Starting the daemon on a temporary state directory");
    let mut daemon = Daemon::start(turnpoint, interrupted)?;
    let told =
        daemon.wait_until_ready().and_then(|()| story::tell(&daemon.cli, &layout::demo_root()));
    if told.is_err() {
        daemon.show_log();
    }
    let cleaned = daemon.clean_up();
    if let (Err(_), Err(error)) = (&told, &cleaned) {
        eprintln!("error: {error:#}");
    }
    told.and(cleaned)?;
    narrator::heading("Done. The daemon is stopped and its state is removed.");
    Ok(())
}
