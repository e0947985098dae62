//! The daemon's own start, stop and death.

use std::{fs, path::PathBuf, process::Command};

use rustix::process::Signal;
use serde_json::json;
use turnpoint_tests::{
    Daemon, Run, Sandbox, SteeredCriu, scratch, setting, suite, tiny_root, wait_until,
};

suite![
    sandboxes_and_commands_outlive_the_daemon,
    what_the_daemon_did_not_see_counts_as_changed,
    a_checkpoint_that_its_death_cut_short_is_retried,
    an_upgrade_in_mid_dump_stops_nothing,
    a_restore_that_its_death_cut_short_leaves_nothing,
    checkpoints_outlive_the_loss_of_every_process_and_mount,
    purge_removes_all_of_its_own_and_nothing_else,
    a_deep_state_directory_works,
    doctor_passes_this_host,
];

fn sandboxes_and_commands_outlive_the_daemon() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    let pid = sandbox.listed()["init_pid"].clone();
    let job = sandbox
        .cli(
            "exec",
            &["-d", "--", "sh", "-c", "echo one; until [ -e /go ]; do sleep 0.01; done; echo two"],
        )
        .ok();
    assert_eq!(daemon.stop(Signal::TERM).unwrap().code, Some(0));
    daemon.cli(&["status"]).refused("turnpoint serve");
    daemon.restart();
    daemon.restart();
    assert_eq!(sandbox.listed()["init_pid"], pid);
    sandbox.sh(": >/go");
    let is_its_end = |entry: &serde_json::Value| {
        entry["kind"] == "command_ended" && entry["detail"]["command"] == 1
    };
    wait_until("its end is journalled", || sandbox.journal().iter().any(is_its_end));
    assert_eq!(sandbox.cli("attach", &[&job]).ok(), "one\ntwo");
}

fn what_the_daemon_did_not_see_counts_as_changed() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    sandbox.turn();
    sandbox.sh("echo before >/file");
    daemon.restart();
    assert_eq!(sandbox.verdict(), "full");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "before");
}

fn a_checkpoint_that_its_death_cut_short_is_retried() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--criu", &criu.path()]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("echo saved >/file; sleep 9999 >/dev/null 2>&1 &");
    let events = sandbox.cgroup().join("cgroup.events");
    criu.hold(true);
    sandbox.cli("turn", &[]).ok();
    criu.wait_until_holding();
    daemon.stop(Signal::KILL);
    criu.hold(false);
    wait_until("the shim thaws it", || fs::read_to_string(&events).unwrap().contains("frozen 0"));

    daemon.restart();
    assert_eq!(sandbox.cli("log", &["--json"]).json()[1]["state"], "failed");
    sandbox.sh("echo later >/file");
    let turn = &sandbox.crash_and_restore()["turn"];
    assert_eq!([&turn["turn"], &turn["verdict"]], [&json!(1), &json!("full")]);
    assert_eq!(sandbox.sh("cat /file"), "saved");
    drop(sandbox);
    assert_eq!(daemon.footprint(), [] as [PathBuf; 0]);
}

/// The new daemon starts while the old one's dump is still going, and its binary is gone.
fn an_upgrade_in_mid_dump_stops_nothing() {
    let (criu, folder) = (SteeredCriu::default(), scratch());
    let (daemon, binary) =
        (Daemon::start(&["--criu", &criu.path()]), folder.path().join("turnpoint"));
    let install = || Command::new("install").arg(setting("BIN")).arg(&binary).run().ok();
    install();
    daemon.restart_from(&binary);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("echo saved >/file; sleep 9999 >/dev/null 2>&1 &");
    let before = sandbox.listed();
    criu.hold(true);
    sandbox.cli("turn", &[]).ok();
    criu.wait_until_holding();
    install();
    daemon.restart_from(&binary);
    let command = sandbox.shell("cat /file /proc/[0-9]*/comm").start();
    criu.hold(false);
    assert!(command.finish().ok().starts_with("saved\ninit\nsleep"));
    let after = sandbox.listed();
    assert_eq!([&after["init_pid"], &after["head"]], [&before["init_pid"], &json!(1)]);
    sandbox.cli("verify", &[]).ok();
    drop(sandbox);
    assert_eq!(daemon.footprint(), [] as [PathBuf; 0]);
}

fn a_restore_that_its_death_cut_short_leaves_nothing() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--criu", &criu.path()]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    sandbox.turn();
    sandbox.sh("echo unsaved >/file");
    let before = daemon.footprint();
    criu.hold(true);
    let restore = sandbox.command("restore", &[]).start();
    criu.wait_until_holding();
    daemon.restart();
    restore.finish().refused("lost the connection");
    criu.hold(false);
    let is_the_script = |entry: fs::DirEntry| {
        fs::read_to_string(entry.path().join("cmdline"))
            .is_ok_and(|line| line.contains(&format!("{}\0--no-default", criu.path())))
    };
    wait_until("CRIU has started", || !fs::read_dir("/proc").unwrap().flatten().any(is_the_script));
    wait_until("the half-made instance is gone", || daemon.footprint() == before);
    assert_eq!(sandbox.sh("cat /file"), "unsaved");
}

/// As after a reboot.
fn checkpoints_outlive_the_loss_of_every_process_and_mount() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("echo saved >/file; sleep 9999 >/dev/null 2>&1 &");
    sandbox.wait_until_idle();
    sandbox.turn();
    let cgroup = sandbox.cgroup();
    daemon.stop(Signal::KILL);
    fs::write(cgroup.join("cgroup.kill"), "1").unwrap();
    wait_until("the pool is unmounted", || {
        Command::new("umount").arg(daemon.state_dir.join("pool")).run().code == Some(0)
    });

    daemon.restart();
    sandbox.cli("gate", &[]).refused("went back to turn 1");
    sandbox.cli("restore", &[]).ok();
    assert_eq!(
        sandbox.sh("cat /file /proc/[0-9]*/comm").lines().take(3).collect::<Vec<_>>(),
        ["saved", "init", "sleep"]
    );
}

fn purge_removes_all_of_its_own_and_nothing_else() {
    let (daemon, neighbour) = (Daemon::start(&[]), Sandbox::tiny(&Daemon::start(&[])));
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("sleep 9999 &");
    sandbox.turn();
    fs::write(daemon.state_dir.join("notes.txt"), "mine").unwrap();
    assert!(!daemon.cgroups().is_empty());
    daemon.cli(&["purge", "--yes"]).refused("stop it first");
    daemon.cli(&["serve"]).refused("already");
    daemon.stop(Signal::KILL);
    daemon.cli(&["purge"]).refused("--yes");
    daemon.cli(&["purge", "--yes"]).ok();

    let left: Vec<_> =
        fs::read_dir(&daemon.state_dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!((left, daemon.parent_cgroups()), (vec!["notes.txt".into()], vec![]));
    let path = daemon.state_dir.to_str().unwrap();
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(path));
    wait_until("its loop device is free", || !Command::new("losetup").run().ok().contains(path));
    assert_eq!(neighbour.sh("echo undisturbed"), "undisturbed");
}

fn a_deep_state_directory_works() {
    let scratch = scratch();
    let deep = scratch.path().join("with a space, and long ".repeat(8));
    let sandbox = Sandbox::create(
        &Daemon::start_in(Some(&deep), &["--pool-size", "256M"]),
        tiny_root().path(),
        &[],
    );
    sandbox.sh("echo saved >/file; sleep 9999 &");
    assert_eq!(sandbox.verdict(), "full");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "saved");
}

fn doctor_passes_this_host() {
    let findings = Daemon::start(&[]).cli(&["doctor", "--json"]).json();
    let checks: Vec<_> =
        findings.as_array().unwrap().iter().map(|finding| finding["check"].clone()).collect();
    assert_eq!(checks, ["root", "cgroups", "namespaces", "probes", "criu", "filesystem"]);
}
