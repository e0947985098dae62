//! Reads mini-swe-agent's trajectories. Each answer of the model is a turn.
//!
//! In format 1 its command is in its text. In 1.1 its commands are listed in `extra.actions`.

use std::{collections::BTreeMap, sync::LazyLock};

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Action, Call, Format, Place, Shell, Trace, TraceError, Turn,
    error::{argument, decode_all, decode_raw, directory, gap, seconds},
};

const DEFAULT_HOME: &str = "/testbed";
const DEFAULT_TIMEOUT_S: f64 = 60.0;
/// The year 5138. A larger `created` is in milliseconds, as some providers give it.
const MAX_UNIX_S: f64 = 1e11;

/// What the agent itself takes for a command.
static BLOCK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)```bash\s*\n(.*?)\n```").expect("the pattern is valid"));

#[derive(Default, Deserialize)]
struct Info {
    exit_status: Option<String>,
    submission: Option<String>,
    config: Option<Config>,
}

#[derive(Deserialize)]
struct Config {
    environment: Option<Environment>,
}

#[derive(Default, Deserialize)]
struct Environment {
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    timeout: Option<f64>,
}

#[derive(Deserialize)]
struct Message {
    /// A message in the form of the Responses API has none.
    role: Option<String>,
    content: Option<Content>,
    extra: Option<Extra>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, or a list of parts")]
enum Content {
    Text(String),
    /// The form that prompt caching leaves.
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    text: Option<String>,
}

#[derive(Deserialize)]
struct Extra {
    #[serde(default)]
    response: Value,
    actions: Option<Vec<Listed>>,
    returncode: Option<i64>,
    timestamp: Option<f64>,
}

#[derive(Deserialize)]
struct Listed {
    command: String,
}

impl Message {
    fn text(&self) -> String {
        match &self.content {
            Some(Content::Text(text)) => text.clone(),
            Some(Content::Parts(parts)) => {
                parts.iter().filter_map(|part| part.text.as_deref()).collect()
            }
            None => String::new(),
        }
    }

    fn is_the_models(&self) -> bool {
        self.role.as_deref() == Some("assistant") || self.listed().is_some()
    }

    fn listed(&self) -> Option<&[Listed]> {
        self.extra.as_ref()?.actions.as_deref()
    }

    fn commands(&self) -> Vec<String> {
        let listed = self.listed().map(|all| all.iter().map(|it| it.command.clone()).collect());
        listed.unwrap_or_else(|| Vec::from_iter(command(&self.text())))
    }

    fn succeeded(&self) -> Option<bool> {
        let code = self.extra.as_ref().and_then(|extra| extra.returncode);
        code.map(|code| code == 0).or_else(|| outcome(&self.text()))
    }

    fn time(&self) -> Option<f64> {
        let extra = self.extra.as_ref()?;
        let time = extra.timestamp.or(extra.response["created"].as_f64())?;
        Some(if time > MAX_UNIX_S { time / 1000.0 } else { time })
    }
}

pub(super) fn read(info: Option<&RawValue>, raw: &[&RawValue]) -> Result<Trace, TraceError> {
    let bad_info = |cause| TraceError::Malformed(format!("info: {cause}"));
    let info: Info = info.map(decode_raw).transpose().map_err(bad_info)?.unwrap_or_default();
    let Environment { cwd, env, timeout } =
        info.config.and_then(|config| config.environment).unwrap_or_default();
    let home = cwd.filter(|cwd| !cwd.is_empty()).unwrap_or_else(|| DEFAULT_HOME.to_owned());
    let home = directory("config.environment.cwd", home).map_err(bad_info)?;
    let timeout = timeout.filter(|&timeout| timeout != 0.0).unwrap_or(DEFAULT_TIMEOUT_S);
    let timeout = seconds("config.environment.timeout", timeout).map_err(bad_info)?;
    let submitted = info.exit_status.as_deref() == Some("Submitted");

    let messages: Vec<(_, Message)> = decode_all(raw, Place::Message)?;
    // The last known time, and whether commands have run since.
    let (mut turns, mut previous) = (Vec::new(), (None, false));
    for (index, &(place, ref message)) in messages.iter().enumerate() {
        if !message.is_the_models() {
            previous = message.time().map_or(previous, |time| (Some(time), false));
            continue;
        }
        let wait =
            gap(previous.0, message.time(), previous.1).map_err(|cause| place.broken(cause))?;
        previous = (message.time(), true);

        let mut answers =
            messages[index + 1..].iter().map(|it| &it.1).take_while(|it| !it.is_the_models());
        let mut calls = Vec::new();
        for script in message.commands() {
            let script = argument("the command", script).map_err(|cause| place.broken(cause))?;
            // The command that submits is answered with the submission alone.
            let submits = submitted && index + 2 == messages.len();
            let succeeded =
                answers.next().and_then(|answer| answer.succeeded().or(submits.then_some(true)));
            calls.push(Call {
                tool: "bash".to_owned(),
                action: Action::Run { script, timeout },
                succeeded,
            });
        }
        turns.push(Turn { place, wait, calls });
    }
    let (environment, submission) =
        (env.unwrap_or_default(), info.submission.filter(|_| submitted));
    Ok(Trace {
        environment,
        submission,
        ..Trace::new(Format::MiniSweAgent, home, Shell::Fresh, turns)
    })
}

/// A message with no block, or with several, ran nothing.
fn command(message: &str) -> Option<String> {
    let mut blocks = BLOCK.captures_iter(message);
    let first = blocks.next()?;
    blocks.next().is_none().then(|| first[1].trim().to_owned())
}

fn outcome(answer: &str) -> Option<bool> {
    let answer = answer.trim_start();
    if answer.starts_with("The last command <command>") && answer.contains("</command> timed out") {
        return Some(false);
    }
    let (code, _) = answer.strip_prefix("<returncode>")?.split_once("</returncode>")?;
    Some(code.trim().parse::<i64>().ok()? == 0)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn parse(info: Value, messages: Value) -> Result<Trace, TraceError> {
        let trace =
            json!({"trajectory_format": "mini-swe-agent-1", "info": info, "messages": messages});
        Trace::parse(trace.to_string().as_bytes())
    }

    fn says(content: &str, created: u64) -> Value {
        json!({"role": "assistant", "content": content, "extra": {"response": {"created": created}}})
    }

    fn answer(content: &str) -> Value {
        json!({"role": "user", "content": [{"type": "text", "text": content}]})
    }

    #[test]
    fn a_message_runs_its_one_block() {
        let messages = json!([
            {"role": "system", "content": "Answer like this:\n```bash\nexample\n```"},
            says("First.\n```bash\ngrep -q x\nfalse\n```", 100),
            answer("<returncode>1</returncode>\n<output><returncode>0</returncode></output>"),
            says("```bash\none\n```\n```bash\ntwo\n```", 104),
            answer("Please always provide EXACTLY ONE action"),
            says("```python\nprint()\n```", 103),
            answer("Please always provide EXACTLY ONE action"),
            says("```bash\nsleep 99\n```", 110),
            answer("The last command <command>sleep 99</command> timed out and has been killed."),
            says("```bash\ngit diff\n```", 175),
            answer("diff --git a/f b/f"),
        ]);
        let trace = parse(json!({"exit_status": "Submitted"}), messages).unwrap();
        let calls: Vec<_> = trace.calls().map(|call| (call.subject(), call.expected())).collect();
        assert_eq!(
            calls,
            [
                ("grep -q x\nfalse", Some(false)),
                ("sleep 99", Some(false)),
                ("git diff", Some(true))
            ]
        );
        let waits: Vec<_> =
            trace.turns.iter().filter_map(|turn| Some(turn.wait?.time.as_secs())).collect();
        assert_eq!(waits, [4, 0, 7, 65]);
        assert_eq!((trace.home.as_str(), trace.turns[4].place), ("/testbed", Place::Message(10)));
    }

    #[test]
    fn format_1_1_lists_its_commands_and_times_their_answers() {
        let lists = |commands: &[&str], time| {
            let actions = Vec::from_iter(commands.iter().map(|it| json!({"command": it})));
            json!({"content": "```bash\nquoted\n```", "extra": {"actions": actions, "timestamp": time}})
        };
        let ended =
            |code, time| json!({"role": "tool", "extra": {"returncode": code, "timestamp": time}});
        let messages = json!([
            lists(&["true", "false"], 10.0), ended(0, 11.0), ended(1, 12.0),
            lists(&["git diff"], 14.5), {"role": "exit", "content": "diff"},
        ]);
        let trace =
            parse(json!({"exit_status": "Submitted", "submission": "diff"}), messages).unwrap();
        let calls = Vec::from_iter(trace.calls().map(|call| (call.subject(), call.expected())));
        assert_eq!(calls, [("true", Some(true)), ("false", Some(false)), ("git diff", Some(true))]);
        let wait = trace.turns[1].wait.unwrap();
        assert_eq!((wait.time.as_millis(), wait.includes_calls), (2500, false));
        assert_eq!(trace.submission.as_deref(), Some("diff"));
    }

    #[test]
    fn the_recorded_environment_is_used() {
        let environment = json!({"cwd": "/src/", "env": {"PAGER": "cat"}, "timeout": 5});
        let info = json!({"config": {"environment": environment}});
        let trace = parse(info, json!([says("```bash\nls\n```", 1)])).unwrap();
        assert_eq!((trace.home.as_str(), trace.environment["PAGER"].as_str()), ("/src", "cat"));
        let call = &trace.turns[0].calls[0];
        assert_eq!(
            call.action,
            Action::Run { script: "ls".into(), timeout: Duration::from_secs(5) }
        );
        assert_eq!(call.expected(), None);
    }

    #[test]
    fn times_in_milliseconds_are_recognised() {
        let messages = json!([says("", 1_763_510_882_000), says("", 1_763_510_887_500)]);
        let wait = parse(json!({}), messages).unwrap().turns[1].wait.unwrap();
        assert_eq!(wait.time, Duration::from_millis(5500));
    }

    #[test]
    fn an_error_names_the_message_and_the_cause() {
        for (message, expected) in [
            (
                json!({"extra": {"actions": [{}]}}),
                "message 2: extra.actions[0]: missing field `command`",
            ),
            (json!({"role": "assistant", "content": 5}), "message 2: content: expected text"),
            (says("", 1_000_000_000), "message 2: the gap before it is"),
        ] {
            let error = parse(json!({}), json!([says("", 1), message])).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error:?} is not {expected:?}");
        }
    }
}
