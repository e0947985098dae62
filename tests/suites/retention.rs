//! Pins, labels, undo, many forks, and the removal of checkpoints.

use std::{collections::BTreeSet, fs, thread};

use serde_json::{Value, json};
use turnpoint_tests::{
    Daemon, Run, Sandbox, SteeredCriu, UNSAVEABLE, sandbox, suite, tiny_root, wait_until,
};

suite![
    a_collection_frees_only_what_nothing_needs,
    a_sandboxes_own_limits_apply_by_themselves,
    a_collection_is_safe_beside_turns_forks_and_restores,
    what_an_agent_has_yet_to_be_handed_stays,
    the_way_back_from_a_head_with_only_files_stays,
    labels_name_turns,
    a_restore_can_be_undone,
    many_forks_are_of_one_turn_and_each_is_reseeded,
];

/// A turn with a file, a process, a session and an agent's state of its own.
fn mark(sandbox: &Sandbox, value: u64) -> u64 {
    let script = format!("x={value}; echo $x >/file; sleep 9999 >/dev/null 2>&1 &");
    sandbox.cli("exec", &["--session", "s", &script]).ok();
    end_turn(sandbox, &value.to_string(), &["--wait"]).json()["turn"].as_u64().unwrap()
}

fn end_turn(sandbox: &Sandbox, state: &str, options: &[&str]) -> turnpoint_tests::Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, state).unwrap();
    sandbox.command("turn", options).args(["--json", "--state"]).arg(file.path()).run()
}

#[track_caller]
fn assert_marked(sandbox: &Sandbox, value: u64) {
    let found = sandbox.cli("exec", &["--session", "s", "echo $x; cat /file"]).ok();
    assert_eq!(found, format!("{value}\n{value}"));
}

fn kept(sandbox: &Sandbox) -> Vec<u64> {
    let log = sandbox.cli("log", &["--all", "--json"]).json();
    let kept = log.as_array().unwrap().iter().filter(|it| it["collected"] == false);
    kept.map(|turn| turn["turn"].as_u64().unwrap()).collect()
}

fn removed(sandbox: &Sandbox, options: &[&str]) -> Value {
    sandbox.command("gc", options).arg("--json").run().json()[0]["removed"].clone()
}

fn a_collection_frees_only_what_nothing_needs() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    (1..=5).for_each(|value| assert_eq!(mark(&sandbox, value), value));
    let stored = || {
        let blobs = fs::read_dir(daemon.state_dir.join("blobs")).unwrap().flatten();
        let count = |folder| fs::read_dir(daemon.state_dir.join(folder)).unwrap().count();
        [
            count("pool/snapshots".into()),
            count("images".into()),
            blobs.map(|it| count(it.path())).sum(),
        ]
    };
    sandbox.cli("pin", &["2"]).ok();
    let fork = sandbox.fork(&["--from", "3"]);
    assert_eq!(removed(&sandbox, &[]), json!([]));
    assert_eq!(removed(&sandbox, &["--max-checkpoints", "2", "--dry-run"]), json!([0, 1, 3]));
    assert_eq!(stored(), [6, 5, 12]);
    assert_eq!(removed(&sandbox, &["--max-checkpoints", "2"]), json!([0, 1, 3]));
    assert_eq!((kept(&sandbox), stored()), (vec![2, 4, 5], [4, 4, 8]));

    for arguments in [
        &["restore", "--to", "3"][..],
        &["fork", "x", "--from", "3"],
        &["diff", "3"],
        &["pin", "3"],
    ] {
        sandbox.cli(arguments[0], &arguments[1..]).refused("turn 3 has been collected");
    }
    sandbox.cli("gc", &["--max-checkpoints", "0"]).refused("above 0");
    daemon.restart();
    fork.crash_and_restore();
    assert_marked(&fork, 3);
    drop(fork);
    sandbox.cli("restore", &["--to", "2"]).ok();
    sandbox.cli("unpin", &["2"]).ok();
    removed(&sandbox, &["--max-history", "1"]);
    assert_eq!(kept(&sandbox).len(), 2, "the head, and where an undo would go");
    assert_eq!(sandbox.cli("fsck", &["--json"]).json()[0]["newest_sound_turn"], 2);
    sandbox.crash_and_restore();
    assert_marked(&sandbox, 2);
}

fn a_sandboxes_own_limits_apply_by_themselves() {
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let few = Sandbox::create(&daemon, root.path(), &["--max-checkpoints", "2"]);
    let young = Sandbox::create(&daemon, root.path(), &["--max-age", "1s"]);
    let fork = few.fork(&[]);
    for last in [3, 6] {
        for sandbox in [&few, &young, &fork] {
            (last - 2..=last).for_each(|value| _ = mark(sandbox, value));
        }
        let expected = [vec![last - 1, last], vec![last], vec![last - 1, last]];
        wait_until("the rest have gone", || [&few, &young, &fork].map(kept) == expected);
        daemon.restart();
    }
    young.crash_and_restore();
    assert_marked(&young, 6);
}

fn a_collection_is_safe_beside_turns_forks_and_restores() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    thread::scope(|scope| {
        // The values come back, so a new checkpoint finds the records of one that is going.
        let work = scope.spawn(|| {
            for value in (0..12).map(|round| round % 3) {
                mark(&sandbox, value);
                match value {
                    0 => assert_marked(&sandbox.fork(&[]), value),
                    1 => _ = sandbox.crash_and_restore(),
                    _ => _ = sandbox.cli("sleep", &[]).ok(),
                }
                sandbox.cli("fsck", &[]).ok();
                assert_marked(&sandbox, value);
            }
        });
        while !work.is_finished() {
            removed(&sandbox, &["--max-checkpoints", "1"]);
        }
    });
    assert!(kept(&sandbox).len() <= 3);
}

fn what_an_agent_has_yet_to_be_handed_stays() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--criu", &criu.path()]);
    let sandbox = Sandbox::tiny(&daemon);
    let handed = |agent: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        sandbox.command("restore", &["--agent", agent, "--state-out"]).arg(file.path()).run().ok();
        fs::read_to_string(file).unwrap()
    };
    // The restore of an agent that has never called is a real one, which could be undone.
    sandbox.sh("true");
    end_turn(&sandbox, "away", &["--agent", "b", "--wait"]).ok();
    sandbox.crash_and_restore();
    mark(&sandbox, 2);
    assert_eq!(removed(&sandbox, &["--max-checkpoints", "1"]), json!([0]));
    assert_eq!(handed("b"), "away");
    assert_eq!(removed(&sandbox, &["--max-checkpoints", "1"]), json!([1]));

    // The state of a turn that failed is in no checkpoint, and the next daemon has only its record.
    criu.fail(true);
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    end_turn(&sandbox, "unsaved", &["--wait"]).refused("was not saved");
    removed(&sandbox, &["--max-checkpoints", "1"]);
    criu.fail(false);
    daemon.restart();
    removed(&sandbox, &["--max-checkpoints", "1"]);
    sandbox.cli("gate", &[]).ok();
    assert_eq!(handed(""), "unsaved");
}

fn the_way_back_from_a_head_with_only_files_stays() {
    let sandbox = sandbox();
    sandbox.keep();
    for _ in 1..=3 {
        sandbox.turn();
    }
    sandbox.wait_until_idle();
    sandbox.cli("restore", &["--to", "1"]).ok();
    sandbox.ask(UNSAVEABLE);
    let [_, head] = [(); 2].map(|()| {
        sandbox.cli("turn", &["--wait"]);
        sandbox.listed()["head"].as_u64().unwrap()
    });
    removed(&sandbox, &["--max-checkpoints", "1"]);
    assert!(matches!(kept(&sandbox)[..], [1, _undo, last] if last == head), "{:?}", kept(&sandbox));
}

fn labels_name_turns() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    mark(&sandbox, 1);
    sandbox.cli("pin", &["--label", "good"]).ok();
    mark(&sandbox, 2);
    assert_eq!(sandbox.cli("pin", &["1", "--json"]).json()["label"], "good");
    sandbox.cli("pin", &["--label", "good"]).refused("turn 1 has the label good");
    sandbox.cli("pin", &["--label", "7"]).refused("all digits");
    sandbox.cli("pin", &["--label", "a b"]).refused("not a valid name");
    sandbox.cli("pin", &["9"]).refused("has no turn 9");
    assert!(sandbox.cli("log", &[]).ok().contains("[pinned as good]"));
    assert_marked(&sandbox.fork(&["--from", "good"]), 1);
    sandbox.cli("restore", &["--to", "good"]).ok();
    assert_marked(&sandbox, 1);
    assert_eq!(sandbox.cli("unpin", &["good", "--json"]).json()["pinned"], false);
    sandbox.cli("restore", &["--to", "good"]).refused("no turn labelled good");
    sandbox.cli("pin", &["2", "--label", "good"]).ok();
}

fn a_restore_can_be_undone() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    sandbox.cli("restore", &["--undo"]).refused("no restore to undo");
    for value in ["1", "2"] {
        sandbox.sh(&format!("echo {value} >/file"));
        sandbox.turn();
    }
    for (work, expected) in [("true", "2"), ("echo unsaved >/file", "unsaved")] {
        sandbox.sh(work);
        sandbox.cli("restore", &["--to", "1"]).ok();
        sandbox.crash_and_restore();
        for (id, expected) in [("a", expected), ("a", expected), ("b", "1"), ("c", expected)] {
            sandbox.cli("restore", &["--undo", "--request-id", &format!("{id} {work}")]).ok();
            assert_eq!(sandbox.sh("cat /file"), expected, "{id}");
        }
    }
}

fn many_forks_are_of_one_turn_and_each_is_reseeded() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    mark(&sandbox, 1);
    let script = "echo $TURNPOINT_SANDBOX $TURNPOINT_FORK_INDEX $TURNPOINT_SEED >>/seed";
    let options = ["try", "--count", "10", "--reseed", script, "--request-id", "r", "--json"];
    for _repeat in 0..2 {
        assert_eq!(sandbox.cli("fork", &options).json()[9]["sandbox"]["name"], "try-10");
    }
    assert_eq!(fs::read_dir(daemon.state_dir.join("images")).unwrap().count(), 1);
    let seeds = (1..=10).map(|index| {
        let fork = Sandbox { daemon: daemon.clone(), name: format!("try-{index}") };
        if index == 1 {
            fork.crash_and_restore();
            assert_marked(&fork, 1);
        }
        let line = fork.sh("cat /seed");
        line.strip_prefix(&format!("try-{index} {index} ")).unwrap().parse::<u32>().unwrap()
    });
    assert_eq!(BTreeSet::from_iter(seeds).len(), 10);

    let script = "echo no good; [ $TURNPOINT_FORK_INDEX = 1 ]";
    let failed = sandbox.cli("fork", &["bad", "--count", "2", "--reseed", script]);
    let complaint = "bad-2 was made, but not reseeded: the script exited with 1: no good";
    assert!(failed.code == Some(1) && failed.stderr.contains(complaint), "{failed:?}");
    assert!(String::from_utf8_lossy(&failed.stdout).contains("forked bad-1 from turn 1"));
}
