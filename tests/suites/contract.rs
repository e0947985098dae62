//! The promises that hold on every filesystem and runtime. Only the command line and a shell are used, so that
//! this stays quick enough for the lab.

use std::path::PathBuf;

use turnpoint_tests::{
    Daemon, Run, Sandbox, on_microvms,
    shell_keeper::{KEEPER, ask, state},
    suite, tiny_root, wait_until,
};

suite![
    each_turn_gets_the_smallest_verdict_that_is_exact,
    a_rewind_destroys_nothing_and_forks_outlive_their_source,
    a_quota_counts_what_checkpoints_keep_and_spares_all_else;
    long:
    unsaved_files_outlast_the_daemon_and_a_crash,
    a_sleeper_wakes_as_it_was,
    a_standby_serves_a_rewind_under_its_quota
];

fn keeping(daemon: &std::sync::Arc<Daemon>, options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::create(daemon, tiny_root().path(), options);
    sandbox.sh(KEEPER);
    sandbox
}

fn set(sandbox: &Sandbox, value: u32) {
    ask(sandbox, &format!("x={value}; echo $x >/x"));
}

fn each_turn_gets_the_smallest_verdict_that_is_exact() {
    let sandbox = keeping(&Daemon::shared(), &[]);
    ask(&sandbox, "echo held >/held; exec 7</held");
    for (script, rule) in [
        ("true", "both-changed"),
        ("ls /bin; cat /held", "nothing-changed"),
        ("mkdir /d; echo x >/d/f; rm -r /d", "no-net-change"),
        ("true", "nothing-changed"),
        ("echo 1 >/x", "files-changed"),
        ("echo x=2 >/request; cat /reply", "processes-changed"),
        ("echo more >>/held", "held-file-changed"),
        ("mv /held /aside; mv /aside /held", "held-file-changed"),
    ] {
        sandbox.sh(script);
        sandbox.wait_until_idle();
        let is_cached = on_microvms() && ["files-changed", "held-file-changed"].contains(&rule);
        let rule = if is_cached { "cache-changed" } else { rule };
        assert_eq!(sandbox.turn()["rule"], rule, "{script}");
    }
    assert!(sandbox.cli("diff", &["5"]).ok().contains("/x"));
    sandbox.crash_and_restore();
    assert_eq!(state(&sandbox), "2 1");
    assert_eq!(ask(&sandbox, "cat <&7"), "held\nmore");
}

fn a_rewind_destroys_nothing_and_forks_outlive_their_source() {
    let sandbox = keeping(&Daemon::shared(), &[]);
    for value in [1, 2] {
        set(&sandbox, value);
        sandbox.turn();
    }
    sandbox.cli("restore", &["--to", "1"]).ok();
    assert_eq!(state(&sandbox), "1 1");
    let fork = sandbox.fork(&["--from", "2"]);
    drop(sandbox);
    assert_eq!(state(&fork), "2 2");
    fork.crash_and_restore();
    assert_eq!(state(&fork), "2 2");
}

fn writes(sandbox: &Sandbox, name: &str, mib: u32) -> bool {
    let ran = sandbox.shell(&format!("head -c {mib}M /dev/urandom >/{name}")).run();
    assert!(ran.code == Some(0) || ran.stderr.contains("quota exceeded"), "{ran:?}");
    ran.code == Some(0)
}

fn a_quota_counts_what_checkpoints_keep_and_spares_all_else() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, tiny_root().path(), &["--disk", "16M"]);
    assert_eq!(sandbox.listed()["limits"]["disk_bytes"], 16 << 20);
    assert!(writes(&sandbox, "first", 10));
    sandbox.turn();
    let fork = sandbox.fork(&[]);
    assert!(writes(&fork, "own", 10));
    drop(fork);

    sandbox.sh("rm /first");
    assert!(!writes(&sandbox, "second", 20));
    let neighbour = Sandbox::tiny(&daemon);
    assert!(writes(&neighbour, "large", 20));
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    assert_eq!(sandbox.verdict(), "full");
    daemon.restart();
    sandbox.crash_and_restore();
    assert!(!writes(&sandbox, "third", 10));

    sandbox.sh("rm -f /second /third");
    sandbox.turn();
    sandbox.cli("gc", &["--max-checkpoints", "1"]).ok();
    wait_until("the space is back", || writes(&sandbox, "fourth", 12));

    let refused = Sandbox::reserve(&daemon);
    refused.cli("create", &["--rootfs", "/", "--disk", "1K"]).refused("disk quota must be from");
    drop((sandbox, neighbour));
    wait_until("nothing is left", || daemon.footprint() == [] as [PathBuf; 0]);
}

fn unsaved_files_outlast_the_daemon_and_a_crash() {
    let daemon = Daemon::start(&[]);
    let sandbox = keeping(&daemon, &[]);
    set(&sandbox, 1);
    sandbox.turn();
    set(&sandbox, 2);
    daemon.restart();
    assert_eq!(sandbox.verdict(), "full");
    // A microVM's cache dies with it.
    sandbox.sh(if on_microvms() { "echo 3 >/x; sync" } else { "echo 3 >/x" });
    daemon.restart();
    assert_eq!(sandbox.crash_and_restore()["left_behind"], 3);
    assert_eq!(state(&sandbox), "2 2");
    sandbox.cli("restore", &["--to", "3", "--files-only"]).ok();
    assert_eq!(sandbox.sh("cat /x"), "3");
}

fn a_sleeper_wakes_as_it_was() {
    let sandbox = keeping(&Daemon::shared(), &[]);
    for value in 1..=3 {
        set(&sandbox, value);
        sandbox.cli("sleep", &[]).ok();
        assert_eq!(sandbox.listed()["state"], "asleep");
        sandbox.cli("gc", &["--max-checkpoints", "1"]).ok();
        assert_eq!(state(&sandbox), format!("{value} {value}"));
    }
}

fn a_standby_serves_a_rewind_under_its_quota() {
    let daemon = Daemon::start(&["--standby-memory", "1G"]);
    let sandbox = keeping(&daemon, &["--disk", "16M"]);
    set(&sandbox, 1);
    sandbox.turn();
    let status = || daemon.cli(&["status", "--json"]).json();
    wait_until("it is ready", || status()["standbys"] == 1 && status()["standbys_due"] == 0);
    sandbox.crash_and_restore();
    assert_eq!((&status()["standbys_used"], &*state(&sandbox)), (&1.into(), "1 1"));
    assert!(!writes(&sandbox, "large", 30));

    // One that has died is passed over.
    wait_until("another is ready", || status()["standbys"] == 1 && status()["standbys_due"] == 0);
    let own = sandbox.cgroup();
    for other in daemon.cgroups().iter().filter(|it| !own.starts_with(it)) {
        let _ = std::fs::write(other.join("cgroup.kill"), "1");
    }
    sandbox.cli("restore", &["--to", "1"]).ok();
    assert_eq!((&status()["standbys_used"], &*state(&sandbox)), (&1.into(), "1 1"));
}
