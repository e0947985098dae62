//! Automatic recovery, and telling every agent what it undid.

use std::{io::Write, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use turnpoint_tests::{
    Daemon, Ran, Run, Sandbox, SteeredCriu, UNSAVEABLE, sandbox, suite, test_root, wait_until,
};

suite![
    four_agents_are_each_told_what_was_lost,
    an_agent_is_told_of_every_recovery_that_it_slept_through,
    one_agents_rewind_is_news_to_the_others,
    a_move_between_branches_undoes_what_the_other_lacks,
    what_followed_the_cut_of_a_running_command_is_undone,
    processes_that_were_left_out_are_news_and_stay_out,
    an_acknowledgement_can_be_repeated,
    a_crash_loop_stops_at_its_cap,
    a_recovery_that_fails_is_tried_again,
    a_files_only_checkpoint_needs_consent,
    consent_can_be_given_at_creation,
    a_files_only_cut_that_was_in_time_is_kept,
];

const SURVIVOR: &str = "sleep 9999 >/dev/null 2>&1 &";

fn call(sandbox: &Sandbox, agent: &str, verb: &str, arguments: &[&str]) -> Ran {
    sandbox.cli(verb, &[&["--agent", agent], arguments].concat())
}

fn lost(restored: &Value) -> Vec<String> {
    let commands = restored["lost"].as_array().unwrap().iter();
    commands
        .map(|lost| format!("{}: {}", lost["agent"], lost["summary"]).replace('"', ""))
        .collect()
}

fn wait_for_state(sandbox: &Sandbox, state: &str) {
    wait_until(&format!("it is {state}"), || sandbox.listed()["state"] == state);
}

fn four_agents_are_each_told_what_was_lost() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let write = |agent: &str, word: &str| {
        call(&sandbox, agent, "exec", &["sh", "-c", &format!("echo {word} >>/log")]).ok();
    };
    let end = |agent: &str, state: &str| {
        let arguments = ["--agent", agent, "--wait", "--state", "-"];
        sandbox.command("turn", &arguments).start_with(state.as_bytes()).finish().ok();
    };
    write("a", "a1");
    write("b", "b1");
    end("a", "a's");
    let job = call(&sandbox, "c", "exec", &["-d", "sleep", "9999"]).ok();
    call(&sandbox, "d", "gate", &[]).ok();
    end("b", "b's");
    write("a", "a2");
    write("c", "c1");
    let init = Pid::from_raw(sandbox.listed()["init_pid"].as_i64().unwrap() as i32).unwrap();
    kill_process(init, Signal::KILL).unwrap();
    wait_until("it is back", || sandbox.listed()["epoch"] == 2);

    let state = tempfile::NamedTempFile::new().unwrap();
    for (agent, saved) in [("a", "a's"), ("b", "b's"), ("c", ""), ("d", "")] {
        let calls: [(_, &[_]); 6] = [
            ("exec", &["true"]),
            ("gate", &["--waive"]),
            ("turn", &[]),
            ("upload", &["-", "/file"]),
            ("download", &["/log"]),
            ("signal", &[&job]),
        ];
        for (verb, arguments) in calls {
            call(&sandbox, agent, verb, arguments).refused(
                "back to turn 2, which undid command 4 (sh -c echo a2 >>/log), command 5 (",
            );
        }
        let told = call(
            &sandbox,
            agent,
            "restore",
            &["--json", "--state-out", state.path().to_str().unwrap()],
        )
        .json();
        assert_eq!(lost(&told), ["a: sh -c echo a2 >>/log", "c: sh -c echo c1 >>/log"]);
        assert_eq!([&told["already_restored"], &told["resumed"]], [&json!(true), &json!([3])]);
        assert_eq!(std::fs::read_to_string(&state).unwrap(), saved);
        // One that goes on must not be undone by the next one's acknowledgement.
        write(agent, agent);
    }
    assert_eq!(call(&sandbox, "newcomer", "exec", &["cat", "/log"]).ok(), "a1\nb1\na\nb\nc\nd");
}

fn an_agent_is_told_of_every_recovery_that_it_slept_through() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    call(&sandbox, "sleeper", "exec", &["echo", "first"]).ok();
    for (word, saved) in [("second", false), ("kept", true), ("third", false)] {
        sandbox.cli("exec", &["echo", word]).ok();
        if saved {
            sandbox.turn();
            continue;
        }
        sandbox.cli("kill", &[]).ok();
        sandbox.cli("gate", &[]).refused("went back to turn");
        sandbox.cli("restore", &[]).ok();
    }
    daemon.restart();
    call(&sandbox, "sleeper", "gate", &[]).refused("went back to turn 1");
    let told = call(&sandbox, "sleeper", "restore", &["--json"]).json();
    assert_eq!(lost(&told), ["sleeper: echo first", ": echo second", ": echo third"]);
    sandbox.cli("gate", &[]).ok();
}

fn one_agents_rewind_is_news_to_the_others() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    call(&sandbox, "a", "exec", &["echo", "undone"]).ok();
    call(&sandbox, "a", "turn", &["--wait"]).ok();
    let restored = call(&sandbox, "b", "restore", &["--to", "0", "--json"]).json();
    assert_eq!(
        (lost(&restored), &restored["already_restored"]),
        (vec!["a: echo undone".into()], &json!(false))
    );
    call(&sandbox, "b", "gate", &[]).ok();
    call(&sandbox, "a", "gate", &[]).refused("back to turn 0, which undid command 1");
}

fn a_move_between_branches_undoes_what_the_other_lacks() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let go = |turn: &str| lost(&sandbox.cli("restore", &["--to", turn, "--json"]).json());
    call(&sandbox, "w", "exec", &["echo", "a"]).ok();
    sandbox.turn();
    assert_eq!(go("0"), ["w: echo a"]);
    sandbox.cli("exec", &["echo", "b"]).ok();
    sandbox.turn();
    assert_eq!([go("1"), go("2"), go("1")], [[": echo b"], ["w: echo a"], [": echo b"]]);
    assert_eq!(
        call(&sandbox, "w", "restore", &[]).ok(),
        format!("{} had already gone back to turn 1\n  undone: command 2: echo b", sandbox.name)
    );
}

fn what_followed_the_cut_of_a_running_command_is_undone() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let [_, stopped] =
        ["1111", "2222"].map(|time| sandbox.cli("exec", &["-d", "sleep", time]).ok());
    let mut upload = sandbox
        .command("upload", &["-", "/file"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    upload.stdin.as_mut().unwrap().write_all(&vec![0; 3 << 20]).unwrap();
    wait_until("it has begun", || sandbox.cli("jobs", &["--json"]).json()[2].is_object());
    sandbox.turn();
    assert!(upload.wait().unwrap().success());
    sandbox.cli("signal", &[&stopped]).ok();

    let told = sandbox.crash_and_restore();
    assert_eq!(lost(&told), [": sleep 2222", ": upload /file"]);
    assert_eq!([&told["lost"][0]["partly"], &told["resumed"]], [&json!(true), &json!([1, 2])]);
}

fn processes_that_were_left_out_are_news_and_stay_out() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    call(&sandbox, "w", "exec", &["-d", "sleep", "9999"]).ok();
    sandbox.turn();
    sandbox.cli("restore", &["--files-only"]).ok();
    call(&sandbox, "w", "gate", &[]).refused("but no processes, which undid part of command 1");
    assert_eq!(sandbox.crash_and_restore()["files_only"], true);
    assert!(!sandbox.sh("cat /proc/[0-9]*/comm").contains("sleep"));
}

fn an_acknowledgement_can_be_repeated() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let append = || sandbox.cli("exec", &["--request-id", "r", "sh", "-c", "echo x >>/log"]);
    append().ok();
    sandbox.cli("kill", &[]).ok();
    append().refused("undid command 1");
    let acknowledge = || sandbox.cli("restore", &["--request-id", "ack", "--json"]).json();
    let first = acknowledge();
    append().ok();
    assert_eq!(acknowledge(), first);
    assert_eq!(sandbox.sh("cat /log"), "x");
}

fn a_crash_loop_stops_at_its_cap() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    for _ in 0..6 {
        wait_for_state(&sandbox, "running");
        sandbox.cli("kill", &[]).ok();
    }
    sandbox.cli("gate", &[]).refused("after 5 recoveries in a row");
    assert_eq!(
        (&sandbox.listed()["epoch"], sandbox.events().last().unwrap().as_str()),
        (&json!(6), "recovery_stopped")
    );
    sandbox.cli("restore", &[]).ok();
    sandbox.cli("kill", &[]).ok();
    wait_for_state(&sandbox, "running");
}

fn a_recovery_that_fails_is_tried_again() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--criu", &criu.path()]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh(SURVIVOR);
    sandbox.turn();
    criu.fail(true);
    sandbox.cli("kill", &[]).ok();
    criu.wait_until_failed();
    criu.fail(false);
    sandbox.cli("gate", &[]).refused("went back to turn 1");
}

fn a_files_only_checkpoint_needs_consent() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask(&format!("x = 1; {UNSAVEABLE}"));
    // The second turn changes nothing, and must not pass for exact.
    for _ in 0..2 {
        let turn = sandbox.turn();
        assert_eq!([&turn["files_only"], &turn["rule"]], [&json!(true), &json!("unsaveable")]);
        assert!(turn["reason"].as_str().unwrap().contains("on python3 (pid "), "{turn}");
    }
    sandbox.cli("fork", &["copy"]).refused("--files-only");
    sandbox.ask("s.close()");
    assert_eq!(sandbox.turn()["files_only"], false);
    sandbox.crash_and_restore();
    assert_eq!(sandbox.ask("print(x)"), "1");

    sandbox.ask(&format!("open('/file', 'w').write('saved'); {UNSAVEABLE}"));
    sandbox.turn();
    sandbox.cli("kill", &[]).ok();
    sandbox.cli("gate", &[]).refused("was not recovered: turn 4 has only files");
    sandbox.cli("restore", &[]).refused("on python3 (pid ");
    sandbox.cli("restore", &["--files-only"]).ok();
    assert_eq!(sandbox.sh("cat /file; echo; pgrep -c python || true"), "saved\n0");
}

fn consent_can_be_given_at_creation() {
    let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), &["--accept-files-only"]);
    sandbox.keep();
    sandbox.ask(UNSAVEABLE);
    sandbox.turn();
    sandbox.cli("kill", &[]).ok();
    sandbox.cli("gate", &[]).refused("went back to turn 1, with its files but no processes");
    assert_eq!(sandbox.cli("restore", &["--json"]).json()["turn"]["files_only"], true);
}

/// The gate opens while the cut is held, and so before it can be tried again.
fn a_files_only_cut_that_was_in_time_is_kept() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start_in(None, &["--criu", &criu.path()]);
    let sandbox =
        Sandbox::create(&daemon, &test_root(), &["--fail-open", "--gate-deadline", "1ms"]);
    sandbox.keep();
    sandbox.ask(UNSAVEABLE);
    criu.hold(true);
    sandbox.cli("turn", &[]).ok();
    criu.wait_until_holding();
    sandbox.cli("gate", &[]).ok();
    criu.hold(false);
    assert_eq!(sandbox.cli("diff", &["1", "--json"]).json()["turn"]["rule"], "unsaveable");
}
