//! Disk quotas.

use turnpoint_tests::{Daemon, Run, Sandbox, suite, tiny_root, wait_until};

suite![a_quota_counts_what_checkpoints_keep_and_spares_all_else];

fn writes(sandbox: &Sandbox, name: &str, mib: u32) -> bool {
    let ran = sandbox.shell(&format!("head -c {mib}M /dev/urandom >/{name}")).run();
    assert!(ran.code == Some(0) || ran.stderr.contains("quota exceeded"), "{ran:?}");
    ran.code == Some(0)
}

fn a_quota_counts_what_checkpoints_keep_and_spares_all_else() {
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let neighbour = Sandbox::tiny(&daemon);
    let sandbox = Sandbox::create(&daemon, root.path(), &["--disk", "64M"]);
    assert_eq!(sandbox.listed()["limits"]["disk_bytes"], 64 << 20);
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    assert!(writes(&sandbox, "first", 40));
    sandbox.turn();
    assert!(writes(&sandbox.fork(&[]), "own", 40));

    sandbox.sh("rm /first");
    assert!(!writes(&sandbox, "second", 40));
    assert!(writes(&neighbour, "large", 100));
    sandbox.sh("sleep 9999 >/dev/null 2>&1 &");
    assert_eq!(sandbox.verdict(), "full");
    daemon.restart();
    sandbox.crash_and_restore();
    assert!(!writes(&sandbox, "third", 10));

    sandbox.sh("rm -f /second /third");
    sandbox.turn();
    sandbox.cli("gc", &["--max-checkpoints", "1"]).ok();
    wait_until("the space is back", || writes(&sandbox, "fourth", 30));

    let refused = Sandbox::reserve(&daemon);
    refused.cli("create", &["--rootfs", "/", "--disk", "1K"]).refused("disk quota must be from");
}
