//! One tool call, and what it does in a sandbox.

use std::time::Duration;

use turnpoint_proto::v1::ExecRequest;

/// The limit for a command whose recording gives none. It is Claude Code's.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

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

    /// The outcome that a replay is compared with. A look succeeds whatever it finds, so its agreeing
    /// would show nothing.
    pub fn expected(&self) -> Option<bool> {
        match self.action {
            Action::Look { .. } | Action::JobOutput { .. } | Action::Skip(_) => None,
            _ => self.succeeded,
        }
    }

    /// What the call is about, in full. This is recorded text, and is not escaped.
    pub fn subject(&self) -> &str {
        match &self.action {
            Action::Run { script, .. } | Action::Start { script, .. } => script,
            Action::Exec { line, .. } => line,
            Action::Write { path, .. }
            | Action::Edit { path, .. }
            | Action::Lines { path, .. }
            | Action::Read { path } => path,
            Action::Look { path, pattern, .. } => {
                if pattern.is_empty() {
                    path
                } else {
                    pattern
                }
            }
            Action::JobOutput { job } | Action::Signal { job, .. } => job,
            Action::Skip(Skip::AgentOnly) => "(skipped: never reaches the sandbox)",
            Action::Skip(Skip::Failed) => "(skipped: failed in the recording)",
            Action::Skip(Skip::Unplayable(why)) => why,
        }
    }
}

/// Paths are absolute. A `job` is the recording's own name for one.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// In the agent's shell.
    Run {
        script: String,
        timeout: Duration,
    },
    /// The same, as a background job.
    Start {
        script: String,
        job: Option<String>,
    },
    /// A command just as the API once took it.
    Exec {
        request: Box<ExecRequest>,
        input: Vec<u8>,
        line: String,
        job: Option<String>,
    },
    JobOutput {
        job: String,
    },
    Signal {
        job: String,
        signal: i32,
    },
    /// With `archive`, the content is a tar archive to unpack there.
    Write {
        path: String,
        content: Vec<u8>,
        mode: Option<u32>,
        archive: bool,
    },
    /// All of the replacements, in order, or none.
    Edit {
        path: String,
        replacements: Vec<Replacement>,
    },
    /// Keeps a file's first `keep` lines, and puts `text` in place of the next `drop`.
    Lines {
        path: String,
        keep: usize,
        drop: usize,
        text: String,
    },
    Read {
        path: String,
    },
    /// A script of our own that only reads. It is given the path and the pattern as arguments.
    Look {
        script: &'static str,
        path: String,
        pattern: String,
    },
    Skip(Skip),
}

#[derive(Debug, PartialEq)]
pub struct Replacement {
    pub old: String,
    pub new: String,
    pub all: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// The tool lives in the agent, as its to-do list does.
    AgentOnly,
    /// The agent's own checks refused the call, so it changed nothing.
    Failed,
    /// It may have changed something, and this is why it cannot be played.
    Unplayable(&'static str),
}

impl Action {
    pub(super) const UNKNOWN: Self = Self::Skip(Skip::Unplayable("the tool is not known"));

    pub(super) fn write(path: String, content: String) -> Self {
        Self::Write { path, content: content.into(), mode: None, archive: false }
    }

    pub(super) fn replace(path: String, old: String, new: String, all: bool) -> Self {
        Self::Edit { path, replacements: vec![Replacement { old, new, all }] }
    }

    pub(super) fn glob(path: String, pattern: String) -> Self {
        let script = r#"shopt -s globstar; cd -- "$1" || exit; compgen -G "$2" || true"#;
        Self::Look { script, path, pattern }
    }

    pub(super) fn search(path: String, pattern: String) -> Self {
        Self::Look { script: r#"grep -rlE -e "$2" -- "$1" || true"#, path, pattern }
    }

    /// Of a file, or of a folder's names.
    pub(super) fn view(path: String) -> Self {
        let script = r#"if [ -d "$1" ]; then ls -- "$1"; else cat -- "$1"; fi"#;
        Self::Look { script, path, pattern: String::new() }
    }

    /// An agent checks an edit before it makes it, so one that failed changed nothing.
    pub(super) fn unless_refused(self, failed: bool) -> Self {
        match self {
            Self::Write { .. } | Self::Edit { .. } | Self::Lines { .. } if failed => {
                Self::Skip(Skip::Failed)
            }
            other => other,
        }
    }
}
