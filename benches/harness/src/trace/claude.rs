//! Reads what Claude Code prints with `--output-format stream-json`, and its session logs, which add
//! times. The lines that share a message id are one answer of the model, and so one turn.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Action, Format, Place, Shell, Skip, Trace, TraceError, Turn,
    error::{decode_all, directory, gap, instant},
    tools::Recorded,
};

const DEFAULT_HOME: &str = "/app";

#[derive(Deserialize)]
struct Line {
    #[serde(rename = "type")]
    kind: String,
    cwd: Option<String>,
    timestamp: Option<String>,
    /// The call that started the sub-agent whose line this is.
    parent_tool_use_id: Option<String>,
    #[serde(default)]
    message: Value,
}

impl Line {
    fn blocks(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.message["content"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(move |block| block["type"] == kind)
    }
}

pub(super) fn read(raw: &[&RawValue]) -> Result<Trace, TraceError> {
    let lines: Vec<(_, Line)> = decode_all(raw, Place::Entry)?;
    let home = match lines.iter().find_map(|(place, line)| Some((place, line.cwd.clone()?))) {
        Some((place, cwd)) => directory("cwd", cwd).map_err(|cause| place.broken(cause))?,
        None => DEFAULT_HOME.into(),
    };
    let results = lines.iter().flat_map(|(_, line)| line.blocks("tool_result"));
    let results: HashMap<_, _> =
        results.filter_map(|it| Some((it["tool_use_id"].as_str()?, it))).collect();
    let delegated: HashSet<_> =
        lines.iter().filter_map(|(_, line)| line.parent_tool_use_id.as_deref()).collect();

    let (mut turns, mut last_id, mut then) = (Vec::<Turn>::new(), None, None);
    for &(place, ref line) in &lines {
        let broken = |cause| place.broken(cause);
        let now = line.timestamp.as_deref().map(instant).transpose().map_err(broken)?;
        if line.kind == "user" {
            then = now;
        }
        if line.kind != "assistant" {
            continue;
        }
        let id = line.message["id"].as_str();
        if id.is_none() || id != last_id {
            turns.push(Turn { place, wait: None, calls: Vec::new() });
        }
        last_id = id;
        let turn = turns.last_mut().expect("the first answer begins a turn");
        // The wait lasts until its first call, which may follow a long thought.
        if turn.calls.is_empty() {
            turn.wait = gap(then, now, false).map_err(broken)?;
        }
        for block in line.blocks("tool_use") {
            let id = block["id"].as_str().unwrap_or_default();
            let content = results.get(id).map(|result| &result["content"]);
            let recorded = Recorded {
                tool: block["name"]
                    .as_str()
                    .ok_or_else(|| broken("a tool_use has no name".into()))?,
                arguments: &block["input"],
                answer: content
                    .and_then(|it| it.as_str().or(it[0]["text"].as_str()))
                    .unwrap_or_default(),
                failed: results.get(id).map(|result| result["is_error"] == true),
            };
            let mut call = recorded.call(&home).map_err(broken)?;
            if delegated.contains(id) && call.action == Action::UNKNOWN {
                call.action = Action::Skip(Skip::AgentOnly);
            }
            turn.calls.push(call);
        }
    }
    Ok(Trace::new(Format::ClaudeCode, home, Shell::Homing, turns))
}
