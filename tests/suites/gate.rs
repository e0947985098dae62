//! The gate, judged by the order of events in the journal. A held CRIU stands for a slow checkpoint.

use std::sync::Arc;

use serde_json::json;
use turnpoint_tests::{Daemon, Run, Sandbox, SteeredCriu, suite, tiny_root, wait_until};

suite![
    a_checkpoint_that_is_done_within_the_wait_does_not_hold_the_gate,
    an_unfinished_checkpoint_holds_the_next_command,
    no_call_can_change_what_a_queued_checkpoint_saves,
    a_turn_that_changed_nothing_does_not_queue,
    a_checkpoint_whose_gate_is_waiting_goes_first,
    each_agent_has_its_own_gate,
    a_failed_checkpoint_shuts_the_gate_until_a_retry_succeeds,
    waived_changes_are_saved_by_the_next_checkpoint,
    a_crash_before_the_checkpoint_fails_its_turn,
    a_gate_that_fails_closed_refuses_at_its_deadline,
    a_gate_that_fails_open_abandons_a_late_checkpoint,
    a_gate_that_fails_open_passes_a_failed_checkpoint,
];

const SURVIVOR: &str = "sleep 9999 >/dev/null 2>&1 &";

fn one_worker() -> (Arc<Daemon>, SteeredCriu) {
    let criu = SteeredCriu::default();
    (Daemon::start(&["--criu", &criu.path(), "--checkpoint-workers", "1"]), criu)
}

/// Occupies the only worker, so that other sandboxes' checkpoints wait unfrozen.
fn block_the_worker(daemon: &Arc<Daemon>, criu: &SteeredCriu) -> Sandbox {
    let blocker = Sandbox::tiny(daemon);
    blocker.sh(SURVIVOR);
    criu.hold(true);
    blocker.cli("turn", &[]).ok();
    criu.wait_until_holding();
    blocker
}

fn since_the_turn_ended(sandbox: &Sandbox) -> Vec<String> {
    let events = sandbox.events();
    events[events.iter().rposition(|kind| kind == "turn_ended").unwrap() + 1..].to_vec()
}

fn wait_until_held(sandbox: &Sandbox, calls: usize) {
    wait_until("the gate holds them", || since_the_turn_ended(sandbox) == vec!["gate_held"; calls]);
}

fn a_checkpoint_that_is_done_within_the_wait_does_not_hold_the_gate() {
    let sandbox = Sandbox::tiny(&Daemon::start(&[]));
    sandbox.sh(&format!("echo a >/file; {SURVIVOR}"));
    sandbox.cli("turn", &[]).ok();
    wait_until("the turn is durable", || since_the_turn_ended(&sandbox) == ["turn_durable"]);

    let gate = sandbox.cli("gate", &["--json"]).json();
    assert_eq!(
        [&gate["held"], &gate["exposed_ms"], &gate["last"]["verdict"]],
        [&json!(false), &json!(0.0), &json!("full")]
    );
    sandbox.sh("true");
    assert_eq!(
        since_the_turn_ended(&sandbox),
        ["turn_durable", "command_started", "command_ended"]
    );
}

fn an_unfinished_checkpoint_holds_the_next_command() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh(&format!("echo saved >/file; {SURVIVOR}"));
    criu.hold(true);
    assert_eq!(sandbox.cli("turn", &["--json"]).json()["state"], "pending");
    let next = sandbox.shell("echo later >/file").start();
    wait_until_held(&sandbox, 1);
    criu.hold(false);
    next.finish().ok();

    assert_eq!(
        since_the_turn_ended(&sandbox),
        ["gate_held", "turn_durable", "command_started", "command_ended"]
    );
    assert!(sandbox.cli("log", &["--json"]).json()[1]["exposed_ms"].as_f64() > Some(0.0));
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "saved");
}

/// The sandbox is not frozen here, so only the gate keeps these calls out of the checkpoint.
fn no_call_can_change_what_a_queued_checkpoint_saves() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::tiny(&daemon);
    let script = "echo saved >/file; trap 'echo signal >>/file; exit' USR1; echo ready; while :; do sleep 9999 & wait; done";
    let job = sandbox.cli("exec", &["-d", "--", "sh", "-c", script]).ok();
    wait_until("the job is ready", || sandbox.cli("attach", &[&job]).ok() == "ready");
    let _blocker = block_the_worker(&daemon, &criu);
    sandbox.cli("turn", &[]).ok();

    let calls = [
        sandbox.shell("echo command >>/file").start(),
        sandbox.command("upload", &["-", "/uploaded"]).start_with(b"upload"),
        sandbox.command("signal", &[&job, "USR1"]).start(),
        sandbox.command("gate", &[]).start(),
    ];
    wait_until_held(&sandbox, calls.len());
    assert!(
        std::fs::read_to_string(sandbox.cgroup().join("cgroup.events"))
            .unwrap()
            .contains("frozen 0")
    );
    criu.hold(false);
    for call in calls {
        call.finish().ok();
    }
    assert_eq!(since_the_turn_ended(&sandbox)[4], "turn_durable");
    wait_until("all three have acted", || sandbox.sh("cat /file /uploaded").lines().count() == 4);

    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file; test ! -e /uploaded"), "saved");
}

fn a_turn_that_changed_nothing_does_not_queue() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::tiny(&daemon);
    let _blocker = block_the_worker(&daemon, &criu);
    sandbox.sh("ls /");
    let turn = sandbox.turn();
    criu.hold(false);
    assert_eq!([&turn["verdict"], &turn["frozen_ms"]], [&json!("none"), &json!(0.0)]);
}

fn a_checkpoint_whose_gate_is_waiting_goes_first() {
    let (daemon, criu) = one_worker();
    let [early, late] = [(); 2].map(|()| Sandbox::tiny(&daemon));
    let _blocker = block_the_worker(&daemon, &criu);
    for sandbox in [&early, &late] {
        sandbox.sh("echo a >/file");
    }
    for sandbox in [&early, &late] {
        sandbox.cli("turn", &[]).ok();
    }
    let next = late.shell("true").start();
    wait_until_held(&late, 1);
    criu.hold(false);
    next.finish().ok();
    early.cli("gate", &[]).ok();

    let [early, late] = [early, late].map(|sandbox| {
        let turn = &sandbox.cli("log", &["--json"]).json()[1];
        let [ended, queued] = ["ended_unix_ms", "queued_ms"].map(|key| turn[key].as_f64().unwrap());
        ended + queued
    });
    assert!(late < early, "they got the worker at {late} and {early}");
}

fn each_agent_has_its_own_gate() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::tiny(&daemon);
    let _blocker = block_the_worker(&daemon, &criu);
    sandbox.sh("echo a >/file");
    sandbox.cli("turn", &["--agent", "a"]).ok();
    let held = sandbox.command("gate", &["--agent", "a", "--json"]).start();
    wait_until_held(&sandbox, 1);
    assert_eq!(sandbox.cli("exec", &["--agent", "b", "cat", "/file"]).ok(), "a");
    criu.hold(false);
    assert_eq!(held.finish().json()["held"], true);
    assert_eq!(
        since_the_turn_ended(&sandbox),
        ["gate_held", "command_started", "command_ended", "turn_durable"]
    );
}

fn a_failed_checkpoint_shuts_the_gate_until_a_retry_succeeds() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh(&format!("echo saved >/file; {SURVIVOR}"));
    let before = daemon.footprint();
    criu.fail(true);
    sandbox.cli("turn", &["--wait"]).refused("turn 1 was not saved");
    sandbox.shell("echo later >/file").run().refused("turn 1 is not durable");
    sandbox.cli("restore", &["--to", "1"]).refused("turn 1 has no checkpoint");
    assert_eq!(daemon.footprint(), before);

    criu.fail(false);
    sandbox.sh("echo later >/file");
    assert_eq!(sandbox.crash_and_restore()["turn"]["verdict"], "full");
    assert_eq!(
        sandbox
            .sh("cat /file /proc/[0-9]*/comm")
            .lines()
            .filter(|line| ["saved", "sleep"].contains(line))
            .count(),
        2
    );
}

fn waived_changes_are_saved_by_the_next_checkpoint() {
    let (daemon, criu) = one_worker();
    let (sandbox, state) = (Sandbox::tiny(&daemon), tempfile::NamedTempFile::new().unwrap());
    let path = state.path().to_str().unwrap();
    std::fs::write(path, "the agent's state").unwrap();
    sandbox.sh(&format!("echo saved >/file; {SURVIVOR}"));
    criu.fail(true);
    sandbox.cli("turn", &["--wait", "--state", path]).refused("was not saved");
    sandbox.cli("gate", &["--waive"]).ok();
    sandbox.sh("true");

    criu.fail(false);
    let turn = sandbox.turn();
    assert_eq!(
        [&turn["turn"], &turn["parent"], &turn["verdict"]],
        [&json!(2), &json!(0), &json!("full")]
    );
    std::fs::write(path, "").unwrap();
    sandbox.cli("restore", &["--state-out", path]).ok();
    assert_eq!(
        [sandbox.sh("cat /file"), std::fs::read_to_string(path).unwrap()],
        ["saved", "the agent's state"]
    );
}

fn a_crash_before_the_checkpoint_fails_its_turn() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::tiny(&daemon);
    let _blocker = block_the_worker(&daemon, &criu);
    sandbox.sh("echo unsaved >/file");
    sandbox.cli("turn", &[]).ok();
    let held = sandbox.command("gate", &[]).start();
    wait_until_held(&sandbox, 1);
    let restored = {
        sandbox.cli("kill", &[]).ok();
        held.finish().refused("crashed");
        sandbox.cli("restore", &["--json"]).json()
    };
    criu.hold(false);
    assert_eq!([&restored["turn"]["turn"], &restored["left_behind"]], [0, 2]);
    assert_eq!(sandbox.cli("log", &["--json"]).json()[1]["state"], "failed");
    sandbox.sh("test ! -e /file");
}

fn a_gate_that_fails_closed_refuses_at_its_deadline() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::create(&daemon, tiny_root().path(), &["--gate-deadline", "50ms"]);
    let _blocker = block_the_worker(&daemon, &criu);
    sandbox.sh("echo saved >/file");
    sandbox.cli("turn", &[]).ok();
    sandbox.shell("echo later >/file").run().refused("deadline of 50ms");
    criu.hold(false);
    sandbox.cli("diff", &["1"]).ok();
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "saved");
}

/// A cut after the gate opened would pair this turn's agent state with part of the next turn.
fn a_gate_that_fails_open_abandons_a_late_checkpoint() {
    let (daemon, criu) = one_worker();
    let options = ["--gate-deadline", "50ms", "--fail-open"];
    let sandbox = Sandbox::create(&daemon, tiny_root().path(), &options);
    let _blocker = block_the_worker(&daemon, &criu);
    sandbox.sh("echo first >/file");
    sandbox.cli("turn", &[]).ok();
    sandbox.cli("turn", &[]).ok();
    sandbox.sh("echo second >>/file");
    criu.hold(false);
    assert_eq!(sandbox.turn()["parent"], 0);
    let log = sandbox.cli("log", &["--json"]).json();
    assert_eq!([&log[1]["state"], &log[2]["state"]], ["failed"; 2]);
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "first\nsecond");
}

fn a_gate_that_fails_open_passes_a_failed_checkpoint() {
    let (daemon, criu) = one_worker();
    let sandbox = Sandbox::create(&daemon, tiny_root().path(), &["--fail-open"]);
    sandbox.sh(SURVIVOR);
    criu.fail(true);
    sandbox.cli("turn", &["--wait"]).refused("was not saved");
    assert_eq!(sandbox.cli("gate", &["--json"]).json()["last"]["state"], "failed");
    assert_eq!(sandbox.events().last().unwrap(), "gate_waived");
}
