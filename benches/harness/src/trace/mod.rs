//! A recording, in the one form that every reader gives and the player takes.

mod atif;
mod atif_tools;
mod error;
mod file;
mod mini_swe;

use std::{collections::BTreeMap, fmt, time::Duration};

pub use error::{Place, TraceError};
pub use file::MAX_TRACE_BYTES;

#[derive(Debug, PartialEq)]
pub struct Trace {
    pub format: Format,
    /// The directory in which the agent started.
    pub home: String,
    pub shell: Shell,
    pub environment: BTreeMap<String, String>,
    /// Never empty. Users count them from 1.
    pub turns: Vec<Turn>,
}

impl Trace {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.turns.iter().flat_map(|turn| &turn.calls)
    }

    /// The tools that a replay leaves out though they may have changed something, with how often.
    pub fn unknown_tools(&self) -> BTreeMap<&str, usize> {
        let mut tools = BTreeMap::new();
        for call in self.calls().filter(|call| call.action == Action::Skip(Skip::UnknownTool)) {
            *tools.entry(call.tool.as_str()).or_default() += 1;
        }
        tools
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Atif,
    MiniSweAgent,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Atif => "ATIF",
            Self::MiniSweAgent => "mini-swe-agent",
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
    /// The wait for the model that came before this turn.
    pub wait: Wait,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wait {
    pub time: Duration,
    /// It is a gap between two timestamps, so the previous turn's calls are part of it.
    pub includes_calls: bool,
}

#[derive(Debug, PartialEq)]
pub struct Call {
    /// The tool's name in the recording.
    pub tool: String,
    pub action: Action,
    /// Whether it succeeded in the recording, if that says.
    pub succeeded: Option<bool>,
}

impl Call {
    pub fn reaches_sandbox(&self) -> bool {
        !matches!(self.action, Action::Skip(_))
    }

    /// The outcome that a replay is compared with. A listing and a look at a job's output succeed
    /// whatever they find, so their agreeing would show nothing.
    pub fn expected(&self) -> Option<bool> {
        match self.action {
            Action::Glob { .. } | Action::JobOutput { .. } | Action::Skip(_) => None,
            _ => self.succeeded,
        }
    }

    /// What the call is about, in full. This is recorded text, and is not escaped.
    pub fn subject(&self) -> &str {
        match &self.action {
            Action::Run { script, .. } | Action::Start { script, .. } => script,
            Action::Write { path, .. } | Action::Edit { path, .. } | Action::Read { path } => path,
            Action::Glob { pattern, .. } => pattern,
            Action::JobOutput { job } => job,
            Action::Skip(Skip::AgentOnly) => "(skipped: never reaches the sandbox)",
            Action::Skip(Skip::Failed) => "(skipped: failed in the recording)",
            Action::Skip(Skip::UnknownTool) => "(skipped: unknown tool)",
        }
    }
}

/// What a call does in the sandbox. Paths are absolute.
#[derive(Debug, PartialEq)]
pub enum Action {
    Run {
        script: String,
        timeout: Duration,
    },
    /// Starts a background job, which the recording knows as `job`.
    Start {
        script: String,
        job: Option<String>,
    },
    JobOutput {
        job: String,
    },
    Write {
        path: String,
        content: String,
    },
    Edit {
        path: String,
        old: String,
        new: String,
        all: bool,
    },
    Read {
        path: String,
    },
    Glob {
        directory: String,
        pattern: String,
    },
    Skip(Skip),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// The tool lives in the agent, as its to-do list does.
    AgentOnly,
    /// The agent's own checks refused the call, so it changed nothing.
    Failed,
    UnknownTool,
}

/// The start of a text on one line, for a message.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let mut chars =
        words.skip(1).map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c });
    let start: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() { start + "..." } else { start }
}
