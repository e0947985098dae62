//! More than the inspector can follow. None of it may hide a change, or touch a neighbour.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use turnpoint_tests::{Daemon, Run, Sandbox, suite, test_root, wait_until};

suite![
    a_change_behind_a_flood_of_scratch_files_is_saved,
    a_full_ring_hides_nothing_and_spares_a_quiet_neighbour,
    a_sleeper_with_too_many_sockets_is_saved_when_a_command_runs,
];

/// Each file is several events, so this is more than a sandbox may send.
const FLOOD: &str =
    "mkdir /t; n=0; while [ $n -lt 3000 ]; do : >/t/$n; n=$((n + 1)); done; rm -r /t";

fn counter(daemon: &Daemon, name: &str) -> u64 {
    daemon.cli(&["status", "--json"]).json()["counters"][name].as_u64().unwrap()
}

fn changes(sandbox: &Sandbox) -> Value {
    let diff = sandbox.cli("diff", &[&sandbox.turn()["turn"].to_string(), "--json"]).json();
    let paths: Value =
        diff["paths"].as_array().unwrap().iter().map(|it| it["path"].clone()).collect();
    json!([diff["turn"]["rule"], paths])
}

fn a_change_behind_a_flood_of_scratch_files_is_saved() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh(FLOOD);
    assert_eq!(changes(&sandbox), json!(["no-net-change", []]));
    sandbox.sh(&format!("{FLOOD}; echo late >/file"));
    assert_eq!(changes(&sandbox), json!(["files-changed", ["/file"]]));
    assert_eq!([counter(&daemon, "limits_reached"), counter(&daemon, "events_lost")], [2, 0]);
    sandbox.sh("ls");
    assert_eq!(changes(&sandbox), json!(["nothing-changed", []]));
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "late");
}

/// The daemon is stopped meanwhile, so that nothing drains the ring.
fn a_full_ring_hides_nothing_and_spares_a_quiet_neighbour() {
    let daemon = Daemon::start_in(None, &["--pool-size", "1G"]);
    let (noisy, quiet): (Vec<_>, _) =
        ((0..30).map(|_| Sandbox::tiny(&daemon)).collect(), Sandbox::tiny(&daemon));
    let prime = |sandbox: &Sandbox, script: &str| {
        sandbox.sh("mkfifo /go; : >/old");
        sandbox.turn();
        let script = format!("read -r line </go; {script}; echo $line >/file; rm /go");
        let mut command = sandbox.shell(&format!("echo primed; {script}"));
        let running = command.start();
        running.wait_for_output("primed");
        (format!("/proc/{}/root/go", sandbox.listed()["init_pid"]), running)
    };
    let floods: Vec<_> = noisy.iter().map(|sandbox| prime(sandbox, FLOOD)).collect();
    let trickle = prime(&quiet, "true");
    let signal = |signal| kill_process(Pid::from_raw(daemon.pid()).unwrap(), signal).unwrap();
    signal(Signal::STOP);
    for (fifo, _) in floods.iter().chain([&trickle]) {
        std::fs::write(fifo, "written\n").unwrap();
        wait_until("the command has ended", || !std::path::Path::new(fifo).exists());
    }
    signal(Signal::CONT);
    floods.into_iter().chain([trickle]).for_each(|(_, running)| drop(running.finish().ok()));

    let lost = counter(&daemon, "events_lost");
    assert!(lost > 0);
    // This rule needs a whole account from the probes: with a gap, the count would not be taken.
    std::fs::write(format!("/proc/{}/root/old", quiet.listed()["init_pid"]), "outside").unwrap();
    assert_eq!(changes(&quiet), json!(["files-changed", ["/file", "/go", "/old"]]));
    assert_eq!(counter(&daemon, "missed_by_probes"), 1);
    for sandbox in &noisy {
        assert_eq!(changes(sandbox), json!(["files-changed", ["/file", "/go"]]));
    }
}

fn a_sleeper_with_too_many_sockets_is_saved_when_a_command_runs() {
    let daemon = Daemon::start_in(None, &[]);
    let sandbox = Sandbox::create(&daemon, &test_root(), &[]);
    sandbox.keep();
    sandbox.ask("many = [socket.socket(socket.AF_UNIX) for _ in range(4200)]");
    sandbox.turn();
    assert_eq!(counter(&daemon, "limits_reached"), 1);
    assert_eq!(sandbox.verdict(), "none");
    sandbox.sh("true");
    assert!(sandbox.turn()["reason"].as_str().unwrap().ends_with("cannot be watched"));
}
