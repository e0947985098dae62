//! Reads the scripted samples beside this file, which have what the public ones lack.

mod mutation;

use turnpoint_harness::trace::{Action, Format, Trace};

const CLAUDE_CODE: &str = include_str!("scripted/claude-code.jsonl");
const JOURNAL: &str = include_str!("scripted/journal.json");
const OPENHANDS: &str = include_str!("scripted/openhands.json");
const SWE_AGENT: &str = include_str!("scripted/swe-agent.traj");

fn read(text: &str) -> Trace {
    Trace::parse(text.as_bytes()).unwrap()
}

/// Each turn's wait in milliseconds, and its calls' tools and kinds.
fn outline(trace: &Trace) -> Vec<String> {
    let turns = trace.turns.iter().map(|turn| {
        let calls = turn.calls.iter().map(|call| {
            let action = format!("{:?}", call.action).replace("Skip(", "");
            format!(" {}:{}", call.tool, action.split([' ', '(', ')']).next().unwrap())
        });
        turn.wait.map_or("?".into(), |wait| wait.time.as_millis().to_string())
            + &String::from_iter(calls)
    });
    turns.collect()
}

#[test]
fn claude_codes_lines_are_grouped_by_message() {
    let trace = read(CLAUDE_CODE);
    assert_eq!((trace.format, &*trace.home), (Format::ClaudeCode, "/work"));
    assert_eq!(
        outline(&trace),
        [
            "3000 Write:Write",
            "2000 MultiEdit:Edit Bash:Start",
            "2000 Task:AgentOnly",
            "3000 Grep:Look Bash:Run",
            "1000 KillShell:Signal NotebookEdit:Unplayable Bash:Run",
        ]
    );
    assert!(
        matches!(&trace.turns[1].calls[1].action, Action::Start { job: Some(job), .. } if job == "b1")
    );
    assert_eq!(trace.turns[4].calls[2].expected(), Some(false));
    assert_eq!(read(&format!("[{}]", CLAUDE_CODE.trim().replace('\n', ","))), trace);
}

#[test]
fn openhands_actions_are_grouped_by_response() {
    let trace = read(OPENHANDS);
    assert_eq!(
        outline(&trace),
        [
            "? edit:Write edit:Lines",
            "3000 edit:Failed",
            "3000 run:Run",
            "3000 run_ipython:Unplayable",
            "3000 run:Unplayable",
        ]
    );
    for key in ["history", "trajectory"] {
        assert_eq!(read(&format!(r#"{{"{key}": {OPENHANDS}}}"#)), trace);
    }
}

#[test]
fn swe_agents_editors_are_played_as_edits() {
    assert_eq!(
        outline(&read(SWE_AGENT)).concat().replace("? ", " "),
        " create:Write edit:Lines edit:Edit insert:Lines str_replace_editor:Edit \
         str_replace_editor:Unplayable edit:Failed search_dir:Look bash:Run"
    );
}

#[test]
fn a_journal_follows_its_restores_and_counts_what_they_undid() {
    let trace = read(JOURNAL);
    assert_eq!(
        outline(&trace),
        [
            "? upload:Write exec:Exec",
            "2500 exec:Unplayable exec:Exec signal:Signal upload:Unplayable",
        ]
    );
    let jobs = trace.calls().filter_map(|call| match &call.action {
        Action::Exec { job, line, .. } => Some((&**line, job.as_deref())),
        _ => None,
    });
    assert_eq!(Vec::from_iter(jobs), [("sleep 9", Some("2")), ("grep one /note", None)]);
    assert!(
        matches!(&trace.turns[0].calls[0].action, Action::Write { content, .. } if content == b"one")
    );
}

#[test]
fn how_a_file_was_saved_makes_no_difference() {
    for sample in [CLAUDE_CODE, JOURNAL, OPENHANDS, SWE_AGENT] {
        let saved = format!("\u{feff}\r\n{}", sample.replace('\n', "\r\n\r\n"));
        let extended = sample.replace("\n{", "\n{\"later\": [1], ");
        assert_eq!([read(&saved), read(&extended)], [read(sample), read(sample)]);
    }
}

#[test]
fn no_mutation_is_fatal() {
    let mini = r#"{"trajectory_format": "mini-swe-agent-1.1", "info": {"exit_status": "Submitted",
        "config": {"environment": {"cwd": "/a", "timeout": 5, "env": {"A": "b"}}}}, "messages": [
        {"role": "assistant", "content": "```bash\nls\n```", "extra": {"response": {"created": 1}}},
        {"role": "user", "content": [{"text": "<returncode>0</returncode>"}]},
        {"extra": {"actions": [{"command": "ls"}], "timestamp": 3}}, {"extra": {"returncode": 1}}]}"#;
    let atif = include_str!("../../workloads/scripted/service.json");
    for sample in [CLAUDE_CODE, JOURNAL, OPENHANDS, SWE_AGENT, mini, atif] {
        mutation::fuzz(sample.as_bytes(), 1000);
    }
}
