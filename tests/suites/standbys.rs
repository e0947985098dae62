//! Standbys. They are made only while the host has time to spare, so this needs one that is not busy.

use std::{fs, path::PathBuf, sync::Arc, thread, time::Duration};

use rustix::process::Signal;
use turnpoint_tests::{
    Daemon, Run, Sandbox, SteeredCriu, setting,
    shell_keeper::{KEEPER, ask, state},
    suite, tiny_root, wait_until,
};

suite![
    rewinds_forks_and_recoveries_are_served_and_exact,
    a_busy_root_tree_has_a_fresh_sandbox_ready,
    they_keep_to_their_budget_and_go_with_their_sandbox,
    one_that_a_dead_daemon_was_making_leaves_nothing,
    one_that_has_died_is_passed_over,
    a_timer_that_ran_out_meanwhile_is_a_change,
    one_goes_with_its_collected_checkpoint,
];

fn save(sandbox: &Sandbox, value: u32) {
    ask(sandbox, &format!("x={value}; echo $x >/x"));
    sandbox.wait_until_idle();
    sandbox.turn();
}

fn count(daemon: &Daemon, what: &str) -> u64 {
    // Asking without pause would keep the host busy.
    thread::sleep(Duration::from_millis(100));
    daemon.cli(&["status", "--json"]).json()[what].as_u64().unwrap()
}

fn wait_for(daemon: &Daemon, ready: u64) {
    wait_until(&format!("{ready} are ready"), || count(daemon, "standbys") == ready);
}

fn kept(daemon: &Arc<Daemon>) -> Sandbox {
    let sandbox = Sandbox::tiny(daemon);
    sandbox.sh(KEEPER);
    save(&sandbox, 1);
    sandbox
}

fn rewinds_forks_and_recoveries_are_served_and_exact() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--standby-memory", "1G", "--audit", "1", "--criu", &criu.path()]);
    let sandbox = kept(&daemon);
    sandbox.cli("pin", &[]).ok();
    save(&sandbox, 2);
    wait_for(&daemon, 2);
    criu.fail(true);
    assert_eq!(sandbox.crash_and_restore()["sandbox"]["comparison"]["differing"], 0);
    let fork = sandbox.fork(&["--from", "1"]);
    assert_eq!([state(&sandbox), state(&fork)], ["2 2", "1 1"]);
    assert_eq!(count(&daemon, "standbys_used"), 2);
    criu.fail(false);

    // What was done to the last copy is in no later one, and is seen.
    for (value, used) in [(3, 3), (4, 4)] {
        save(&sandbox, value);
        sandbox.cli("pin", &["1"]).ok();
        wait_for(&daemon, 2);
        let restored = sandbox.cli("restore", &["--to", "1", "--json"]).json();
        assert_eq!(restored["sandbox"]["comparison"]["differing"], 0);
        assert_eq!(sandbox.verdict(), "none");
        assert_eq!((state(&sandbox), count(&daemon, "standbys_used")), ("1 1".into(), used));
    }
    assert_eq!(daemon.cli(&["status", "--json"]).json()["counters"]["verdicts_missed"], 0);
}

fn a_busy_root_tree_has_a_fresh_sandbox_ready() {
    for options in [&[][..], &["--network"]] {
        let (daemon, root) = (Daemon::start(&["--standby-memory", "1G"]), tiny_root());
        let create = || Sandbox::create(&daemon, root.path(), options);
        drop([create(), create()]);
        wait_for(&daemon, 1);
        let sandbox = create();
        assert_eq!(count(&daemon, "standbys_used"), 1);
        for _ in 0..2 {
            assert_eq!(sandbox.sh("cat /proc/sys/kernel/hostname"), sandbox.name);
            assert_eq!(sandbox.sh("cat /etc/hosts").contains(&sandbox.name), !options.is_empty());
            assert_eq!(sandbox.verdict(), "none");
            sandbox.sh("[ ! -e /new ]; echo >/new");
            assert_eq!(sandbox.verdict(), "filesystem");
            sandbox.cli("restore", &["--to", "0"]).ok();
        }
        drop(sandbox);
        wait_for(&daemon, 1);
        fs::write(root.path().join("later"), "here").unwrap();
        assert_eq!(create().sh("cat /later"), "here");
        daemon.cli(&["drain"]).ok();
        wait_until("nothing is left", || daemon.footprint() == [] as [PathBuf; 0]);
    }
}

fn they_keep_to_their_budget_and_go_with_their_sandbox() {
    let daemon = Daemon::start(&["--standby-memory", "25M"]);
    let instances = || fs::read_dir(daemon.state_dir.join("instances")).unwrap().count();
    let sandboxes = [(); 3].map(|()| kept(&daemon));
    wait_until("two have one", || count(&daemon, "standbys") == 2 && instances() == 5);
    assert!(count(&daemon, "standby_bytes") <= 25 << 20);

    let [first, second, third] = sandboxes;
    second.cli("sleep", &[]).ok();
    drop(third);
    wait_until("the first has one", || count(&daemon, "standbys") == 1 && instances() == 2);
    daemon.stop(Signal::KILL);
    daemon.restart();
    assert_eq!((instances(), state(&first)), (1, "1 1".into()));
}

fn one_that_a_dead_daemon_was_making_leaves_nothing() {
    let criu = SteeredCriu::default();
    let daemon = Daemon::start(&["--standby-memory", "1G", "--criu", &criu.path()]);
    let sandbox = kept(&daemon);
    wait_for(&daemon, 1);
    criu.hold(true);
    sandbox.cli("restore", &["--to", "1"]).ok();
    criu.wait_until_holding();
    daemon.restart();
    criu.hold(false);
    assert_eq!(state(&sandbox), "1 1");
    drop(sandbox);
    wait_until("nothing is left", || daemon.footprint() == [] as [PathBuf; 0]);
}

fn one_that_has_died_is_passed_over() {
    let daemon = Daemon::start(&["--standby-memory", "1G"]);
    let sandbox = kept(&daemon);
    wait_for(&daemon, 1);
    let own = sandbox.cgroup();
    let mut kills = daemon
        .cgroups()
        .into_iter()
        .filter(|it| !own.starts_with(it))
        .map(|it| it.join("cgroup.kill"));
    fs::write(kills.find(|it| it.exists()).unwrap(), "1").unwrap();
    sandbox.command("restore", &[]).run().ok();
    assert_eq!((state(&sandbox), count(&daemon, "standbys_used")), ("1 1".into(), 0));
}

fn a_timer_that_ran_out_meanwhile_is_a_change() {
    const TICKER: &str = "import itertools, time
for ticks in itertools.count(): time.sleep(4)";
    let daemon = Daemon::start(&["--standby-memory", "1G"]);
    let sandbox = Sandbox::create(&daemon, &setting("DEMO_ROOTFS"), &[]);
    sandbox.cli("exec", &["-d", "--", "python3", "-c", TICKER]).ok();
    sandbox.wait_until_idle();
    sandbox.turn();
    wait_for(&daemon, 1);
    thread::sleep(Duration::from_secs(4));
    sandbox.crash_and_restore();
    assert_eq!((sandbox.verdict(), count(&daemon, "standbys_used")), ("process".into(), 1));
}

fn one_goes_with_its_collected_checkpoint() {
    let daemon = Daemon::start(&["--standby-memory", "1G"]);
    let sandbox = kept(&daemon);
    drop(sandbox.fork(&[]));
    save(&sandbox, 2);
    wait_for(&daemon, 2);
    sandbox.cli("gc", &["--max-checkpoints", "1"]).ok();
    assert_eq!(count(&daemon, "standbys"), 1);
}
