//! The oracle, as users meet it: `verify`, and `serve --audit`.

use std::{fs, os::unix::fs::FileExt};

use serde_json::{Value, json};
use turnpoint_tests::{Daemon, Run, Sandbox, SteeredCriu, suite};

suite![
    verify_changes_nothing,
    verify_names_what_a_restore_would_get_wrong,
    an_audited_turn_can_be_verified_later_and_no_other,
    an_audit_saves_what_a_verdict_missed,
    an_audit_counts_what_was_needless,
    only_a_share_is_audited,
    a_tree_that_the_oracle_cannot_read_is_still_saved,
    a_restore_that_is_not_exact_says_so,
];

/// A shell that sleeps in `open`, which a freeze does not disturb.
const SLEEPER: &str =
    "mkfifo /fifo; MARK=before sh -c 'read line </fifo' >/dev/null 2>&1 & echo $! >/pid";

fn with_a_sleeper(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::tiny(&Daemon::start(options));
    sandbox.sh(SLEEPER);
    sandbox.wait_until_idle();
    sandbox.turn();
    sandbox
}

fn sleepers_pid_on_the_host(sandbox: &Sandbox) -> String {
    let pids = fs::read_to_string(sandbox.cgroup().join("cgroup.procs")).unwrap();
    let is_it = |pid: &&str| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sh\n";
    pids.lines().find(is_it).unwrap().to_owned()
}

/// The probes watch only the sandbox's own processes, so they cannot see this.
fn meddle(sandbox: &Sandbox) {
    let process = format!("/proc/{}", sleepers_pid_on_the_host(sandbox));
    let stat = fs::read_to_string(format!("{process}/stat")).unwrap();
    let start: u64 = stat.split(' ').nth(49).unwrap().parse().unwrap();
    let offset = fs::read_to_string(format!("{process}/environ")).unwrap().find("before").unwrap();
    let memory = fs::File::options().write(true).open(format!("{process}/mem")).unwrap();
    memory.write_all_at(b"behind", start + offset as u64).unwrap();
}

fn counters(sandbox: &Sandbox, names: &[&str]) -> Value {
    let all = &sandbox.daemon.cli(&["status", "--json"]).json()["counters"];
    names.iter().map(|name| all[name].clone()).collect()
}

fn audit(sandbox: &Sandbox) -> Value {
    sandbox.cli("diff", &[&sandbox.turn()["turn"].to_string(), "--json"]).json()["audit"].clone()
}

fn verify_changes_nothing() {
    let sandbox = with_a_sleeper(&[]);
    sandbox.sh("echo unsaved >/file; sleep 9999 >/dev/null 2>&1 &");
    let outside =
        || (sandbox.listed(), sandbox.cli("log", &["--all"]).ok(), sandbox.daemon.footprint());
    let before = outside();
    let verified = sandbox.cli("verify", &["--json"]).json();
    assert_eq!(
        [&verified["verdict"], &verified["comparison"]["differing"]],
        [&json!("full"), &json!(0)]
    );
    assert!(verified["comparison"]["facts"].as_u64() > Some(50), "{verified}");
    assert_eq!(outside(), before);
    assert_eq!(sandbox.verdict(), "full");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "unsaved");
}

fn verify_names_what_a_restore_would_get_wrong() {
    let sandbox = with_a_sleeper(&[]);
    assert!(sandbox.cli("verify", &[]).ok().contains("is none"));
    meddle(&sandbox);
    let verified = sandbox.cli("verify", &[]);
    verified.refused("differs from its cut");
    let pid = sandbox.sh("cat /pid");
    assert!(
        String::from_utf8_lossy(&verified.stdout).contains(&format!("process {pid} memory at"))
    );
}

fn an_audited_turn_can_be_verified_later_and_no_other() {
    let sandbox = with_a_sleeper(&["--audit", "100%"]);
    sandbox.sh("rm /fifo; kill $(cat /pid)");
    sandbox.turn();
    sandbox.daemon.restart();
    assert!(sandbox.cli("verify", &["--turn", "1"]).ok().ends_with("; 0 differ"));
    sandbox.fork(&["--from", "1"]).cli("verify", &["--turn", "0"]).ok();
    sandbox.cli("verify", &["--turn", "0"]).refused("has no fingerprint");
    sandbox.cli("verify", &["--turn", "9"]).refused("has no turn 9");
    assert_eq!(sandbox.daemon.cli(&["serve", "--audit", "2"]).code, Some(2));
}

fn an_audit_saves_what_a_verdict_missed() {
    let sandbox = with_a_sleeper(&["--audit", "1"]);
    meddle(&sandbox);
    let audit = audit(&sandbox);
    assert_eq!(
        json!([audit["given"], audit["needed"], audit["missed"]]),
        json!(["none", "process", true])
    );
    assert_eq!(sandbox.crash_and_restore()["turn"]["rule"], "overruled");
    assert!(sandbox.sh("cat /proc/$(cat /pid)/environ").contains("MARK=behind"));
    let names = ["verdicts_audited", "verdicts_missed", "restores_audited", "restores_inexact"];
    assert_eq!(counters(&sandbox, &names)[1], 1);
    assert_eq!(counters(&sandbox, &names[2..]), json!([1, 0]));
}

fn an_audit_counts_what_was_needless() {
    let sandbox = with_a_sleeper(&["--audit", "1"]);
    sandbox.sh("cp -p /pid /other; mv /other /pid");
    let audit = audit(&sandbox);
    assert_eq!(
        json!([audit["given"], audit["needed"], audit["needless"]]),
        json!(["filesystem", "none", true])
    );
    assert_eq!(counters(&sandbox, &["verdicts_audited", "verdicts_needless"]), json!([2, 1]));
}

/// By chance this fails less than once in a million runs.
fn only_a_share_is_audited() {
    let sandbox = with_a_sleeper(&["--audit", "0.5"]);
    let audits: Vec<_> =
        (0..24).map(|_| audit(&sandbox)).filter(|audit| !audit.is_null()).collect();
    assert!((1..24).contains(&audits.len()), "{} were audited", audits.len());
    assert!(
        audits.iter().all(|audit| audit["given"] == "none" && audit["needed"] == "none"),
        "{audits:?}"
    );
}

fn a_tree_that_the_oracle_cannot_read_is_still_saved() {
    let sandbox = with_a_sleeper(&["--audit", "1"]);
    let deep = "/d".repeat(600);
    sandbox.sh(&format!("mkdir -p {deep}"));
    assert_eq!(audit(&sandbox), Value::Null);
    assert_eq!(counters(&sandbox, &["audits_failed"]), json!([1]));
    sandbox.cli("verify", &[]).refused("over 512 levels deep");
    sandbox.crash_and_restore();
    sandbox.sh(&format!("ls {deep}"));
}

fn a_restore_that_is_not_exact_says_so() {
    let criu = SteeredCriu::default();
    let sandbox = with_a_sleeper(&["--audit", "1", "--criu", &criu.path()]);
    let trees = || fs::read_dir(sandbox.daemon.state_dir.join("pool/trees")).unwrap();
    criu.hold(true);
    let restore = sandbox.command("restore", &["--to", "1"]).start();
    criu.wait_until_holding();
    trees().for_each(|tree| fs::write(tree.unwrap().path().join("stray"), "").unwrap());
    criu.hold(false);
    let restored = restore.finish();
    restored.ok();
    assert!(
        restored.stderr.starts_with("warning: not as at the cut: /stray: is new"),
        "{}",
        restored.stderr
    );
    assert_eq!(counters(&sandbox, &["restores_inexact"]), json!([1]));
}
