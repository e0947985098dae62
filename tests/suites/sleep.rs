//! Sleep, waking and `drain`.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
};

use serde_json::json;
use turnpoint_tests::{
    Daemon, Run, Sandbox, SteeredCriu, UNSAVEABLE, sandbox, scratch, suite, test_root, tiny_root,
    wait_until,
};

suite![
    a_sleep_undoes_nothing_and_leaves_no_process,
    work_from_before_a_sleep_is_saved_by_the_next_turn_and_undone_by_a_crash,
    a_turn_a_pin_a_sleep_and_a_drain_all_save_the_same_state,
    ignored_paths_outlast_a_sleep,
    a_restartable_job_does_nothing_after_the_cut,
    a_sandbox_that_a_drain_cannot_save_takes_calls,
    a_restore_of_a_sleeping_sandbox_keeps_its_unsaved_work,
    an_idle_sandbox_sleeps_and_a_connection_wakes_it,
    one_that_is_in_use_or_cannot_be_saved_stays_awake,
    a_failure_to_wake_loses_nothing,
    damage_keeps_a_sandbox_awake_or_is_named,
    a_drain_saves_the_oldest_work_first_and_lasts_until_the_next_daemon,
];

const SURVIVOR: &str = "sleep 9999 >/dev/null 2>&1 &";

fn state(sandbox: &Sandbox) -> String {
    sandbox.listed()["state"].as_str().unwrap().into()
}

fn a_sleep_undoes_nothing_and_leaves_no_process() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    let once =
        || sandbox.cli("exec", &["--request-id", "r", "--session", "s", "x=1; echo $x >>/file"]);
    once().ok();
    let job = sandbox.cli("exec", &["-d", "--", "sh", "-c", "mkfifo /go; echo a; cat /go"]).ok();
    wait_until("it waits", || sandbox.cli("attach", &[&job]).stdout == b"a\n");
    let before = sandbox.listed();
    for restarts in [false, true] {
        assert_eq!(sandbox.cli("sleep", &["--json"]).json()["state"], "asleep");
        assert_eq!(daemon.cgroups(), [] as [PathBuf; 0]);
        daemon.wait_until_no_helper_is_left();
        if restarts {
            daemon.restart();
        }
        for verb in ["sleep", "kill", "log", "journal", "fsck", "gc"] {
            sandbox.cli(verb, &[]).ok();
        }
        assert_eq!(daemon.cli(&["ls", "-q", "--state", "asleep"]).ok(), sandbox.name);
        once().ok();
        assert_eq!(sandbox.cli("exec", &["--session", "s", "echo $x; cat /file"]).ok(), "1\n1");
    }
    sandbox.sh("echo b >/go");
    assert_eq!(sandbox.cli("attach", &[&job, "--follow"]).ok(), "a\nb");
    let after = sandbox.listed();
    assert_eq!([&after["epoch"], &after["head"]], [&before["epoch"], &before["head"]]);
    assert_eq!(sandbox.turn()["turn"], 1);
    assert!(!sandbox.events().iter().any(|kind| kind == "command_lost" || kind == "crashed"));
    sandbox.sh(SURVIVOR);
    sandbox.cli("sleep", &[]).ok();
    drop(sandbox);
    assert_eq!(daemon.footprint(), [] as [PathBuf; 0]);
}

fn work_from_before_a_sleep_is_saved_by_the_next_turn_and_undone_by_a_crash() {
    let sandbox = sandbox();
    sandbox.keep();
    let look = || sandbox.ask("print(x, open('/file').read())");
    sandbox.ask("x = 0; open('/file', 'w').write('0')");
    sandbox.turn();
    sandbox.cli("sleep", &[]).ok();
    assert_eq!(sandbox.verdict(), "none");

    for (change, expected) in [("echo -n 1 >/file", "0 1"), ("ask 'x = 1'", "1 1")] {
        sandbox.sh(change);
        sandbox.cli("sleep", &[]).ok();
        sandbox.turn();
        sandbox.crash_and_restore();
        assert_eq!(look(), expected);
        sandbox.turn();
    }
    sandbox.ask("x = 2; open('/file', 'w').write('2')");
    sandbox.cli("sleep", &[]).ok();
    sandbox.cli("gate", &[]).ok();
    assert_eq!(sandbox.crash_and_restore()["lost"].as_array().unwrap().len(), 1);
    assert_eq!(look(), "1 1");
}

fn a_turn_a_pin_a_sleep_and_a_drain_all_save_the_same_state() {
    let daemon = Daemon::start(&["--audit", "1"]);
    let ways: [&[&[&str]]; 4] = [
        &[&["turn", "box", "--wait"], &["kill", "box"], &["restore", "box"]],
        &[&["turn", "box"], &["pin", "box", "-l", "p"], &["restore", "box", "--to", "p"]],
        &[&["sleep", "box"], &["gate", "box"]],
        &[&["drain"], &["drain", "--cancel"], &["gate", "box"]],
    ];
    for steps in ways {
        let sandbox = Sandbox::tiny(&daemon);
        sandbox.sh("mkfifo /request /reply; echo kept >/gone
            while read -r line </request; do eval \"$line\" >/reply; done >/dev/null 2>&1 &");
        let ask = |line: &str| sandbox.sh(&format!("echo '{line}' >/request; cat /reply"));
        ask("x=memory; exec 7</gone; rm /gone; echo file >/file");
        sandbox.cli("exec", &["--session", "s", "cd /bin"]).ok();
        sandbox.wait_until_idle();
        let first = sandbox.listed()["init_pid"].clone();
        for step in steps {
            let named = step.iter().map(|&word| if word == "box" { &sandbox.name } else { word });
            daemon.cli(&Vec::from_iter(named)).ok();
        }
        let after = sandbox.listed();
        assert_ne!(after["init_pid"], first);
        assert_eq!(after["comparison"]["differing"], 0, "{steps:?}: {after}");
        assert_eq!(ask("echo $x; cat /file - <&7"), "memory\nfile\nkept");
        assert_eq!(sandbox.cli("exec", &["--session", "s", "pwd"]).ok(), "/bin");
    }
}

fn ignored_paths_outlast_a_sleep() {
    let sandbox = Sandbox::create(&Daemon::shared(), tiny_root().path(), &["--ignore", "*.tmp"]);
    for (name, ends_turn) in [("a.tmp", true), ("b.tmp", false)] {
        sandbox.sh(&format!("echo kept >/{name}"));
        if ends_turn {
            assert_eq!(sandbox.verdict(), "none");
        }
        sandbox.cli("sleep", &[]).ok();
        assert_eq!(sandbox.sh(&format!("cat /{name}")), "kept");
    }
}

fn a_restartable_job_does_nothing_after_the_cut() {
    let shared = scratch();
    let mount = format!("{}:/shared", shared.path().display());
    let sandbox = Sandbox::create(&Daemon::shared(), tiny_root().path(), &["--mount", &mount]);
    let script =
        "[ -e /own ] && exec sleep 9999; while :; do echo >>/own; echo >>/shared/log; done";
    sandbox.cli("exec", &["-d", "--restartable", "--", "sh", "-c", script]).ok();
    let told = || fs::metadata(shared.path().join("log")).map_or(0, |it| it.len());
    wait_until("it writes", || told() > 0);
    sandbox.cli("sleep", &[]).ok();
    let kept = sandbox.shell("cat /own").run().stdout.len() as u64;
    assert!((told()..=told() + 1).contains(&kept), "it kept {kept} of {}", told());
}

fn a_sandbox_that_a_drain_cannot_save_takes_calls() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, &test_root(), &[]);
    sandbox.keep();
    sandbox.ask(UNSAVEABLE);
    let drained = daemon.cli(&["drain"]);
    let said = String::from_utf8_lossy(&drained.stdout);
    assert!(drained.code == Some(1) && said.contains("on python3"), "{said}");
    sandbox.ask("s.close()");
    daemon.cli(&["drain"]).ok();
    sandbox.shell("true").run().refused("the host is drained");
}

fn a_restore_of_a_sleeping_sandbox_keeps_its_unsaved_work() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask("x = 'saved'");
    sandbox.turn();
    sandbox.cli("sleep", &[]).ok();
    assert_eq!(sandbox.cli("restore", &["--json"]).json()["left_behind"], json!(null));
    sandbox.ask("x = 'unsaved'");
    sandbox.cli("sleep", &[]).ok();
    assert_eq!(sandbox.fork(&[]).ask("print(x)"), "saved");
    assert_eq!(sandbox.cli("restore", &["--json"]).json()["left_behind"], 2);
    assert_eq!(sandbox.ask("print(x)"), "saved");
    sandbox.cli("restore", &["--undo"]).ok();
    assert_eq!(sandbox.ask("print(x)"), "unsaved");
}

fn an_idle_sandbox_sleeps_and_a_connection_wakes_it() {
    const COUNTER: &str = "import socket
server = socket.create_server(('', 80)); print('up', flush=True)
for count in range(1, 99):
    with server.accept()[0] as peer:
        while peer.recv(1): peer.sendall(b'%d' % count)";
    let options = ["--sleep-after", "200ms", "--publish", "80"];
    let create = || Sandbox::create(&Daemon::shared(), &test_root(), &options);
    let (sandbox, busy, idle) = (create(), create(), create());
    let job = sandbox.cli("exec", &["-d", "--", "python3", "-c", COUNTER]).ok();
    wait_until("it listens", || sandbox.cli("attach", &[&job]).stdout == b"up\n");
    let port = sandbox.listed()["network"]["ports"][0]["host_port"].as_u64().unwrap() as u16;
    let ask = |mut stream: &TcpStream| {
        let mut answer = [0];
        stream.write_all(b"?").and_then(|()| stream.read_exact(&mut answer)).unwrap();
        answer[0]
    };
    for count in *b"12" {
        wait_until("it sleeps", || state(&sandbox) == "asleep");
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        assert_eq!(ask(&stream), count);
        busy.cli("exec", &["-d", "--timeout", "60", "--", "sh", "-c", "while :; do :; done"]).ok();
        // A third sandbox is the clock.
        for _ in 0..2 {
            idle.sh("true");
            wait_until("the idle one sleeps", || state(&idle) == "asleep");
        }
        assert_eq!([state(&sandbox), state(&busy)], ["running", "running"]);
        assert_eq!(ask(&stream), count);
    }
}

fn one_that_is_in_use_or_cannot_be_saved_stays_awake() {
    let sandbox = sandbox();
    let command = sandbox.shell("mkfifo /go; echo up; cat /go").start();
    command.wait_for_output("up");
    sandbox.cli("sleep", &[]).refused("is in use");
    sandbox.sh("echo >/go");
    command.finish().ok();

    sandbox.keep();
    sandbox.ask(&format!("x = 1; {UNSAVEABLE}"));
    sandbox.cli("sleep", &[]).refused("on python3 (pid ");
    sandbox.ask("s.close()");
    sandbox.cli("sleep", &[]).ok();
    assert_eq!(sandbox.ask("print(x)"), "1");
    let refused = Sandbox::reserve(&sandbox.daemon);
    refused.cli("create", &["--rootfs", "/", "--sleep-after", "0"]).refused("must sleep after");
}

fn a_failure_to_wake_loses_nothing() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--criu", &criu.path()]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh(&format!("echo kept >/file; {SURVIVOR}"));
    sandbox.cli("sleep", &[]).ok();
    let before = daemon.footprint();
    criu.fail(true);
    sandbox.shell("true").run().refused("cannot be woken");
    assert_eq!((state(&sandbox), daemon.footprint()), ("asleep".into(), before));
    criu.fail(false);
    assert_eq!(sandbox.sh("cat /file"), "kept");
}

fn damage_keeps_a_sandbox_awake_or_is_named() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    let spoil_images = || {
        for image in fs::read_dir(daemon.state_dir.join("images")).unwrap() {
            fs::write(image.unwrap().path().join("recipe"), "spoilt").unwrap();
        }
    };
    sandbox.sh(SURVIVOR);
    sandbox.wait_until_idle();
    sandbox.turn();
    spoil_images();
    sandbox.cli("sleep", &[]).refused("is damaged");
    assert_eq!(state(&sandbox), "running");
    sandbox.cli("sleep", &[]).ok();

    spoil_images();
    let report = String::from_utf8(sandbox.cli("fsck", &[]).stdout).unwrap();
    assert!(report.contains("in what it saved to sleep"), "{report}");
    sandbox.shell("true").run().refused("is damaged");
    sandbox.cli("restore", &["--to", "0"]).ok();
}

fn a_drain_saves_the_oldest_work_first_and_lasts_until_the_next_daemon() {
    let daemon = Daemon::start(&[]);
    let [saved, newer, older] = [(); 3].map(|()| Sandbox::tiny(&daemon));
    saved.sh("echo 1 >/file");
    saved.turn();
    older.sh("echo 2 >/file");
    let command = newer.shell("mkfifo /go; echo up; cat /go").start();
    command.wait_for_output("up");

    let order = [&older, &newer, &saved].map(|it| {
        json!({"sandbox": it.name, "failure": null, "moved_to": null, "not_moved": null, "local_only": false})
    });
    assert_eq!(daemon.cli(&["drain", "--json"]).json(), json!(order));
    command.finish().refused("the host is drained");
    assert_eq!(daemon.cgroups(), [] as [PathBuf; 0]);
    for arguments in [&["exec", "true"][..], &["turn"], &["restore"], &["fork", "copy"]] {
        older.cli(arguments[0], &arguments[1..]).refused("the host is drained");
    }
    daemon.cli(&["create", "new", "--rootfs", "/"]).refused("the host is drained");
    assert_eq!(daemon.cli(&["status", "--json"]).json()["asleep"], 3);

    daemon.restart();
    assert_eq!([saved.sh("cat /file"), older.sh("cat /file")], ["1", "2"]);
    let rejoined = newer.command("attach", &["1", "--follow"]).start();
    rejoined.wait_for_output("up");
    newer.sh("echo done >/go");
    assert_eq!(rejoined.finish().ok(), "up\ndone");
}
