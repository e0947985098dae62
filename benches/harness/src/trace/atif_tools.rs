//! What the tools of Claude Code and Terminus do in a sandbox. ATIF leaves that to each agent.

use std::{path::Path, time::Duration};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Action, Skip,
    error::{argument, decode, seconds},
    excerpt,
};

/// Terminus's tool, which types into a terminal.
pub(super) const TERMINAL: &str = "bash_command";
/// Claude Code's limit for a call that sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Recorded<'a> {
    pub tool: &'a str,
    pub arguments: &'a Value,
    /// What the tool told the model.
    pub answer: &'a str,
    pub failed: Option<bool>,
}

#[derive(Deserialize)]
struct Bash {
    command: String,
    run_in_background: Option<bool>,
    #[serde(rename = "timeout")]
    timeout_ms: Option<f64>,
}

#[derive(Deserialize)]
struct BashOutput {
    bash_id: String,
}

#[derive(Deserialize)]
struct Write {
    file_path: String,
    content: String,
}

#[derive(Deserialize)]
struct Edit {
    file_path: String,
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
}

#[derive(Deserialize)]
struct Read {
    file_path: String,
}

#[derive(Deserialize)]
struct Glob {
    pattern: String,
    path: Option<String>,
}

#[derive(Deserialize)]
struct Keys {
    keystrokes: String,
}

impl Recorded<'_> {
    pub fn action(&self, home: &str) -> Result<Action, String> {
        let failed = self.failed == Some(true);
        match self.decode(home) {
            // The agent checks arguments, names and edits before it acts.
            Err(_) | Ok(Action::Write { .. } | Action::Edit { .. }) if failed => {
                Ok(Action::Skip(Skip::Failed))
            }
            Ok(Action::Skip(Skip::UnknownTool)) if failed || self.tool.is_empty() => {
                Ok(Action::Skip(Skip::Failed))
            }
            action => action,
        }
    }

    fn decode(&self, home: &str) -> Result<Action, String> {
        Ok(match self.tool {
            "Bash" => self.bash(decode(self.arguments)?)?,
            "BashOutput" => {
                Action::JobOutput { job: decode::<BashOutput>(self.arguments)?.bash_id }
            }
            "Write" => {
                let Write { file_path, content } = decode(self.arguments)?;
                Action::Write { path: path(home, "file_path", file_path)?, content }
            }
            "Edit" => {
                let edit: Edit = decode(self.arguments)?;
                Action::Edit {
                    path: path(home, "file_path", edit.file_path)?,
                    old: edit.old_string,
                    new: edit.new_string,
                    all: edit.replace_all.unwrap_or(false),
                }
            }
            "Read" => {
                let Read { file_path } = decode(self.arguments)?;
                Action::Read { path: path(home, "file_path", file_path)? }
            }
            "Glob" => {
                let glob: Glob = decode(self.arguments)?;
                let directory = glob.path.filter(|path| !path.is_empty());
                Action::Glob {
                    directory: path(home, "path", directory.unwrap_or_else(|| home.to_owned()))?,
                    pattern: argument("pattern", glob.pattern)?,
                }
            }
            TERMINAL => typed(decode::<Keys>(self.arguments)?.keystrokes)?,
            "TodoWrite" | "ExitPlanMode" | "WebFetch" | "WebSearch" | "mark_task_complete" => {
                Action::Skip(Skip::AgentOnly)
            }
            _ => Action::Skip(Skip::UnknownTool),
        })
    }

    fn bash(&self, bash: Bash) -> Result<Action, String> {
        let script = argument("command", bash.command)?;
        if bash.run_in_background == Some(true) {
            let named = self.answer.split_once("with ID: ").map(|(_, rest)| rest);
            let job =
                named.and_then(|rest| rest.split(|c: char| c == '.' || c.is_whitespace()).next());
            return Ok(Action::Start { script, job: job.map(str::to_owned) });
        }
        let timeout = match bash.timeout_ms.filter(|&ms| ms != 0.0) {
            Some(ms) => seconds("timeout", ms / 1000.0)?,
            None => DEFAULT_TIMEOUT,
        };
        Ok(Action::Run { script, timeout })
    }
}

fn path(home: &str, field: &str, path: String) -> Result<String, String> {
    if path.is_empty() {
        return Err(format!("{field} is empty"));
    }
    Ok(Path::new(home).join(argument(field, path)?).to_string_lossy().into_owned())
}

/// Whole lines run as a script. Other keys steer a program on a screen that a replay lacks.
fn typed(keys: String) -> Result<Action, String> {
    if keys.trim().is_empty() {
        Ok(Action::Skip(Skip::AgentOnly))
    } else if keys.ends_with('\n') {
        Ok(Action::Run { script: argument("keystrokes", keys)?, timeout: DEFAULT_TIMEOUT })
    } else {
        let keys = excerpt(&keys, 40);
        Err(format!("the keys {keys:?} are not a whole command line, so they cannot be replayed"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn action(tool: &str, arguments: Value, failed: bool) -> Action {
        let answer = "Command running in background with ID: b12. Output follows.";
        Recorded { tool, arguments: &arguments, answer, failed: Some(failed) }
            .action("/app")
            .unwrap()
    }

    fn run(script: &str, timeout_ms: u64) -> Action {
        Action::Run { script: script.into(), timeout: Duration::from_millis(timeout_ms) }
    }

    #[test]
    fn a_command_has_its_timeout_or_is_a_named_job() {
        assert_eq!(action("Bash", json!({"command": "ls"}), false), run("ls", 120_000));
        assert_eq!(
            action("Bash", json!({"command": "ls", "timeout": 2500}), false),
            run("ls", 2500)
        );
        assert_eq!(action(TERMINAL, json!({"keystrokes": "ls\n"}), false), run("ls\n", 120_000));
        assert_eq!(
            action("Bash", json!({"command": "serve", "run_in_background": true}), false),
            Action::Start { script: "serve".into(), job: Some("b12".into()) }
        );
    }

    #[test]
    fn a_call_that_failed_is_played_only_if_it_had_reached_the_sandbox() {
        assert_eq!(action("Bash", json!({"command": "false"}), true), run("false", 120_000));
        assert_eq!(
            action("Read", json!({"file_path": "f"}), true),
            Action::Read { path: "/app/f".into() }
        );
        for (tool, arguments) in [
            ("Write", json!({"file_path": "/f", "content": ""})),
            ("Edit", json!({"file_path": "/f", "old_string": "a", "new_string": "b"})),
            ("Bash", json!({"cmd": "ls"})),
            ("", json!({})),
        ] {
            assert_eq!(action(tool, arguments, true), Action::Skip(Skip::Failed), "{tool}");
        }
    }

    #[test]
    fn the_agents_own_tools_are_told_from_unknown_ones() {
        assert_eq!(action("TodoWrite", json!({"todos": []}), false), Action::Skip(Skip::AgentOnly));
        assert_eq!(action("NotebookEdit", json!({}), false), Action::Skip(Skip::UnknownTool));
    }
}
