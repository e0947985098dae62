//! What a user may leave out of checkpoints: ignored paths, and restartable jobs.

use serde_json::json;
use turnpoint_tests::{Daemon, Run, Sandbox, sandbox, suite, test_root, tiny_root, wait_until};

suite![
    ignored_paths_ride_along_with_the_next_change,
    nothing_is_ignored_unless_asked,
    what_leaves_an_ignored_path_is_saved,
    an_ignored_file_that_a_survivor_holds_is_saved,
    a_bad_pattern_is_refused,
    a_restartable_job_costs_no_checkpoint_and_starts_again,
    a_restartable_job_may_hold_what_cannot_be_saved,
    a_restartable_job_that_has_ended_stays_ended,
    a_restartable_job_is_confined_like_any_other,
    what_a_restartable_job_does_to_a_survivor_is_saved,
    what_a_restartable_job_shares_with_a_survivor_is_saved,
    a_connection_to_a_restartable_job_ends_at_a_restore,
    killing_the_deputy_ends_only_its_jobs,
];

fn ignoring_caches() -> Sandbox {
    let options = ["--ignore", "__pycache__", "--ignore", "/cache"];
    Sandbox::create(&Daemon::start(&["--audit", "1"]), tiny_root().path(), &options)
}

#[track_caller]
fn rule_after(sandbox: &Sandbox, script: &str) -> String {
    sandbox.sh(script);
    sandbox.wait_until_idle();
    sandbox.turn()["rule"].as_str().unwrap().to_owned()
}

#[track_caller]
fn restore_exactly(sandbox: &Sandbox) {
    let restored = sandbox.crash_and_restore();
    assert_eq!(restored["sandbox"]["comparison"]["differing"], 0, "{restored}");
}

fn ignored_paths_ride_along_with_the_next_change() {
    let sandbox = ignoring_caches();
    assert_eq!(
        rule_after(&sandbox, "mkdir /cache /bin/__pycache__; echo 1 >/cache/a"),
        "only-ignored"
    );
    assert_eq!(rule_after(&sandbox, "cat /cache/a"), "nothing-changed");
    assert_eq!(rule_after(&sandbox, "echo 1 >/file"), "files-changed");
    assert_eq!(rule_after(&sandbox, "echo 2 >/cache/a"), "only-ignored");
    restore_exactly(&sandbox);
    assert_eq!(sandbox.sh("cat /cache/a /file"), "1\n1");
    assert_eq!(sandbox.daemon.cli(&["status", "--json"]).json()["counters"]["missed_by_probes"], 0);
    assert_eq!(sandbox.fork(&[]).listed()["ignored"], json!(["__pycache__", "/cache"]));
}

fn nothing_is_ignored_unless_asked() {
    assert_eq!(
        rule_after(&Sandbox::tiny(&Daemon::shared()), "mkdir /__pycache__"),
        "files-changed"
    );
}

fn what_leaves_an_ignored_path_is_saved() {
    let sandbox = ignoring_caches();
    assert_eq!(rule_after(&sandbox, "mkdir -p /cache/d; echo 1 >/cache/d/a"), "only-ignored");
    assert_eq!(rule_after(&sandbox, "mv /cache/d /d; ln /d/a /cache/link"), "files-changed");
    assert_eq!(rule_after(&sandbox, "echo 2 >/cache/link"), "files-changed");
    restore_exactly(&sandbox);
    assert_eq!(sandbox.sh("cat /d/a"), "2");
}

fn an_ignored_file_that_a_survivor_holds_is_saved() {
    let sandbox = ignoring_caches();
    assert_eq!(rule_after(&sandbox, "mkdir /cache; echo 1 >/cache/a"), "only-ignored");
    assert_eq!(rule_after(&sandbox, "sleep 9999 3</cache/a >/dev/null 2>&1 &"), "both-changed");
    assert_eq!(rule_after(&sandbox, "echo 1 >/cache/b"), "only-ignored");
    assert_eq!(rule_after(&sandbox, "echo 2 >>/cache/a"), "held-file-changed");
    restore_exactly(&sandbox);
    assert_eq!(sandbox.sh("cat /cache/a"), "1\n2");
}

fn a_bad_pattern_is_refused() {
    let (sandbox, root) = (Sandbox::reserve(&Daemon::shared()), tiny_root());
    for (pattern, words) in
        [("/", "must name something"), ("a[", "unclosed"), ("~/.cache", "absolute")]
    {
        let mut create = sandbox.command("create", &["--ignore", pattern, "--rootfs"]);
        create.arg(root.path()).run().refused(words);
    }
}

fn start_restartable(sandbox: &Sandbox, script: &str) -> String {
    sandbox.cli("exec", &["-d", "--restartable", "--", "sh", "-ec", script]).ok()
}

#[track_caller]
fn wait_for_output(sandbox: &Sandbox, job: &str, output: &str) {
    let said = || sandbox.cli("attach", &[job]).stdout;
    wait_until("the job has spoken", || said().len() >= output.len());
    assert_eq!(said(), output.as_bytes());
}

fn a_restartable_job_costs_no_checkpoint_and_starts_again() {
    let sandbox = Sandbox::tiny(&Daemon::start(&["--audit", "1"]));
    let job = start_restartable(
        &sandbox,
        "echo run >>/runs; (sleep 9999 &); echo up; while :; do sleep 0.01; done",
    );
    wait_for_output(&sandbox, &job, "up\n");
    assert_eq!([sandbox.verdict(), sandbox.verdict()], ["filesystem", "none"]);
    assert_eq!(rule_after(&sandbox, "sleep 9999 >/dev/null 2>&1 &"), "processes-changed");
    sandbox.cli("verify", &[]).ok();
    sandbox.daemon.restart();
    restore_exactly(&sandbox);
    wait_for_output(&sandbox, &job, "up\nup\n");
    assert_eq!(sandbox.sh("cat /runs"), "run\nrun");
    let fork = sandbox.fork(&[]);
    wait_for_output(&fork, &job, "up\nup\n");
    fork.turn();
    assert_eq!(fork.daemon.cli(&["status", "--json"]).json()["counters"]["missed_by_probes"], 0);
    let daemon = sandbox.daemon.clone();
    drop((sandbox, fork));
    assert_eq!(daemon.footprint(), [] as [std::path::PathBuf; 0]);
    daemon.wait_until_no_helper_is_left();
}

fn a_restartable_job_may_hold_what_cannot_be_saved() {
    let sandbox = sandbox();
    let program = "import os, signal; e = os.eventfd(1, os.EFD_SEMAPHORE); os.eventfd_write(e, 1 << 40); print('up', flush=True); signal.pause()";
    sandbox.keep();
    sandbox.ask("x = 1");
    let job = start_restartable(&sandbox, &format!("exec python3 -Bc \"{program}\""));
    wait_for_output(&sandbox, &job, "up\n");
    assert_eq!(sandbox.turn()["files_only"], false);
    sandbox.crash_and_restore();
    wait_for_output(&sandbox, &job, "up\nup\n");
    assert_eq!(sandbox.ask("print(x)"), "1");
}

fn a_restartable_job_that_has_ended_stays_ended() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let job = start_restartable(&sandbox, "echo up; exec sleep 9999");
    wait_for_output(&sandbox, &job, "up\n");
    sandbox.turn();
    sandbox.crash_and_restore();
    wait_for_output(&sandbox, &job, "up\nup\n");
    sandbox.cli("signal", &[&job, "TERM"]).ok();
    assert_eq!(sandbox.cli("attach", &["--follow", &job]).code, Some(143));
    assert_eq!(sandbox.verdict(), "none");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.cli("attach", &["--follow", &job]).code, Some(143));
    assert_eq!(sandbox.cli("exec", &["--restartable", "--", "true"]).code, Some(125));
}

fn a_restartable_job_is_confined_like_any_other() {
    let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), &["--pids", "50"]);
    let script =
        "grep -E '^(Cap|Seccomp|NoNew|[UG]id|Groups|Umask|SigBlk|SigIgn)' /proc/self/status
        readlink /proc/self/ns/*; cat /proc/self/limits; ls /proc/self/fd
        sed s,/restartable,/saved, /proc/self/cgroup; readlink /proc/$PPID/fd/0 || echo shielded";
    let usual = sandbox.sh(script);
    assert!(usual.ends_with("shielded"), "{usual}");
    assert_eq!(
        sandbox.cli("attach", &["--follow", &start_restartable(&sandbox, script)]).ok(),
        usual
    );
}

fn what_a_restartable_job_does_to_a_survivor_is_saved() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask(
        "b = ctypes.create_string_buffer(b'old'); open('/at', 'w').write(str(ctypes.addressof(b)))",
    );
    sandbox.turn();
    let poke = "printf new | dd of=/proc/$(cat /keeper)/mem bs=1 seek=$(cat /at) conv=notrunc";
    sandbox.cli("attach", &["--follow", &start_restartable(&sandbox, poke)]).ok();
    assert_eq!(sandbox.verdict(), "process");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.ask("print(b.value)"), "b'new'");
}

fn killing_the_deputy_ends_only_its_jobs() {
    let sandbox = sandbox();
    sandbox.keep();
    let job = start_restartable(&sandbox, "(sleep 9999 &); kill -9 $PPID; sleep 9999");
    assert_eq!(sandbox.cli("attach", &["--follow", &job]).code, Some(137));
    sandbox.sh("while pgrep sleep; do :; done");
    assert_eq!(
        sandbox.cli("attach", &["--follow", &start_restartable(&sandbox, "ask 'print(1)'")]).ok(),
        "1"
    );
}

/// The job runs `share`, and then `change` at each SIGUSR1.
fn start_sharer(sandbox: &Sandbox, share: &str, change: &str) -> String {
    let script = format!(
        "import mmap, os, signal, socket
signal.pthread_sigmask(signal.SIG_BLOCK, [10]); {share}; print('ready', flush=True)
while signal.sigwait([10]): {change}; print('changed', flush=True)"
    );
    let job = sandbox.cli("exec", &["-d", "--restartable", "--", "python3", "-Bc", &script]).ok();
    wait_until("it is ready", || sandbox.cli("attach", &[&job]).ok() == "ready");
    job
}

fn what_a_restartable_job_shares_with_a_survivor_is_saved() {
    for [set_up, share, take, change, probe] in [
        [
            "libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p; f = open('/q', 'w+'); f.truncate(1)
at = libc.mmap(None, 1, 3, 1, f.fileno(), None); f.close()",
            "m = mmap.mmap(os.open('/q', 2), 1); os.remove('/q')",
            "pass",
            "m[0] = 7",
            "ctypes.string_at(at, 1)[0]",
        ],
        [
            r"u = socket.socket(1, 2); u.bind('\0gifts')",
            r"e = os.eventfd(0); u = socket.socket(1, 2); u.connect('\0gifts'); socket.send_fds(u, [b'x'], [e]); u.close()",
            "e = socket.recv_fds(u, 1, 1)[1][0]; u.close()",
            "os.eventfd_write(e, 7)",
            "os.eventfd_read(e)",
        ],
    ] {
        let sandbox = sandbox();
        sandbox.keep();
        sandbox.ask(set_up);
        let job = start_sharer(&sandbox, share, change);
        sandbox.ask(take);
        sandbox.turn();
        sandbox.cli("signal", &[&job, "USR1"]).ok();
        wait_until("it has acted", || sandbox.cli("attach", &[&job]).ok().ends_with("changed"));
        assert_eq!(sandbox.verdict(), "process", "{change}");
        sandbox.crash_and_restore();
        assert_eq!(sandbox.ask(&format!("print({probe})")), "7");
    }
}

fn a_connection_to_a_restartable_job_ends_at_a_restore() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask("l = socket.create_server(('', 99)); own = socket.create_connection(('localhost', 99)); mine = l.accept()[0]");
    start_sharer(
        &sandbox,
        "c = socket.create_connection(('localhost', 99)); c.send(b'last')",
        "pass",
    );
    sandbox.ask("old = l.accept()[0]");
    sandbox.turn();
    sandbox.crash_and_restore();
    let answers = sandbox.ask("print(old.recv(9), old.recv(9), l.accept()[0].recv(9))");
    assert_eq!(answers, "b'last' b'' b'last'");
    assert_eq!(sandbox.ask("print(select.select([own, mine], [], [], 0)[0])"), "[]");
}
