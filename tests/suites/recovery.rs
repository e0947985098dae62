//! Restores, rewinds and forks.

use std::{fs, path::PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use turnpoint_tests::{Daemon, Run, Sandbox, sandbox, suite, test_root, wait_until};

suite![
    any_turn_can_be_gone_back_to_and_numbers_never_repeat,
    a_restore_keeps_unsaved_work_as_a_branch,
    a_crash_that_nobody_asked_for_is_noticed,
    a_running_command_is_rejoined_after_a_restore,
    a_terminal_job_survives,
    every_kind_of_lock_is_held_again,
    time_does_not_run_backwards,
    forks_are_independent_and_outlive_their_source,
    files_can_be_had_without_their_processes,
    a_removal_leaves_nothing,
    a_kill_at_any_moment_of_a_dump_ends_it,
];

fn any_turn_can_be_gone_back_to_and_numbers_never_repeat() {
    let sandbox = sandbox();
    sandbox.keep();
    for value in 1..=3 {
        sandbox.ask(&format!("x = {value}; open('/x', 'w').write('{value}')"));
        sandbox.turn();
    }
    for turn in ["1", "3", "2"] {
        sandbox.cli("restore", &["--to", turn]).ok();
        assert_eq!(sandbox.ask("print(x, open('/x').read())"), format!("{turn} {turn}"));
    }
    // Asking stirred the keeper, so the last two restores each left a turn behind.
    let next = sandbox.turn();
    assert_eq!([&next["turn"], &next["parent"], &next["epoch"]], [6, 2, 4]);
    sandbox.cli("restore", &["--to", "0"]).ok();
    assert_eq!(sandbox.sh("test ! -e /x; pgrep -c python || true"), "0");
    sandbox.cli("restore", &["--to", "99"]).refused("no turn 99");
}

fn a_restore_keeps_unsaved_work_as_a_branch() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.turn();
    assert_eq!(sandbox.crash_and_restore()["left_behind"], json!(null));
    sandbox.ask("x = 'in memory'");
    assert_eq!(sandbox.cli("restore", &["--json"]).json()["left_behind"], 2);
    sandbox.sh("echo on disk >/file");
    assert_eq!(sandbox.crash_and_restore()["left_behind"], 3);
    assert_eq!(sandbox.cli("log", &["--json"]).json().as_array().unwrap().len(), 2);

    sandbox.cli("restore", &["--to", "3"]).refused("has only files");
    sandbox.cli("restore", &["--to", "3", "--files-only"]).ok();
    assert_eq!(sandbox.sh("cat /file; pgrep -c python || true"), "on disk\n0");
    sandbox.cli("restore", &["--to", "2"]).ok();
    assert_eq!(sandbox.ask("print(x)"), "in memory");
}

fn a_crash_that_nobody_asked_for_is_noticed() {
    let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), &["--manual-recovery"]);
    sandbox.keep();
    sandbox.ask("x = 5");
    sandbox.turn();
    for victim in ["Pid:", "PPid:"] {
        let running = sandbox.shell("echo ready; sleep 9999").start();
        running.wait_for_output("ready");
        // Init, and then its shim.
        let status =
            fs::read_to_string(format!("/proc/{}/status", sandbox.listed()["init_pid"])).unwrap();
        let pid = status.lines().find_map(|line| line.strip_prefix(victim)).unwrap().trim();
        let cgroup = sandbox.cgroup();
        kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();

        running.finish().refused("the sandbox has crashed");
        assert!(sandbox.listed()["state"] == "crashed" && !cgroup.exists());
        sandbox.cli("turn", &[]).refused("turnpoint restore");
        sandbox.cli("restore", &[]).ok();
        assert_eq!(sandbox.ask("print(x)"), "5");
    }
}

fn a_running_command_is_rejoined_after_a_restore() {
    let sandbox = sandbox();
    let command = sandbox.shell("mkfifo /go; echo before; cat /go; exit 6").start();
    command.wait_for_output("before");
    assert_eq!(sandbox.verdict(), "full");
    sandbox.sh("echo lost >/go");
    assert_eq!(command.finish().code, Some(6));

    sandbox.crash_and_restore();
    sandbox.sh("echo after >/go");
    let rejoined = sandbox.cli("attach", &["1", "--follow"]);
    assert_eq!((rejoined.code, &rejoined.stdout[..]), (Some(6), &b"before\nafter\n"[..]));
    let ends = sandbox
        .journal()
        .into_iter()
        .filter(|entry| entry["kind"] == "command_ended" && entry["detail"]["command"] == 1);
    assert_eq!(ends.map(|entry| entry["epoch"].clone()).collect::<Vec<_>>(), [1, 2]);
}

fn a_terminal_job_survives() {
    let sandbox = sandbox();
    let script = "mkfifo /go; stty rows 33; echo ready; cat /go; stty size </dev/tty";
    let job = sandbox.cli("exec", &["-d", "-t", "--", "sh", "-ec", script]).ok();
    wait_until("it is ready", || sandbox.cli("attach", &[&job]).ok() == "ready");
    for _ in 0..2 {
        sandbox.cli("signal", &[&job, "WINCH"]).ok();
        sandbox.turn();
        sandbox.crash_and_restore();
    }
    sandbox.sh(": >/go");
    assert!(sandbox.cli("attach", &[&job, "--follow"]).ok().starts_with("ready\r\n33 "));
}

fn every_kind_of_lock_is_held_again() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask(
        "import struct
files = [open(f'/lock{n}', 'w+b') for n in range(5)]
for f in files: f.truncate(99)
maps = [mmap.mmap(files[n].fileno(), 99, flags) for n, flags in enumerate([mmap.MAP_SHARED, mmap.MAP_PRIVATE] * 2)]
fcntl.lockf(files[0], fcntl.LOCK_EX, 3, 5); fcntl.lockf(files[0], fcntl.LOCK_SH, 0, 50)
fcntl.lockf(files[1], fcntl.LOCK_EX)
fcntl.flock(files[2], fcntl.LOCK_EX)
fcntl.fcntl(files[3], fcntl.F_OFD_SETLK, struct.pack('qqqq', fcntl.F_WRLCK, 0, 0, 0))
fcntl.lockf(files[4], fcntl.LOCK_SH)",
    );
    let locks = || {
        sandbox.sh(
            "cat /proc/$(cat /keeper)/fdinfo/* | awk '/^lock/ {print $3, $5, $8, $9}' | sort -u",
        )
    };
    let before = locks();
    assert_eq!(before.lines().count(), 6, "{before}");
    for _ in 0..2 {
        sandbox.ask("pass");
        sandbox.turn();
        sandbox.crash_and_restore();
        assert_eq!(locks(), before);
    }
}

fn time_does_not_run_backwards() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask("import time; then = time.monotonic()");
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!(sandbox.ask("print(time.monotonic() > then)"), "True");
}

fn forks_are_independent_and_outlive_their_source() {
    let source = sandbox();
    source.keep();
    for value in [1, 2] {
        source.ask(&format!("x = {value}; open('/x', 'w').write('{value}')"));
        source.cli("exec", &["--session", "s", &format!("x={value}")]).ok();
        source.cli("turn", &[]).ok();
    }
    let (early, late) = (source.fork(&["--from", "1"]), source.fork(&[]));
    late.ask("x += 10");
    late.turn();
    assert_eq!(source.ask("print(x)"), "2");
    source.cli("fork", &[&late.name]).refused("already");
    drop(source);

    for (fork, expected) in [(early, "1 1\n1"), (late, "12 2\n2")] {
        fork.crash_and_restore();
        let script = "ask 'print(x, open(\"/x\").read())'; echo $x";
        assert_eq!(fork.cli("exec", &["--session", "s", script]).ok(), expected);
    }
}

fn files_can_be_had_without_their_processes() {
    let sandbox = sandbox();
    sandbox.sh("echo saved >/file; sleep 9999 &");
    sandbox.turn();
    let fork = sandbox.fork(&["--files-only"]);
    sandbox.cli("restore", &["--files-only"]).ok();
    for (one, verdict) in [(&sandbox, "process"), (&fork, "none")] {
        assert_eq!(one.verdict(), verdict);
        one.crash_and_restore();
        assert_eq!(one.sh("cat /file; pgrep -cx sleep || true"), "saved\n0");
    }
    sandbox.cli("restore", &["--to", "1"]).ok();
    assert_eq!(sandbox.sh("pgrep -cx sleep"), "1");
}

fn a_removal_leaves_nothing() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("echo a >/file; sleep 9999 &");
    sandbox.turn();
    let fork = sandbox.fork(&[]);
    sandbox.sh("echo b >/file");
    sandbox.cli("restore", &[]).ok();
    fork.cli("kill", &[]).ok();
    sandbox.sh("echo c >/file");
    sandbox.cli("turn", &[]).ok();
    for one in [&sandbox, &fork] {
        one.cli("rm", &[]).ok();
        one.cli("log", &[]).refused("no sandbox called");
    }
    assert_eq!(daemon.footprint(), [] as [PathBuf; 0]);
}

fn a_kill_at_any_moment_of_a_dump_ends_it() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("for n in 1 2 3 4; do sleep 9999 >/dev/null 2>&1 & done");
    sandbox.turn();
    for delay_ms in (0..150).step_by(if turnpoint_tests::is_long() { 1 } else { 10 }) {
        sandbox.sh("kill -STOP -1; kill -CONT -1");
        sandbox.cli("turn", &[]).ok();
        std::thread::sleep(std::time::Duration::from_millis(delay_ms));
        sandbox.crash_and_restore();
        assert_eq!(sandbox.sh("cat /proc/[0-9]*/comm").matches("sleep").count(), 4);
    }
    drop(sandbox);
    daemon.wait_until_no_helper_is_left();
}
