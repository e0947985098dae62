//! Reads Harbor's Agent Trajectory Interchange Format. Each step of the agent is a turn.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Call, Format, Place, Shell, Trace, TraceError, Turn, Wait,
    error::{decode, decode_raw, directory, gap, instant, seconds, to_value},
    tools::{self, Recorded},
};

const DEFAULT_HOME: &str = "/app";

#[derive(Deserialize)]
struct Agent {
    extra: Option<AgentExtra>,
}

#[derive(Deserialize)]
struct AgentExtra {
    cwds: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Step {
    source: Source,
    timestamp: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    observation: Option<Observation>,
    extra: Option<StepExtra>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Source {
    Agent,
    User,
    System,
}

#[derive(Default, Deserialize)]
struct StepExtra {
    llm_seconds: Option<f64>,
    /// Where Harbor's converter for Claude Code puts the outcome of a step's only call.
    tool_result_is_error: Option<bool>,
}

#[derive(Deserialize)]
struct ToolCall {
    tool_call_id: Option<String>,
    function_name: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize)]
struct Observation {
    results: Option<Vec<ToolResult>>,
}

#[derive(Deserialize)]
struct ToolResult {
    source_call_id: Option<String>,
    #[serde(default)]
    content: Value,
    extra: Option<ResultExtra>,
}

#[derive(Deserialize)]
struct ResultExtra {
    is_error: Option<bool>,
}

pub(super) fn read(agent: Option<&RawValue>, steps: &[&RawValue]) -> Result<Trace, TraceError> {
    let home = home(agent).map_err(|cause| TraceError::Malformed(format!("agent: {cause}")))?;
    let mut turns = Vec::new();
    let mut previous = None;
    for (position, raw) in (1..).zip(steps) {
        let value = to_value(raw).map_err(|cause| Place::Step(position).broken(cause))?;
        let place = Place::Step(value["step_id"].as_u64().unwrap_or(position));
        let step: Step = decode(&value).map_err(|cause| place.broken(cause))?;
        if step.source == Source::Agent {
            let wait = step.wait(place, previous.as_ref())?;
            let calls = step.calls(&home).map_err(|cause| place.broken(cause))?;
            turns.push(Turn { place, wait, calls });
        }
        previous = step.timestamp.map(|timestamp| (place, timestamp));
    }
    let mut calls = turns.iter().flat_map(|turn| &turn.calls);
    let in_terminal = calls.any(|call| tools::LASTING.contains(&call.tool.as_str()));
    let shell = if in_terminal { Shell::Lasting } else { Shell::Homing };
    Ok(Trace::new(Format::Atif, home, shell, turns))
}

fn home(agent: Option<&RawValue>) -> Result<String, String> {
    let agent: Option<Agent> = agent.map(decode_raw).transpose()?;
    match agent.and_then(|agent| agent.extra?.cwds?.into_iter().next()) {
        Some(first) => directory("extra.cwds", first),
        None => Ok(DEFAULT_HOME.to_owned()),
    }
}

impl Step {
    fn wait(
        &self,
        place: Place,
        previous: Option<&(Place, String)>,
    ) -> Result<Option<Wait>, TraceError> {
        let at = |place: Place, text: &str| instant(text).map_err(|cause| place.broken(cause));
        let wait = match (
            self.extra.as_ref().and_then(|extra| extra.llm_seconds),
            &self.timestamp,
            previous,
        ) {
            (Some(time), ..) => seconds("extra.llm_seconds", time)
                .map(|time| Some(Wait { time, includes_calls: false })),
            (None, Some(now), Some((earlier, then))) => {
                gap(Some(at(*earlier, then)?), Some(at(place, now)?), true)
            }
            _ => Ok(None),
        };
        wait.map_err(|cause| place.broken(cause))
    }

    fn calls(&self, home: &str) -> Result<Vec<Call>, String> {
        let calls = self.tool_calls.as_deref().unwrap_or_default();
        let results = self.observation.as_ref().and_then(|o| o.results.as_deref());
        let is_alone = calls.len() == 1;
        let step_failed = self.extra.as_ref().and_then(|extra| extra.tool_result_is_error);
        let read = |call: &ToolCall| {
            let result =
                results.unwrap_or_default().iter().find(|result| match &result.source_call_id {
                    Some(id) => Some(id) == call.tool_call_id.as_ref(),
                    None => is_alone,
                });
            let failed = result.and_then(|result| result.extra.as_ref()?.is_error);
            let recorded = Recorded {
                tool: &call.function_name,
                arguments: &call.arguments,
                answer: result.and_then(|result| result.content.as_str()).unwrap_or_default(),
                failed: failed.or(step_failed.filter(|_| is_alone)),
            };
            recorded.call(home)
        };
        calls.iter().map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::trace::{Action, Skip};

    fn parse(steps: Value) -> Result<Trace, TraceError> {
        Trace::parse(json!({"schema_version": "ATIF-v1.7", "steps": steps}).to_string().as_bytes())
    }

    #[test]
    fn only_the_agents_steps_are_turns_and_each_has_its_wait() {
        let trace = parse(json!([
            {"step_id": 1, "source": "user", "timestamp": "2026-01-01T10:00:00Z"},
            {"step_id": 2, "source": "agent", "timestamp": "2026-01-01T12:00:03+02:00"},
            {"step_id": 3, "source": "agent", "timestamp": "2026-01-01T10:00:09", "extra": {"llm_seconds": 1.5}},
            {"step_id": 4, "source": "agent", "timestamp": "2026-01-01T10:00:08"},
            {"step_id": 5, "source": "agent", "tool_calls": null, "extra": null},
        ]));
        let turns = trace.unwrap().turns.into_iter();
        let seen =
            turns.map(|t| (t.place, t.wait.map(|it| (it.time.as_millis(), it.includes_calls))));
        let expected =
            [(2, Some((3000, true))), (3, Some((1500, false))), (4, Some((0, true))), (5, None)];
        assert_eq!(Vec::from_iter(seen), expected.map(|(id, wait)| (Place::Step(id), wait)));
    }

    #[test]
    fn results_are_matched_to_calls_by_id() {
        let write = |id| json!({"tool_call_id": id, "function_name": "Write", "arguments": {"file_path": "/f", "content": id}});
        let result = |id, failed| json!({"source_call_id": id, "extra": {"is_error": failed}});
        let trace = parse(json!([{
            "source": "agent",
            "tool_calls": [write("a"), write("b"), write("c")],
            "observation": {"results": [result("b", false), result("a", true)]},
        }]));
        let calls = &trace.unwrap().turns[0].calls;
        assert_eq!(calls[0].action, Action::Skip(Skip::Failed));
        assert_eq!(calls[1].action, Action::write("/f".into(), "b".into()));
        assert_eq!(calls.iter().map(Call::expected).collect::<Vec<_>>(), [None, Some(true), None]);
        assert!(calls[2].reaches_sandbox());
    }

    #[test]
    fn an_error_names_the_step_and_the_cause() {
        let call = |tool, arguments| json!({"source": "agent", "tool_calls": [{"function_name": tool, "arguments": arguments}]});
        for (step, expected) in [
            (json!(7), "step 2: expected an object, not 7"),
            (json!({"step_id": 9}), "step 9: missing field `source`"),
            (json!({"source": "robot"}), "step 2: source: unknown variant `robot`"),
            (
                json!({"source": "agent", "extra": {"llm_seconds": -1}}),
                "step 2: extra.llm_seconds is -1.0",
            ),
            (
                json!({"source": "agent", "extra": {"llm_seconds": "3"}}),
                "step 2: extra.llm_seconds: invalid type",
            ),
            (json!({"source": "agent", "timestamp": "noon"}), "step 2: timestamp \"noon\""),
            (call("Bash", json!({})), "step 2: Bash: missing field `command`"),
            (call("Bash", json!({"command": "a\0"})), "step 2: Bash: command holds a NUL"),
            (
                call("bash_command", json!({"keystrokes": "C-c"})),
                "none of its calls can be replayed: bash_command (its keys",
            ),
            (call("browse", json!({})), "none of its calls can be replayed: browse (the tool"),
        ] {
            let first = json!({"source": "user", "timestamp": "2026-01-01T10:00:00Z"});
            let error = parse(json!([first, step])).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error:?} is not {expected:?}");
        }
    }
}
