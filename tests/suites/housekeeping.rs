//! Labels, a filtered `ls`, and expiry.

use serde_json::json;
use turnpoint_tests::{Daemon, Sandbox, suite, tiny_root, wait_until};

suite![ls_filters_by_label_and_state, a_sandbox_expires_with_or_without_a_daemon];

fn ls_filters_by_label_and_state() {
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let create = |options: &[&str]| Sandbox::create(&daemon, root.path(), options);
    let ml = create(&["--label", "team=ml", "--label", "note=a=b, 'é' %", "--manual-recovery"]);
    let (web, bare) = (create(&["-l", "team=web", "-l", "scratch"]), create(&[]));
    let fork = ml.fork(&[]);
    ml.cli("kill", &[]).ok();
    daemon.restart();
    for (filter, expected) in [
        (&[][..], &[&ml, &web, &bare, &fork][..]),
        (&["--label", "team"], &[&ml, &web, &fork]),
        (&["--label", "team=web"], &[&web]),
        (&["--label", "note=a=b, 'é' %"], &[&ml, &fork]),
        (&["--label", "team=ml", "--label", "scratch"], &[]),
        (&["--label", "team="], &[]),
        (&["--label", "team=ml", "--state", "running"], &[&fork]),
        (&["--state", "crashed"], &[&ml]),
    ] {
        let mut names = Vec::from_iter(expected.iter().map(|sandbox| &*sandbox.name));
        names.sort_unstable();
        assert_eq!(
            daemon.cli(&[&["ls", "--quiet"], filter].concat()).ok(),
            names.join("\n"),
            "{filter:?}"
        );
    }
    assert_eq!(web.listed()["labels"], json!({"team": "web", "scratch": ""}));

    let refused =
        |option, value| Sandbox::reserve(&daemon).cli("create", &["--rootfs", "/", option, value]);
    refused("--label", "a b=c").refused("is not a label's key");
    refused("--label", "a=\x1b[2J").refused("no control character");
    refused("--expire", "0").refused("must expire after");
    daemon.cli(&["ls", "--label", "=x"]).refused("is not a label's key");
}

fn a_sandbox_expires_with_or_without_a_daemon() {
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let lasting = Sandbox::create(&daemon, root.path(), &["--expire", "7d"]);
    let (listed, footprint) = (lasting.listed(), daemon.footprint());
    assert_eq!(
        listed["expires_unix_ms"],
        listed["created_unix_ms"].as_u64().unwrap() + 7 * 86_400_000
    );
    for restarts in [false, true] {
        let brief = Sandbox::create(&daemon, root.path(), &["--expire", "1s"]);
        if restarts {
            daemon.restart();
        }
        wait_until("it has gone", || brief.listed().is_null() && daemon.footprint() == footprint);
    }
    lasting.sh("true");
}
