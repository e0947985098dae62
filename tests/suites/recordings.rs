//! Real agents' runs, played three times: with no crash, with one in mid-run, and with one after the
//! last turn. All three must end with the same servers giving the same answers.

use std::{
    path::Path,
    process::ExitCode,
    sync::{Arc, Mutex},
};

use serde_json::Value;
use turnpoint_tests::{
    Daemon, Run, Sandbox, is_long, shared, skipped_for_lack_of, test_root, trial,
};

/// Each recording, the programs that it leaves listening, and whether the quick form plays it.
const RECORDINGS: [(&str, &[&str], bool); 16] = [
    ("configure-git-webserver.coder", &["nginx", "sshd"], true),
    ("fibonacci-server.c4", &["node"], false),
    ("fibonacci-server.coder", &["node"], false),
    ("fibonacci-server.gpt5", &["node"], true),
    ("git-multibranch.c4", &["nginx", "sshd"], false),
    ("git-multibranch.coder", &["nginx"], false),
    ("grid-pattern-transform.coder", &[], false),
    ("nginx-request-logging.c4", &["nginx"], false),
    ("nginx-request-logging.coder", &["nginx"], false),
    ("nginx-request-logging.gpt5", &["nginx"], false),
    ("openssl-selfsigned-cert.c4", &[], false),
    ("openssl-selfsigned-cert.coder", &[], true),
    ("openssl-selfsigned-cert.gpt5", &[], false),
    ("polyglot-c-py.coder", &[], false),
    ("polyglot-rust-c.c4", &[], false),
    ("polyglot-rust-c.coder", &[], false),
];

const PROBE: &str = include_str!("recordings/probe.py");

fn main() -> ExitCode {
    let Some(folder) = shared("traces/terminal-bench") else {
        return turnpoint_tests::run(vec![skipped_for_lack_of("traces/terminal-bench")]);
    };
    let chosen = RECORDINGS.into_iter().filter(|&(_, _, quick)| quick || is_long());
    let trials = chosen.map(|(name, servers, _)| {
        let file = folder.join(format!("{name}.json"));
        trial(name, move || survives_crashes(&file, servers))
    });
    let mut trials: Vec<_> = trials.collect();
    trials
        .extend(is_long().then(|| trial("the oracle agrees", move || the_oracle_agrees(&folder))));
    turnpoint_tests::run(trials)
}

/// Each turn reads the whole test tree.
fn the_oracle_agrees(folder: &Path) {
    let daemon = Daemon::start_in(None, &["--audit", "1"]);
    let names = Mutex::new(RECORDINGS.map(|recording| recording.0).into_iter());
    let turns = Mutex::new(0);
    let play_on = || {
        while let Some(name) = { names.lock().unwrap().next() } {
            let (sandbox, log) = replay(&daemon, &folder.join(format!("{name}.json")), &[]);
            *turns.lock().unwrap() += log.len() - 1;
            for turn in 1..log.len() {
                let diff = sandbox.cli("diff", &[&turn.to_string(), "--json"]).json();
                if diff["audit"]["given"] != diff["audit"]["needed"] {
                    eprintln!("{name}, turn {turn}: {} {}", diff["turn"]["reason"], diff["audit"]);
                }
            }
            let with_processes = (1..log.len()).filter(|&turn| saves_processes(&log[turn]));
            for turn in with_processes.chain([log.len() / 2, log.len() - 1]) {
                sandbox.cli("verify", &["--turn", &turn.to_string()]).ok();
            }
        }
    };
    std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(play_on)));
    let (counters, turns) =
        (&daemon.cli(&["status", "--json"]).json()["counters"], turns.into_inner().unwrap());
    eprintln!("{turns} turns: {counters}");
    assert_eq!(counters["verdicts_audited"], turns);
    for counter in ["verdicts_missed", "restores_inexact", "missed_by_probes"] {
        assert_eq!(counters[counter], 0, "{counter}");
    }
    assert!(counters["verdicts_needless"].as_u64().unwrap() as usize <= (turns / 200).max(1));
}

fn saves_processes(turn: &Value) -> bool {
    turn["verdict"] == "process" || turn["verdict"] == "full"
}

fn survives_crashes(file: &Path, servers: &[&str]) {
    let (calm, log) = replay(&Daemon::shared(), file, &[]);
    let answers = probe(&calm);
    let mut programs: Vec<_> =
        answers.lines().map(|line| line.split(' ').nth(1).unwrap()).collect();
    programs.sort();
    programs.dedup();
    assert_eq!(programs, servers, "{answers}");
    assert!(
        answers.lines().all(|line| line.contains(" HTTP/1.") || line.contains(" SSH-2.0")),
        "{answers}"
    );
    drop(calm);

    // Just after the last turn that saved processes, if there is a turn after it.
    let mid_run = log[..log.len() - 1]
        .iter()
        .rposition(saves_processes)
        .map_or(log.len() / 2, |turn| turn + 1);
    for crash_at in [mid_run.to_string(), "end".into()] {
        let (crashed, turns) = replay(&Daemon::shared(), file, &["--crash-at", &crash_at]);
        assert_eq!((turns.len(), &crashed.listed()["epoch"]), (log.len(), &2.into()));
        assert_eq!(probe(&crashed), answers, "after a crash at {crash_at}");
    }
}

fn replay(daemon: &Arc<Daemon>, file: &Path, options: &[&str]) -> (Sandbox, Vec<Value>) {
    let sandbox = Sandbox::reserve(daemon);
    let mut replay = sandbox.daemon.command(&[
        "replay",
        "--json",
        "--keep",
        "--speed",
        "100",
        "--name",
        &sandbox.name,
    ]);
    let log = replay.arg(file).arg("--rootfs").arg(test_root()).args(options).run().json();
    let log: Vec<Value> = serde_json::from_value(log).unwrap();
    assert!(log.iter().all(|turn| turn["state"] == "durable"), "{log:?}");
    (sandbox, log)
}

fn probe(sandbox: &Sandbox) -> String {
    sandbox.cli("exec", &["--", "python3", "-c", PROBE]).ok()
}
