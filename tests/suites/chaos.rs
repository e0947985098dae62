//! Kills the daemon at seeded moments of checkpoints, restores, forks and recoveries.

use std::{collections::BTreeMap, path::PathBuf, thread::sleep, time::Duration};

use turnpoint_tests::{Daemon, Run, Sandbox, is_long, suite, test_root};

suite![no_death_of_the_daemon_loses_or_leaks_anything];

/// Longer than any of the four takes, so that some deaths come just after.
const SPAN_MS: u64 = 400;

fn draw(round: u64, what: &str, bound: u64) -> u64 {
    let digest = blake3::hash(format!("{round} {what}").as_bytes());
    u64::from_le_bytes(*digest.as_bytes().first_chunk().unwrap()) % bound
}

/// What the keeper has in its memory, and in its file.
fn state(sandbox: &Sandbox) -> String {
    sandbox.ask("print(x, open('/x').read())")
}

fn no_death_of_the_daemon_loses_or_leaks_anything() {
    let daemon = Daemon::start_in(None, &[]);
    let sandbox = Sandbox::create(&daemon, &test_root(), &[]);
    let set = |value: u64| {
        sandbox.ask(&format!("x = {value}; open('/x', 'w').write('{value}')"));
        format!("{value} {value}")
    };
    sandbox.keep();
    let mut saved = BTreeMap::from([(1, set(0))]);
    sandbox.turn();

    let rounds = if is_long() { 500 } else { 24 };
    let mut cut_short = 0;
    for round in 1..=rounds {
        let (unsaved, fork) = (set(round), Sandbox::reserve(&daemon));
        let before = sandbox.listed();
        let target = *saved.keys().nth(draw(round, "turn", saved.len() as u64) as usize).unwrap();
        let (verb, arguments) = match round % 4 {
            0 => ("turn", vec!["--wait".into()]),
            1 => ("restore", vec!["--to".into(), target.to_string()]),
            2 => ("fork", vec![fork.name.clone(), "--from".into(), target.to_string()]),
            _ => ("kill", vec![]),
        };
        let call = sandbox.command(verb, &[]).args(arguments).start();
        sleep(Duration::from_millis(draw(round, "moment", SPAN_MS)));
        daemon.restart();
        let is_acknowledged = call.finish().code == Some(0);
        cut_short += u32::from(!is_acknowledged);

        // This retries a turn that was cut short, and waits out a recovery.
        let gate = sandbox.cli("gate", &[]);
        if gate.code != Some(0) {
            gate.refused("went back to turn");
            assert_eq!(verb, "kill", "round {round} crashed the sandbox");
            sandbox.cli("restore", &[]).ok();
        }
        let after = sandbox.listed();
        let (head, went_back) =
            (after["head"].as_u64().unwrap(), after["epoch"] != before["epoch"]);
        let is_done = match verb {
            "turn" => after["head"] != before["head"],
            "fork" => !fork.listed().is_null(),
            _ => went_back,
        };
        assert!(is_done || !is_acknowledged, "round {round} lost its {verb}");
        match (verb, is_done) {
            ("turn", true) => assert_eq!(saved.insert(head, unsaved.clone()), None),
            ("restore", true) => assert_eq!(head, target),
            ("fork", true) => assert_eq!(state(&fork), saved[&target], "round {round}"),
            _ => {}
        }
        // A sandbox that stayed frozen would never answer.
        let expected = if went_back { &saved[&head] } else { &unsaved };
        assert_eq!(state(&sandbox), *expected, "round {round}");
    }

    for (turn, expected) in &saved {
        sandbox.cli("restore", &["--to", &turn.to_string()]).ok();
        assert_eq!(state(&sandbox), *expected, "turn {turn}");
    }
    eprintln!("{rounds} deaths cut {cut_short} calls short; {} turns restored", saved.len());
    drop(sandbox);
    assert_eq!(daemon.footprint(), [] as [PathBuf; 0]);
    daemon.wait_until_no_helper_is_left();
}
