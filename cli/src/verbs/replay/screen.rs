//! What a replay prints as it goes, and at its end.

use std::io;

use anyhow::Result;
use turnpoint_harness::{
    replay::{Compared, CrashAt, Event, Played, Report, Shares},
    trace::{Call, Trace, Turn, excerpt},
};

use crate::{
    output::{self, count},
    progress::Spinner,
    units::show_ms,
    view,
};

pub struct Screen<'a> {
    pub spinner: Spinner,
    trace: &'a Trace,
    sandbox: &'a str,
    /// Stdout is kept for the JSON.
    json: bool,
}

impl<'a> Screen<'a> {
    pub fn new(trace: &'a Trace, sandbox: &'a str, json: bool) -> Self {
        Self { spinner: Spinner::new(), trace, sandbox, json }
    }

    fn line(&self, text: &str) -> Result<()> {
        self.spinner.suspend(|| match self.json {
            true => output::write(io::stderr(), (output::safe(text) + "\n").as_bytes()),
            false => output::line(text),
        })
    }

    pub fn show(&self, event: Event<'_>) -> Result<()> {
        let turns = self.trace.turns.len();
        let doing = |turn, what: &str| self.spinner.say(&format!("turn {turn} of {turns}: {what}"));
        match event {
            Event::Creating => self.spinner.say(&format!("creating {}", self.sandbox)),
            Event::Removing => self.spinner.say(&format!("removing {}", self.sandbox)),
            Event::Waiting { turn, time } => {
                doing(turn, &format!("waiting {:.1} s for the model", time.as_secs_f64()));
            }
            Event::AtGate { turn } => doing(turn, "at the gate"),
            Event::Calling { turn, call } => doing(turn, &call_text(call)),
            Event::Saving { turn } => doing(turn, "saving"),
            Event::MadeHome => {
                self.line(&format!("the root tree has no {}; made an empty one", self.trace.home))?;
            }
            Event::Played(played) => self.turn(played)?,
            Event::Crashing(at) => {
                self.line(&match at {
                    CrashAt::Turn(turn) => format!("crash: killing the sandbox in turn {turn}"),
                    CrashAt::End => "crash: killing the sandbox after the last turn".to_owned(),
                })?;
                self.spinner.say("restoring");
            }
            Event::Recovered { turn, took } => {
                let took = show_ms(took.as_secs_f64() * 1000.0);
                let state = if turn > 0 { ", with the agent's state" } else { "" };
                let redo = if turn < turns {
                    format!("; redoing turn {}", turn + 1)
                } else {
                    String::new()
                };
                self.line(&format!("recovered: back at turn {turn} in {took}{state}{redo}"))?;
            }
            Event::RedoDiffered { turn, call } => {
                self.line(&format!("turn {turn} went otherwise when redone: {}", call_text(call)))?;
            }
        }
        Ok(())
    }

    fn turn(&self, Played { turn, recorded, saved }: &Played<'_>) -> Result<()> {
        let row = |[turn, logged, tools, verdict, checkpoint, exposed, reason]: [&str; 7]| {
            self.line(&format!(
                "{turn:>4}  {logged:>4}  {tools:<12}  {verdict:<10}  {checkpoint:>10}  {exposed:>9}  {reason}"
            ))
        };
        if *turn == 1 {
            row(["TURN", "LOG", "TOOLS", "VERDICT", "CHECKPOINT", "EXPOSED", "REASON"])?;
        }
        let tools = match recorded.calls.as_slice() {
            [] => "-".to_owned(),
            [only] => excerpt(&only.tool, 12),
            [first, rest @ ..] => format!("{} +{}", excerpt(&first.tool, 12), rest.len()),
        };
        row([
            &turn.to_string(),
            &saved.turn.to_string(),
            &tools,
            view::outcome(saved),
            &show_ms(saved.checkpoint_ms),
            &show_ms(saved.exposed_ms),
            &view::reason(saved),
        ])
    }

    pub fn summary(&self, report: &Report<'_>, kept: bool) -> Result<()> {
        self.line("")?;
        self.shares_row("", "TURNS", ["NONE", "FILESYSTEM", "PROCESS", "FULL"].map(str::to_owned))?;
        self.shares("all turns", &report.shares(|_| true))?;
        if self.trace.turns.iter().any(Turn::is_todo_only) {
            self.shares("without TodoWrite turns", &report.shares(|turn| !turn.is_todo_only()))?;
        }
        self.shares("that reach the sandbox", &report.shares(Turn::reaches_sandbox))?;

        self.line("")?;
        let (checkpoint, exposed) = (show_ms(report.checkpoint_ms()), show_ms(report.exposed_ms()));
        self.line(&format!("checkpoints took {checkpoint} in all; {exposed} was exposed"))?;
        let differing: Vec<_> = report.compared.iter().filter(|call| !call.agrees()).collect();
        self.line(&match report.compared.len() {
            0 => "the recording gives no call's outcome to compare with".to_owned(),
            compared => format!(
                "{} of {} agreed with the recording on success or failure",
                compared - differing.len(),
                count(compared, "call")
            ),
        })?;
        for Compared { turn, place, call, outcome } in differing {
            self.line(&format!("  turn {turn} ({place}): {}", call_text(call)))?;
            self.line(&match outcome.is_ok() {
                true => "    failed in the recording, but succeeded here".to_owned(),
                false => {
                    format!("    succeeded in the recording, but failed here: {}", outcome.why)
                }
            })?;
        }
        if kept {
            self.line(&format!("kept {0}; remove it with `turnpoint rm {0}`", self.sandbox))?;
        }
        Ok(())
    }

    fn shares(&self, label: &str, shares: &Shares) -> Result<()> {
        let cell =
            |n: usize| format!("{n} ({:.0}%)", 100.0 * n as f64 / shares.turns.max(1) as f64);
        let cells = [shares.none, shares.filesystem, shares.process, shares.full].map(cell);
        self.shares_row(label, &shares.turns.to_string(), cells)
    }

    fn shares_row(&self, label: &str, turns: &str, cells: [String; 4]) -> Result<()> {
        let cells = cells.map(|cell| format!("{cell:>12}")).concat();
        self.line(&format!("{label:<23}  {turns:>5}{cells}"))
    }
}

fn call_text(call: &Call) -> String {
    format!("{} {}", excerpt(&call.tool, 24), excerpt(call.subject(), 80))
}
