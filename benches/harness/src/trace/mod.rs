//! A recording, in the one form that every reader gives and the player takes.

mod atif;
mod call;
mod claude;
mod editor;
mod error;
mod file;
mod journal;
mod mini_swe;
mod openhands;
mod swe_agent;
mod text;
mod tools;

use std::{collections::BTreeMap, fmt, time::Duration};

pub use call::{Action, Call, Replacement, Skip};
pub use error::{Place, TraceError};
pub use text::{MAX_TRACE_BYTES, decode as decode_text};

#[derive(Debug, PartialEq)]
pub struct Trace {
    pub format: Format,
    /// The directory in which the agent started.
    pub home: String,
    pub shell: Shell,
    pub environment: BTreeMap<String, String>,
    /// Never empty. Users count them from 1.
    pub turns: Vec<Turn>,
    /// What its last command printed as the run's result, if the recording has that.
    pub submission: Option<String>,
}

impl Trace {
    fn new(format: Format, home: String, shell: Shell, turns: Vec<Turn>) -> Self {
        Self { format, home, shell, environment: BTreeMap::new(), turns, submission: None }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.turns.iter().flat_map(|turn| &turn.calls)
    }

    /// The calls that a replay leaves out though they may have changed something: how many there are
    /// of each tool, for each reason.
    pub fn unplayable(&self) -> BTreeMap<(&str, &'static str), usize> {
        let mut counts = BTreeMap::new();
        for call in self.calls() {
            if let Action::Skip(Skip::Unplayable(why)) = call.action {
                *counts.entry((call.tool.as_str(), why)).or_default() += 1;
            }
        }
        counts
    }
}

/// A submission without what differs by the agent or the terminal that took it.
pub fn plain_submission(output: &str) -> String {
    let output = output.trim_start();
    let markers = ["COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "MINI_SWE_AGENT_FINAL_OUTPUT"];
    let rest = markers.iter().find_map(|marker| output.strip_prefix(marker));
    rest.unwrap_or(output).trim().replace("\r\n", "\n")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Atif,
    ClaudeCode,
    Journal,
    MiniSweAgent,
    OpenHands,
    SweAgent,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Atif => "ATIF",
            Self::ClaudeCode => "Claude Code",
            Self::Journal => "Turnpoint journal",
            Self::MiniSweAgent => "mini-swe-agent",
            Self::OpenHands => "OpenHands",
            Self::SweAgent => "SWE-agent",
        })
    }
}

/// What one shell command leaves for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shell {
    /// Nothing: each is a new login shell in the home directory.
    Fresh,
    /// Its directory, variables and functions.
    Lasting,
    /// The same, but a command that ends outside the home directory is followed by a return there.
    Homing,
}

#[derive(Debug, PartialEq)]
pub struct Turn {
    pub place: Place,
    /// The wait for the model that came before this turn, if the recording has it.
    pub wait: Option<Wait>,
    pub calls: Vec<Call>,
}

impl Turn {
    pub fn reaches_sandbox(&self) -> bool {
        self.calls.iter().any(Call::reaches_sandbox)
    }

    pub fn is_todo_only(&self) -> bool {
        !self.calls.is_empty() && self.calls.iter().all(|call| call.tool == "TodoWrite")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    pub time: Duration,
    /// It is a gap between two timestamps, so the previous turn's calls are part of it.
    pub includes_calls: bool,
}

/// The start of a text on one line, for a message.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let mut chars =
        words.skip(1).map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c });
    let start: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() { start + "..." } else { start }
}
