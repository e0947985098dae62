//! Reads mini-swe-agent 1's trajectories. Each message of the assistant is a turn.

use std::{collections::BTreeMap, sync::LazyLock};

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Action, Call, Format, Place, Shell, Trace, TraceError, Turn, Wait,
    error::{argument, decode_raw, directory, seconds},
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
    role: Role,
    content: Content,
    extra: Option<Extra>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Role {
    Assistant,
    User,
    System,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, or a list of parts that have `text`")]
enum Content {
    Text(String),
    /// The form that prompt caching leaves.
    Parts(Vec<Part>),
    Null(()),
}

#[derive(Deserialize)]
struct Part {
    text: String,
}

#[derive(Deserialize)]
struct Extra {
    response: Option<Response>,
}

#[derive(Deserialize)]
struct Response {
    created: Option<f64>,
}

impl Message {
    fn text(&self) -> String {
        match &self.content {
            Content::Text(text) => text.clone(),
            Content::Parts(parts) => parts.iter().map(|part| part.text.as_str()).collect(),
            Content::Null(()) => String::new(),
        }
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

    let places = (1..).map(Place::Message);
    let decoded =
        places.clone().zip(raw).map(|(place, raw)| decode_raw(raw).map_err(|c| place.broken(c)));
    let messages: Vec<Message> = decoded.collect::<Result<_, _>>()?;

    let mut turns = Vec::new();
    let mut previous = None;
    for (index, (place, message)) in places.zip(&messages).enumerate() {
        if message.role != Role::Assistant {
            continue;
        }
        let created = message.extra.as_ref().and_then(|extra| extra.response.as_ref()?.created);
        let created = created.map(|time| if time > MAX_UNIX_S { time / 1000.0 } else { time });
        let gap =
            created.zip(previous).map_or(0.0, |(now, then): (f64, f64)| (now - then).max(0.0));
        let time = seconds("the gap since the last response", gap).map_err(|c| place.broken(c))?;
        previous = created;

        let mut calls = Vec::new();
        if let Some(script) = command(&message.text()) {
            let script = argument("the command", script).map_err(|cause| place.broken(cause))?;
            let answer = messages.get(index + 1).filter(|next| next.role == Role::User);
            // The command that submits is answered with the submission alone.
            let submits = submitted && index + 2 == messages.len();
            let succeeded =
                answer.and_then(|answer| outcome(&answer.text()).or(submits.then_some(true)));
            calls.push(Call {
                tool: "bash".to_owned(),
                action: Action::Run { script, timeout },
                succeeded,
            });
        }
        turns.push(Turn { place, wait: Wait { time, includes_calls: true }, calls });
    }
    let environment = env.unwrap_or_default();
    Ok(Trace { format: Format::MiniSweAgent, home, shell: Shell::Fresh, environment, turns })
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

    use serde_json::{Value, json};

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
        let waits: Vec<_> = trace.turns.iter().map(|turn| turn.wait.time.as_secs()).collect();
        assert_eq!(waits, [0, 4, 0, 7, 65]);
        assert_eq!((trace.home.as_str(), trace.turns[4].place), ("/testbed", Place::Message(10)));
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
        let wait = parse(json!({}), messages).unwrap().turns[1].wait;
        assert_eq!(wait.time, Duration::from_millis(5500));
    }

    #[test]
    fn an_error_names_the_message_and_the_cause() {
        for (message, expected) in [
            (json!({"content": ""}), "message 2: missing field `role`"),
            (json!({"role": "assistant"}), "message 2: missing field `content`"),
            (json!({"role": "assistant", "content": 5}), "message 2: content: expected text"),
            (says("", 1_000_000_000), "message 2: the gap since the last response is"),
        ] {
            let error = parse(json!({}), json!([says("", 1), message])).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error:?} is not {expected:?}");
        }
    }
}
