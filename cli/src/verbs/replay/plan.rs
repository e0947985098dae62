//! What `replay --dry-run` prints.

use anyhow::Result;
use serde_json::{Value, json};
use turnpoint_harness::trace::{Call, Trace, Turn, excerpt};

use crate::output::{self, count};

pub fn print(trace: &Trace, json: bool) -> Result<()> {
    let turns = (1..).zip(&trace.turns);
    if json {
        return output::json(
            &turns.map(|(number, turn)| turn_json(number, turn)).collect::<Vec<_>>(),
        );
    }
    let mut rows = Vec::new();
    for (number, turn) in turns {
        let wait = turn.wait.map_or("-".into(), |wait| format!("{:.1} s", wait.time.as_secs_f64()));
        let mut start = [number.to_string(), wait];
        let mut row = |tool: &str, recorded: &str, subject: &str| {
            let [number, wait] = std::mem::take(&mut start);
            rows.push([number, wait, excerpt(tool, 24), recorded.to_owned(), excerpt(subject, 70)]);
        };
        for call in &turn.calls {
            let recorded = call.succeeded.map_or("-", |ok| if ok { "succeeded" } else { "failed" });
            row(&call.tool, recorded, call.subject());
        }
        if turn.calls.is_empty() {
            row("-", "-", "(no call)");
        }
    }
    output::table(["TURN", "WAIT", "TOOL", "RECORDED", "CALL"], rows)?;
    let calls = trace.calls().filter(|call| call.reaches_sandbox()).count();
    let (turns, calls) = (count(trace.turns.len(), "turn"), count(calls, "call"));
    output::line(&format!(
        "{}: {turns} with {calls} to play, starting in {}",
        trace.format, trace.home
    ))
}

fn turn_json(number: usize, turn: &Turn) -> Value {
    let call_json = |call: &Call| {
        json!({
            "tool": call.tool,
            "subject": call.subject(),
            "played": call.reaches_sandbox(),
            "succeeded": call.succeeded,
        })
    };
    json!({
        "turn": number,
        "wait_ms": turn.wait.map(|wait| wait.time.as_millis()),
        "calls": turn.calls.iter().map(call_json).collect::<Vec<_>>(),
    })
}
