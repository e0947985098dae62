//! What is particular to microVMs. It runs in the lab, on real Firecracker.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use turnpoint_tests::{
    Daemon, Run, Sandbox, is_long, scratch, setting, shared,
    shell_keeper::{KEEPER, ask, state},
    suite, test_root, tiny_root, wait_until,
};

suite![
    with_nothing_alive_only_the_disk_is_saved,
    a_restore_is_exact_and_has_the_time,
    five_forks_share_their_memory_and_diverge,
    chained_diffs_each_restore,
    a_silent_guest_is_saved_whole_and_an_unfit_host_is_refused;
    long:
    chained_diffs_each_restore_above_3_gib,
    a_damaged_image_never_runs_and_the_next_is_whole,
    a_published_port_outlasts_firecracker_and_input_during_a_pause_is_saved,
    a_daemon_that_dies_during_a_pause_loses_nothing,
    a_chain_of_diffs_travels_as_one_file,
    a_recorded_run_outlasts_firecracker
];

fn keeping(daemon: &Arc<Daemon>, options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::create(daemon, tiny_root().path(), options);
    sandbox.sh(KEEPER);
    sandbox
}

fn set(sandbox: &Sandbox, value: usize) {
    ask(sandbox, &format!("x={value}; echo $x >/x"));
}

fn firecracker(sandbox: &Sandbox) -> PathBuf {
    format!("/proc/{}", sandbox.listed()["init_pid"]).into()
}

/// And waits until the sandbox has come back by itself.
fn kill_firecracker(sandbox: &Sandbox) {
    let before = sandbox.listed();
    let pid = Pid::from_raw(before["init_pid"].as_i64().unwrap() as i32).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
    wait_until("it has recovered", || sandbox.listed()["epoch"] != before["epoch"]);
    sandbox.cli("restore", &[]).ok();
}

fn with_nothing_alive_only_the_disk_is_saved() {
    let files = scratch();
    fs::write(files.path().join("given"), "copied").unwrap();
    let copy = format!("{}/given:/app/given", files.path().display());
    let options = ["--copy", &copy, "--ignore", "/cache", "--pids", "8"];
    let sandbox = Sandbox::create(&Daemon::shared(), tiny_root().path(), &options);
    assert_eq!(sandbox.listed()["runtime"], "microvm");
    assert_eq!(
        sandbox.sh("cat /proc/sys/kernel/hostname /app/given"),
        format!("{}\ncopied", sandbox.name)
    );
    let jailer =
        PathBuf::from(std::env::var_os("TURNPOINT_FIRECRACKER").unwrap()).with_file_name("jailer");
    let is_jailed = !firecracker(&sandbox).join("root/etc").exists();
    let is_root =
        fs::read_to_string(firecracker(&sandbox).join("status")).unwrap().contains("\nUid:\t0\t");
    assert_eq!((is_jailed, is_root), (jailer.exists(), !jailer.exists()));

    sandbox.cli("exec", &["--secret", "KEY=hunter22", "--", "true"]).refused("would keep a secret");
    for (script, rule) in [
        ("true", "nothing-changed"),
        ("echo 1 >/cache", "only-ignored"),
        ("echo 1 >/x", "files-changed"),
    ] {
        sandbox.sh(script);
        let turn = sandbox.turn();
        assert_eq!((&turn["rule"], &turn["process_bytes"]), (&rule.into(), &0.into()), "{script}");
    }
    let too_many = sandbox.shell("for n in 1 2 3 4 5 6 7 8; do sleep 999 & done").run();
    assert!(too_many.stderr.contains("Cannot fork"), "{too_many:?}");
    sandbox.sh("echo 2 >/x");
    kill_firecracker(&sandbox);
    assert_eq!(sandbox.sh("cat /x /cache"), "1\n1");
}

fn a_restore_is_exact_and_has_the_time() {
    let sandbox = keeping(&Daemon::shared(), &[]);
    set(&sandbox, 1);
    let job = sandbox
        .cli("exec", &["--detach", "--json", "--", "sh", "-c", "mkfifo /go; echo a; cat /go"])
        .json();
    sandbox.sh("until [ -e /go ]; do :; done");
    sandbox.turn();
    // Its cut is dropped, and the pages that it wrote must be in the next.
    set(&sandbox, 2);
    sandbox.cli("verify", &[]).ok();
    assert_eq!(sandbox.verdict(), "full");

    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let saved = now();
    wait_until("the checkpoint is old", || now() > saved + 10);
    let before = now();
    sandbox.crash_and_restore();
    let inside = sandbox.sh("date +%s").parse().unwrap();
    assert!((before - 1..=now() + 1).contains(&inside), "{inside} is not after {before}");
    assert_eq!(state(&sandbox), "2 2");
    sandbox.sh("echo b >/go");
    assert_eq!(sandbox.cli("attach", &[&job["command"].to_string()]).ok(), "a\nb");

    sandbox.cli("restore", &["--to", "1", "--files-only"]).ok();
    assert_eq!(sandbox.sh("cat /x"), "1");
}

fn five_forks_share_their_memory_and_diverge() {
    let source = keeping(&Daemon::shared(), &[]);
    set(&source, 9);
    source.turn();
    let forks = Vec::from_iter((0..5).map(|_| source.fork(&[])));
    let mapped = |fork| fs::metadata(firecracker(fork).join("cwd/loaded-memory")).unwrap().ino();
    assert_eq!(BTreeSet::from_iter(forks.iter().map(mapped)).len(), 1);
    let random = |fork: &Sandbox| fork.cli("exec", &["--", "head", "-c16", "/dev/urandom"]).stdout;
    assert_eq!(BTreeSet::from_iter(forks.iter().map(random)).len(), 5);
    for (value, fork) in forks.iter().enumerate() {
        assert_eq!(state(fork), "9 9");
        set(fork, value);
    }
    assert_eq!(state(&source), "9 9");
    drop(source);
    forks[4].turn();
    forks[4].crash_and_restore();
    assert_eq!(Vec::from_iter(forks.iter().map(state)), ["0 0", "1 1", "2 2", "3 3", "4 4"]);
}

fn chained_diffs_each_restore() {
    chain(&[]);
}

/// A guest's kernel hands out its highest memory first.
fn chained_diffs_each_restore_above_3_gib() {
    chain(&["--memory", "4G"]);
}

fn chain(options: &[&str]) {
    let (sandbox, count) = (keeping(&Daemon::shared(), options), if is_long() { 20 } else { 3 });
    let memory_bytes = sandbox.listed()["limits"]["memory_bytes"].as_u64().unwrap_or(1 << 30);
    let link = |_| {
        let all = ask(
            &sandbox,
            "read -r new </proc/sys/kernel/random/uuid; x=$x$new; echo $x >/x; echo $x",
        );
        let turn = sandbox.turn();
        assert!(
            (1..memory_bytes / 20).contains(&turn["process_bytes"].as_u64().unwrap()),
            "{turn}"
        );
        (turn["turn"].to_string(), all)
    };
    for (turn, all) in Vec::from_iter((0..count).map(link)) {
        sandbox.cli("restore", &["--to", &turn]).ok();
        assert_eq!(state(&sandbox), format!("{all} {all}"), "turn {turn}");
    }
}

fn a_silent_guest_is_saved_whole_and_an_unfit_host_is_refused() {
    let (folder, real) =
        (scratch(), PathBuf::from(std::env::var_os("TURNPOINT_FIRECRACKER").unwrap()));
    let copy = folder.path().join("firecracker");
    fs::copy(&real, &copy).unwrap();
    // No guest answers this soon, and this one has no jailer.
    let daemon =
        Daemon::start(&["--guest-deadline", "1ms", "--firecracker", copy.to_str().unwrap()]);
    let sandbox = keeping(&daemon, &["--memory", "256M"]);
    for value in [1, 2] {
        set(&sandbox, value);
        assert_eq!(sandbox.turn()["rule"], "guest-silent");
    }
    sandbox.cli("restore", &["--to", "1", "--files-only"]).refused("may be only in its memory");
    sandbox.cli("restore", &["--to", "1"]).ok();
    assert_eq!(state(&sandbox), "1 1");

    fs::remove_file(&copy).unwrap();
    fs::write(&copy, "#!/bin/sh\necho Firecracker v99.0.0\n").unwrap();
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    sandbox.cli("restore", &["--to", "2"]).refused("whose snapshots 99.0.0 cannot load");
    assert_eq!(state(&sandbox), "1 1");
}

fn a_damaged_image_never_runs_and_the_next_is_whole() {
    let daemon = Daemon::start(&[]);
    let sandbox = keeping(&daemon, &["--memory", "256M"]);
    set(&sandbox, 1);
    sandbox.turn();
    let images = fs::read_dir(daemon.state_dir.join("images")).unwrap().flatten();
    let packs =
        images.flat_map(|image| fs::read_dir(image.path()).unwrap().flatten().map(|it| it.path()));
    for pack in packs.filter(|path| !path.ends_with("recipe")) {
        let mut bytes = fs::read(&pack).unwrap();
        let length = bytes.len();
        bytes[..length / 2].iter_mut().step_by(1000).for_each(|byte| *byte ^= 1);
        fs::write(pack, bytes).unwrap();
    }
    sandbox.cli("restore", &["--to", "1"]).refused("is damaged");
    set(&sandbox, 2);
    // The first try finds that its base is damaged too.
    sandbox.cli("turn", &["--wait"]);
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!(state(&sandbox), "2 2");
}

fn a_chain_of_diffs_travels_as_one_file() {
    let (source, folder) = (keeping(&Daemon::shared(), &["--memory", "256M"]), scratch());
    for value in [1, 2] {
        set(&source, value);
        source.turn();
    }
    let file = folder.path().join("exported").display().to_string();
    source.cli("export", &[&file]).ok();

    let daemon = Daemon::start(&[]);
    let (whole, bare) = (Sandbox::reserve(&daemon), Sandbox::reserve(&daemon));
    whole.cli("import", &[&file]).ok();
    assert_eq!(state(&whole), "2 2");
    set(&whole, 3);
    whole.turn();
    kill_firecracker(&whole);
    assert_eq!(state(&whole), "3 3");
    bare.cli("import", &[&file, "--files-only"]).ok();
    assert_eq!(bare.sh("cat /x"), "2");
}

/// Ends a turn, and returns once Firecracker has begun to write its snapshot, if not later.
fn pause(sandbox: &Sandbox) {
    let (diff, mut turn) =
        (firecracker(sandbox).join("cwd/diff"), sandbox.command("turn", &["--wait"]).start());
    while !diff.exists() && !turn.has_ended() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn a_daemon_that_dies_during_a_pause_loses_nothing() {
    let sandbox = keeping(&Daemon::start(&[]), &["--memory", "256M"]);
    ask(&sandbox, "z=7");
    set(&sandbox, 1);
    pause(&sandbox);
    sandbox.daemon.restart();
    set(&sandbox, 2);
    sandbox.turn();
    assert_eq!(sandbox.listed()["epoch"], 1);
    kill_firecracker(&sandbox);
    assert_eq!([state(&sandbox), ask(&sandbox, "echo $z")], ["2 2", "7"]);
}

fn a_published_port_outlasts_firecracker_and_input_during_a_pause_is_saved() {
    const SERVER: &str = "import contextlib, socket
server, count = socket.create_server(('', 80)), 0
while client := server.accept()[0]:
    with client, contextlib.suppress(OSError):
        while client.recv(1) == b'+':
            count += 10
        count += 1
        client.send(b'%d' % count)";
    let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), &["--publish", "80"]);
    sandbox.cli("exec", &["--detach", "--", "python3", "-c", SERVER]).ok();
    let port = sandbox.listed()["network"]["ports"][0]["host_port"].as_u64().unwrap() as u16;
    let count = || {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
        stream.write_all(b"x").and_then(|()| stream.read_to_string(&mut answer)).map(|_| answer)
    };
    wait_until("it serves", || count().is_ok_and(|it| it == "1"));
    sandbox.turn();
    assert_eq!(count().unwrap(), "2");
    kill_firecracker(&sandbox);
    assert_eq!(count().unwrap(), "2");

    // The server takes this at the thaw, and goes back to the same wait.
    let mut open = TcpStream::connect(("127.0.0.1", port)).unwrap();
    sandbox.wait_until_idle();
    pause(&sandbox);
    open.write_all(b"+").unwrap();
    sandbox.wait_until_idle();
    sandbox.turn();
    kill_firecracker(&sandbox);
    assert_eq!(count().unwrap(), "13");

    assert_ne!(sandbox.cli("exec", &["--", "curl", "http://192.0.0.1:9"]).code, Some(0));
    let failures = sandbox.cli("network", &["--json"]).json()["failures"].clone();
    assert_eq!(failures.as_array().unwrap().last().unwrap()["target"], "192.0.0.1:9");
}

fn a_recorded_run_outlasts_firecracker() {
    let folder =
        shared("traces/terminal-bench").expect("the public traces are beside the repository");
    let sandbox = replay(&folder.join("nginx-request-logging.gpt5.json"));
    let serving = || sandbox.sh("pgrep nginx; curl -sf localhost:8080");
    let before = serving();
    kill_firecracker(&sandbox);
    assert_eq!(serving(), before);
}

fn replay(trace: &Path) -> Sandbox {
    let sandbox = Sandbox::reserve(&Daemon::shared());
    let options =
        ["replay", "--runtime=microvm", "--json", "--keep", "--speed=inf", "--name", &sandbox.name];
    let log = sandbox
        .daemon
        .command(&options)
        .arg(trace)
        .arg("--rootfs")
        .arg(setting("LARGE_ROOTFS"))
        .run()
        .json();
    assert!(log.as_array().unwrap().iter().all(|turn: &Value| turn["state"] == "durable"), "{log}");
    sandbox
}
