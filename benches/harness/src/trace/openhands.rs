//! Reads OpenHands' list of events. The agent's actions that came in one answer of the model are a turn.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Action, Call, Format, Place, Shell, Skip, Trace, TraceError, Turn,
    editor::Editor,
    error::{decode, decode_all, gap, instant, path},
    tools,
};

const HOME: &str = "/workspace";
/// Its exit code for a command that it stopped waiting for.
const STILL_RUNNING: i64 = -1;
/// Actions that are the agent's own bookkeeping, and no answer of the model.
const BOOKKEEPING: [&str; 5] = ["system", "change_agent_state", "recall", "null", "condensation"];
const AGENT_ONLY: [&str; 7] =
    ["message", "finish", "think", "reject", "delegate", "task_tracking", "condensation_request"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    id: Option<i64>,
    source: Option<String>,
    timestamp: Option<String>,
    action: Option<String>,
    args: Value,
    tool_call_metadata: Value,
    observation: Option<String>,
    cause: Option<i64>,
    content: Value,
    extras: Value,
}

pub(super) fn read(raw: &[&RawValue]) -> Result<Trace, TraceError> {
    let events: Vec<(_, Event)> = decode_all(raw, Place::Entry)?;
    let observed = events.iter().map(|it| &it.1).filter(|event| event.observation.is_some());
    let answers: HashMap<_, _> = observed.filter_map(|event| Some((event.cause?, event))).collect();

    let (mut turns, mut last_response, mut previous) = (Vec::<Turn>::new(), None, None);
    for &(place, ref event) in &events {
        let broken = |cause| place.broken(cause);
        let now = event.timestamp.as_deref().map(instant).transpose().map_err(broken)?;
        let then = std::mem::replace(&mut previous, now);
        let Some(name) = event.action.as_deref().filter(|name| !BOOKKEEPING.contains(name)) else {
            continue;
        };
        let is_the_agents = event.source.as_deref() == Some("agent");
        // A user may run a command or edit a file too.
        if !is_the_agents && AGENT_ONLY.contains(&name) {
            continue;
        }
        let response = event.tool_call_metadata["model_response"]["id"].as_str();
        if response.is_none() || response != last_response {
            turns.push(Turn {
                place,
                wait: gap(then, now, false).map_err(broken)?,
                calls: Vec::new(),
            });
        }
        last_response = response;
        let answer = event.id.and_then(|id| answers.get(&id).copied());
        let call =
            call(name, &event.args, answer).map_err(|cause| broken(format!("{name}: {cause}")))?;
        turns.last_mut().expect("the first action begins a turn").calls.push(call);
    }
    Ok(Trace::new(Format::OpenHands, HOME.into(), Shell::Lasting, turns))
}

fn call(name: &str, args: &Value, answer: Option<&Event>) -> Result<Call, String> {
    let extras = answer.map_or(&Value::Null, |answer| &answer.extras);
    let code = extras["metadata"]["exit_code"].as_i64().or(extras["exit_code"].as_i64());
    let failed = answer.map(|answer| {
        let is_error = |text: &Value| text.as_str().is_some_and(|text| text.starts_with("ERROR"));
        code.map_or(
            answer.observation.as_deref() == Some("error") || is_error(&answer.content),
            |code| code != 0,
        )
    });
    let file = || path(HOME, "path", args["path"].as_str().unwrap_or_default().into());
    let is_whole =
        args["start"].as_i64().unwrap_or(0) == 0 && args["end"].as_i64().unwrap_or(-1) == -1;
    let mut succeeded = failed.map(|failed| !failed);
    let action = match (name, extras["new_content"].as_str(), args["content"].as_str()) {
        ("run", ..) => match tools::sent(args)? {
            Action::Run { script, .. } if code == Some(STILL_RUNNING) => {
                succeeded = None;
                Action::Start { script, job: None }
            }
            other => other,
        },
        ("read", ..) => Action::view(file()?),
        ("edit" | "write", ..) if failed == Some(true) => Action::Skip(Skip::Failed),
        ("edit", ..)
            if args["command"].as_str().is_some_and(|it| !matches!(it, "" | "undo_edit")) =>
        {
            decode::<Editor>(args)?.action(HOME)?
        }
        // However it came by them, these are the file's new contents.
        ("edit", Some(content), _) => Action::write(file()?, content.into()),
        ("write", _, Some(content)) if is_whole => Action::write(file()?, content.into()),
        ("edit" | "write", ..) => Action::Skip(Skip::Unplayable("its result is not recorded")),
        ("run_ipython", ..) => Action::Skip(Skip::Unplayable("it needs OpenHands' Jupyter kernel")),
        ("browse" | "browse_interactive", ..) => {
            Action::Skip(Skip::Unplayable("it needs OpenHands' browser"))
        }
        _ if AGENT_ONLY.contains(&name) => Action::Skip(Skip::AgentOnly),
        _ => Action::UNKNOWN,
    };
    Ok(Call { tool: name.into(), action, succeeded })
}
