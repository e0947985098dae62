//! What agents' tools do in a sandbox, by the names and arguments that their models call them with.

use serde::Deserialize;
use serde_json::Value;

use super::{
    Action, Call, Replacement, Skip,
    call::DEFAULT_TIMEOUT,
    editor::Editor,
    error::{argument, decode, path, seconds},
};

/// The shells of Terminus and OpenHands, which stay wherever they are left.
pub(super) const LASTING: [&str; 2] = ["bash_command", "execute_bash"];
const AGENT_ONLY: [&str; 10] = [
    "TodoWrite",
    "ExitPlanMode",
    "EnterPlanMode",
    "AskUserQuestion",
    "WebFetch",
    "WebSearch",
    "mark_task_complete",
    "think",
    "finish",
    "task_tracker",
];
const SIGKILL: i32 = 9;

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
struct Job {
    #[serde(alias = "shell_id", alias = "task_id")]
    bash_id: String,
}

#[derive(Deserialize)]
struct Write {
    content: String,
}

#[derive(Deserialize)]
struct Edit {
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
}

#[derive(Deserialize)]
struct MultiEdit {
    edits: Vec<Edit>,
}

#[derive(Deserialize)]
struct File {
    file_path: String,
}

#[derive(Deserialize)]
struct Look {
    pattern: Option<String>,
    path: Option<String>,
}

#[derive(Deserialize)]
struct Keys {
    keystrokes: String,
}

impl Recorded<'_> {
    pub fn call(&self, home: &str) -> Result<Call, String> {
        let failed = self.failed == Some(true);
        let action = match self.decode(home) {
            // The agent checks arguments and names before it acts.
            Err(_) if failed => Action::Skip(Skip::Failed),
            Ok(action) if action == Action::UNKNOWN && (failed || self.tool.is_empty()) => {
                Action::Skip(Skip::Failed)
            }
            action => {
                action.map_err(|cause| format!("{}: {cause}", self.tool))?.unless_refused(failed)
            }
        };
        Ok(Call { tool: self.tool.into(), action, succeeded: self.failed.map(|failed| !failed) })
    }

    fn decode(&self, home: &str) -> Result<Action, String> {
        let file = || path(home, "file_path", decode::<File>(self.arguments)?.file_path);
        let job = || decode::<Job>(self.arguments).map(|job| job.bash_id);
        let edit = |edits: Vec<Edit>| {
            let replacement = |it: Edit| Replacement {
                old: it.old_string,
                new: it.new_string,
                all: it.replace_all == Some(true),
            };
            Ok::<_, String>(Action::Edit {
                path: file()?,
                replacements: edits.into_iter().map(replacement).collect(),
            })
        };
        let look = |action: fn(String, String) -> Action| {
            let Look { pattern, path: given } = decode(self.arguments)?;
            let place = given.filter(|path| !path.is_empty()).unwrap_or_else(|| home.to_owned());
            Ok::<_, String>(action(
                path(home, "path", place)?,
                argument("pattern", pattern.unwrap_or_default())?,
            ))
        };
        Ok(match self.tool {
            "Bash" => self.bash(decode(self.arguments)?)?,
            "BashOutput" | "TaskOutput" => Action::JobOutput { job: job()? },
            "KillShell" | "KillBash" | "TaskStop" => {
                Action::Signal { job: job()?, signal: SIGKILL }
            }
            "Write" => Action::write(file()?, decode::<Write>(self.arguments)?.content),
            "Edit" => edit(vec![decode(self.arguments)?])?,
            "MultiEdit" => edit(decode::<MultiEdit>(self.arguments)?.edits)?,
            "Read" => Action::Read { path: file()? },
            "Glob" => look(Action::glob)?,
            "Grep" => look(Action::search)?,
            "LS" => look(|path, _| Action::view(path))?,
            "bash_command" => typed(decode::<Keys>(self.arguments)?.keystrokes)?,
            "execute_bash" => sent(self.arguments)?,
            "str_replace_editor" => decode::<Editor>(self.arguments)?.action(home)?,
            tool if AGENT_ONLY.contains(&tool) => Action::Skip(Skip::AgentOnly),
            _ => Action::UNKNOWN,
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

const STEERS: Action = Action::Skip(Skip::Unplayable("its keys steer a program on a screen"));

/// Terminus types into a terminal. Whole lines run as a script.
fn typed(keys: String) -> Result<Action, String> {
    if keys.trim().is_empty() {
        Ok(Action::Skip(Skip::AgentOnly))
    } else if keys.ends_with('\n') {
        Ok(Action::Run { script: argument("keystrokes", keys)?, timeout: DEFAULT_TIMEOUT })
    } else {
        Ok(STEERS)
    }
}

/// OpenHands sends its terminal a command, or keys for the last one, or nothing in order to wait.
pub(super) fn sent(arguments: &Value) -> Result<Action, String> {
    #[derive(Deserialize)]
    struct Sent {
        command: String,
        #[serde(default)]
        is_input: Value,
    }

    let Sent { command, is_input } = decode(arguments)?;
    Ok(match command.trim() {
        "" => Action::Skip(Skip::AgentOnly),
        keys if is_input == true || is_input == "true" || matches!(keys, "C-c" | "C-d" | "C-z") => {
            STEERS
        }
        _ => Action::Run { script: argument("command", command)?, timeout: DEFAULT_TIMEOUT },
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn action(tool: &str, arguments: Value, failed: bool) -> Action {
        let answer = "Command running in background with ID: b12. Output follows.";
        Recorded { tool, arguments: &arguments, answer, failed: Some(failed) }
            .call("/app")
            .unwrap()
            .action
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
        assert_eq!(
            action("bash_command", json!({"keystrokes": "ls\n"}), false),
            run("ls\n", 120_000)
        );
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
        assert_eq!(action("NotebookEdit", json!({}), false), Action::UNKNOWN);
    }
}
