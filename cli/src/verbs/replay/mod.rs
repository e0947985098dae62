mod plan;
mod screen;

use std::{
    cell::Cell,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result};
use screen::Screen;
use tokio::sync::Notify;
use turnpoint_harness::{
    replay::{CrashAt, Event, Options, ReplayError, Speed, replay},
    trace::{Trace, excerpt},
};

use super::{Context, Runtime};
use crate::{
    output::{self, count},
    signals::{Interrupted, Interrupts},
    units, view,
};

/// Signals this close together are one request to stop: `timeout` sends its own twice.
const ONE_INTERRUPT: Duration = Duration::from_millis(500);

/// Play a recording of an agent in a sandbox of its own
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint replay run.json --rootfs ./debian
  turnpoint replay run.json --rootfs ./debian --speed inf --crash-at 7
  turnpoint replay run.json --rootfs ./debian --crash-at end --name after --keep
  turnpoint replay run.json --dry-run

With --json, stdout is the `log --json` of the sandbox, and the report goes to stderr.")]
pub struct Replay {
    /// A recording of up to 1 GiB: ATIF, mini-swe-agent, SWE-agent, OpenHands, Claude Code's
    /// stream-json, or what `journal --json` prints
    trace: PathBuf,
    /// The root tree to play it in, which needs bash
    #[arg(long, value_name = "DIR|TAR", value_parser = units::absolute)]
    #[arg(required_unless_present = "dry_run")]
    rootfs: Option<String>,
    /// What it runs in
    #[arg(long, value_enum, default_value = "container")]
    runtime: Runtime,
    /// Divide the recorded waits for the model by this; inf means no waits
    #[arg(long, value_name = "X", default_value = "1")]
    speed: Speed,
    /// Kill the sandbox in this turn of the recording, restore it and redo the turn; `end` does so
    /// after the last turn
    #[arg(long, value_name = "TURN")]
    crash_at: Option<CrashAt>,
    /// The sandbox's name [default: a new one]
    #[arg(long)]
    name: Option<String>,
    /// Leave the sandbox running afterwards, even after an error
    #[arg(long)]
    keep: bool,
    /// Check the recording and list its calls; needs no daemon, and runs nothing
    #[arg(long)]
    dry_run: bool,
}

impl Replay {
    pub async fn run(self, context: &Context) -> Result<()> {
        let trace = Trace::read(&self.trace);
        let trace = trace.with_context(|| format!("cannot replay {}", self.trace.display()))?;
        let crash_at = self.crash_at.map(|at| at.within(&trace)).transpose()?;
        for ((tool, why), calls) in trace.unplayable() {
            let (tool, calls) = (excerpt(tool, 60), count(calls, "call"));
            output::note(&format!("skipping {calls} of {tool}: {why}"));
        }
        let Some(rootfs) = self.rootfs.filter(|_| !self.dry_run) else {
            return plan::print(&trace, context.json);
        };
        let name = self.name.unwrap_or_else(new_name);
        let options = Options {
            name,
            rootfs,
            runtime: self.runtime.in_api(),
            speed: self.speed,
            crash_at,
            keep: self.keep,
        };
        let client = context.connect().await?;

        let screen = Screen::new(&trace, &options.name, context.json);
        let (stop, why_stopped) = (Notify::new(), Cell::new(None));
        let stop_because = |error| {
            why_stopped.set(why_stopped.take().or(Some(error)));
            stop.notify_one();
        };
        let observe = |event: Event<'_>| screen.show(event).unwrap_or_else(stop_because);
        let mut interrupts = Interrupts::catch()?;
        let insisted = async {
            stop_because(Interrupted(interrupts.next().await).into());
            screen.spinner.say("stopping; interrupt again to leave at once");
            while tokio::time::timeout(ONE_INTERRUPT, interrupts.next()).await.is_ok() {}
            anyhow::Error::new(Interrupted(interrupts.next().await))
        };
        let playing = replay(client, &trace, &options, stop.notified(), &observe);
        let result = tokio::select! {
            result = screen.spinner.during(playing, async || None) => result,
            error = insisted => return Err(error.context(format!("{} may remain", options.name))),
        };
        let report = match (result, why_stopped.take()) {
            (Ok(_) | Err(ReplayError::Stopped), Some(why)) => return Err(why),
            (result, _) => result?,
        };

        screen.summary(&report, options.keep)?;
        if context.json { view::print_log_json(&report.log) } else { Ok(()) }
    }
}

/// The time keeps it from meeting a sandbox that an earlier process with this pid kept.
fn new_name() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("replay-{}-{:05x}", std::process::id(), now.as_millis() & 0xf_ffff)
}
