//! Kills the daemon at every step of checkpoints, restores (lazy ones, and to standbys), forks,
//! recoveries, sleeps, wakings and collections, and at seeded moments of them. The oracle compares each
//! restore with its cut.

use std::{
    collections::BTreeMap, fs, path::PathBuf, process::ExitCode, sync::Arc, thread::sleep,
    time::Duration,
};

use turnpoint_tests::{
    Daemon, Run, Running, Sandbox, Tripwire, is_long,
    shell_keeper::{KEEPER, ask, state},
    trial, wait_until,
};

const VERBS: [&str; 7] = ["turn", "restore", "fork", "kill", "sleep", "wake", "gc"];
/// Longer than any of them takes, so that some deaths come just after.
const SPAN_MS: u64 = 400;

/// Of restoring.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Plain,
    Lazy,
    Standby,
}

fn main() -> ExitCode {
    let mut trials = vec![trial("deaths at seeded moments", at_seeded_moments)];
    for verb in VERBS {
        let run = move || at_each_step(verb, Way::Plain);
        trials.push(trial(&format!("a death at each step of a {verb}"), run));
    }
    for (name, way) in [("lazy restore", Way::Lazy), ("restore to a standby", Way::Standby)] {
        let run = move || at_each_step("restore", way);
        trials.push(trial(&format!("a death at each step of a {name}"), run));
    }
    turnpoint_tests::run(trials)
}

fn draw(round: u64, what: &str, bound: u64) -> u64 {
    let digest = blake3::hash(format!("{round} {what}").as_bytes());
    u64::from_le_bytes(*digest.as_bytes().first_chunk().unwrap()) % bound
}

fn at_seeded_moments() {
    let (mut arena, rounds) = (Arena::new(Way::Plain), if is_long() { 500 } else { 14 });
    for round in 1..=rounds {
        arena.play(round, VERBS[round as usize % VERBS.len()], |_, start| {
            let call = start();
            sleep(Duration::from_millis(draw(round, "moment", SPAN_MS)));
            call
        });
    }
    arena.finish(&format!("{rounds} moments"));
}

fn at_each_step(verb: &'static str, way: Way) {
    // A collection is one transaction and a few removals.
    let (stride, fewest) = if verb == "gc" { (3, 6) } else { (15, 20) };
    let (mut arena, stride) = (Arena::new(way), if is_long() { 1 } else { stride });
    let mut calls = Vec::new();
    for step in (stride / 2..).step_by(stride) {
        let mut tripped = None;
        arena.play(step as u64, verb, |sandbox, start| {
            let tripwire = Tripwire::set(sandbox.daemon.pid(), step);
            let mut call = start();
            call.wait();
            // The recovery that follows a kill has steps too.
            sandbox.cli("gate", &[]);
            let status = (way == Way::Standby).then(|| sandbox.daemon.cli(&["status", "--json"]));
            tripped = tripwire.finish();
            if let (None, Some(status)) = (tripped, status) {
                assert_eq!(status.json()["standbys_used"], 1);
            }
            call
        });
        let Some(call) = tripped else { break };
        calls.push(call);
    }
    assert!(calls.len() >= fewest / stride, "a {verb} has more steps than {calls:?}");
    arena.finish(&format!("{} steps of a {verb}", calls.len()));
}

struct Arena {
    daemon: Arc<Daemon>,
    sandbox: Sandbox,
    /// What each acknowledged turn holds.
    saved: BTreeMap<u64, String>,
    cut_short: u32,
    way: Way,
}

#[track_caller]
fn assert_exact(comparison: &serde_json::Value) {
    assert_eq!(comparison["differing"], 0, "{comparison}");
}

impl Arena {
    fn new(way: Way) -> Self {
        let mut options = vec!["--audit", "1", "--pool-size", "1G"];
        options.extend((way == Way::Standby).then_some("--standby-memory=1G"));
        let daemon = Daemon::start_in(None, &options);
        let sandbox = Sandbox::tiny(&daemon);
        sandbox.sh(KEEPER);
        if way == Way::Lazy {
            ask(&sandbox, "large=x; while [ ${#large} -lt 19999999 ]; do large=$large$large; done");
        }
        let mut arena = Self { daemon, sandbox, saved: BTreeMap::new(), cut_short: 0, way };
        arena.saved.insert(1, arena.set(0));
        arena.sandbox.turn();
        arena
    }

    fn set(&self, value: u64) -> String {
        ask(&self.sandbox, &format!("x={value}; echo $x >/x"));
        format!("{value} {value}")
    }

    /// `until_death` starts the call, and returns it when the daemon is to die.
    fn play(
        &mut self,
        round: u64,
        verb: &str,
        until_death: impl FnOnce(&Sandbox, &dyn Fn() -> Running) -> Running,
    ) {
        if verb == "gc" {
            let value = self.set(round + 1000);
            self.saved.insert(self.sandbox.turn()["turn"].as_u64().unwrap(), value);
        }
        let (unsaved, fork) = (self.set(round + 1), Sandbox::reserve(&self.daemon));
        let Self { daemon, sandbox, saved, cut_short, way } = self;
        let before = sandbox.listed();
        let target = *saved.keys().nth(draw(round, "turn", saved.len() as u64) as usize).unwrap();
        let arguments = match verb {
            "turn" => vec!["--wait".into()],
            "restore" => vec!["--to".into(), target.to_string()],
            "fork" => vec![fork.name.clone(), "--from".into(), target.to_string()],
            "gc" => vec!["--max-checkpoints".into(), "1".into()],
            _ => vec![],
        };
        let event = if verb == "wake" { "woke" } else { "slept" };
        let sleeps = || sandbox.events().iter().filter(|kind| *kind == event).count();
        let earlier_sleeps = sleeps();
        if verb == "wake" {
            sandbox.cli("sleep", &[]).ok();
        }
        if *way == Way::Standby {
            sandbox.cli("pin", &[&target.to_string()]).ok();
            wait_until("it is ready", || daemon.cli(&["status", "--json"]).json()["standbys"] == 1);
        }
        let word = if verb == "wake" { "gate" } else { verb };
        let call = until_death(sandbox, &|| sandbox.command(word, &[]).args(&arguments).start());
        daemon.restart();
        let is_acknowledged = call.finish().code == Some(0);
        *cut_short += u32::from(!is_acknowledged);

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
        let (log, known) = (sandbox.cli("log", &["--all", "--json"]).json(), saved.len());
        saved.retain(|&turn, _| log[turn as usize]["collected"] == false);
        let is_done = match verb {
            "sleep" | "wake" => sleeps() > earlier_sleeps,
            "gc" => saved.len() < known,
            "turn" => after["head"] != before["head"],
            "fork" => !fork.listed().is_null(),
            _ => went_back,
        };
        assert!(!went_back || ["restore", "kill"].contains(&verb), "round {round} went back");
        assert!(is_done || !is_acknowledged, "round {round} lost its {verb}");
        match (verb, is_done) {
            ("turn", true) => assert_eq!(saved.insert(head, unsaved.clone()), None),
            ("restore", true) => assert_eq!(head, target),
            ("fork", true) => assert_eq!(state(&fork), saved[&target], "round {round}"),
            _ => {}
        }
        [after, fork.listed()]
            .iter()
            .map(|it| &it["comparison"])
            .filter(|it| !it.is_null())
            .for_each(assert_exact);
        // A sandbox that stayed frozen would never answer.
        let expected = if went_back { &saved[&head] } else { &unsaved };
        assert_eq!(state(sandbox), *expected, "round {round}");
    }

    fn finish(self, what: &str) {
        let Self { daemon, sandbox, saved, cut_short, way } = self;
        for (turn, expected) in &saved {
            let restored = sandbox.cli("restore", &["--json", "--to", &turn.to_string()]).json();
            assert_exact(&restored["sandbox"]["comparison"]);
            assert_eq!(state(&sandbox), *expected, "turn {turn}");
        }
        let mut instances = fs::read_dir(daemon.state_dir.join("instances")).unwrap().flatten();
        let was_lazy = instances.any(|instance| {
            fs::read_to_string(instance.path().join("shim.log"))
                .is_ok_and(|log| log.contains("lazily"))
        });
        assert_eq!(was_lazy, way == Way::Lazy);
        eprintln!("{what}: {cut_short} calls were cut short, and {} turns restored", saved.len());
        drop(sandbox);
        wait_until("nothing is left", || daemon.footprint() == [] as [PathBuf; 0]);
        daemon.wait_until_no_helper_is_left();
    }
}
