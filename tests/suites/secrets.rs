//! A command's secrets reach it, and nothing that is stored.

use turnpoint_tests::{Daemon, Run, Sandbox, setting, suite, tiny_root, wait_until};

suite![
    a_planted_secret_is_found_nowhere,
    no_quoting_hides_a_copy_in_a_session,
    a_restore_revives_no_old_value,
    only_a_live_process_keeps_one,
    a_secret_that_cannot_be_kept_safe_is_refused,
];

/// Long enough to fill every vector register, and found by any part of it.
const MARK: &str = "hunter2X";

fn secret() -> String {
    format!("{} \"$x' \n{}", MARK.repeat(200), MARK.repeat(200))
}

fn with_secret(sandbox: &Sandbox, options: &[&str], script: &str) -> std::process::Command {
    let mut exec = sandbox
        .command("exec", &[options, &["--secret", "TOKEN", "--", "sh", "-c", script]].concat());
    exec.env("TOKEN", secret());
    exec
}

fn a_planted_secret_is_found_nowhere() {
    let debugging = ["env".into(), "TURNPOINT_LOG=trace".into()];
    let daemon = Daemon::start_through(&debugging, &["--pool-size", "1G", "--audit", "1"]);
    // One tree has bash for its sessions, and the other has only sh.
    for root in [&setting("IMAGE_ROOTFS"), tiny_root().path()] {
        let sandbox = Sandbox::create(&daemon, root, &[]);
        // With a survivor, init's memory and registers are saved too.
        sandbox.sh("sleep infinity >/dev/null 2>&1 &");
        let save = || {
            sandbox.sh("sleep infinity >/dev/null 2>&1 &");
            assert_eq!(sandbox.verdict(), "process");
        };
        let print = "printf %s \"$TOKEN\"";
        for options in [&["--request-id", "one"][..], &["--session", "s"], &["-t"]] {
            assert!(with_secret(&sandbox, options, print).run().ok().starts_with(MARK));
            save();
        }
        let job = with_secret(&sandbox, &["-d"], print).run().ok();
        assert_eq!(sandbox.cli("attach", &[&job]).ok(), secret());
        let copied =
            with_secret(&sandbox, &["--session", "s"], "export COPY=\"Bearer $TOKEN\"").run();
        assert!(
            copied.stderr.contains("not saved: it holds a copy of the secret TOKEN"),
            "{copied:?}"
        );
        let mut spelled_out = with_secret(
            &sandbox,
            &["-e", &format!("ALSO={}", secret())],
            "test \"$0\" = \"$TOKEN\"",
        );
        spelled_out.arg(secret()).run().ok();
        save();

        // Here nothing passes through init between the secret and the dump.
        let job = sandbox.cli("exec", &["-d", "--", "sleep", "infinity"]).ok();
        with_secret(&sandbox, &[], print).run().ok();
        assert_eq!(sandbox.verdict(), "process");
        sandbox.crash_and_restore();
        sandbox.cli("signal", &[&job, "KILL"]).ok();
        assert!(
            sandbox
                .journal()
                .iter()
                .any(|entry| entry.to_string().contains(r#""secrets":["TOKEN"]"#))
        );
        daemon.assert_nowhere(MARK);
    }
}

fn no_quoting_hides_a_copy_in_a_session() {
    for root in [&setting("IMAGE_ROOTFS"), tiny_root().path()] {
        let sandbox = Sandbox::create(&Daemon::shared(), root, &[]);
        for value in ["p4$$w0rd!x", "it's`a\"b", "a\\nb\\c d", "pä\tß\n\x1b$ö"] {
            let secret = format!("P={value}");
            let copied = sandbox
                .cli("exec", &["--session", "s", "--secret", &secret, "--", "export COPY=\"$P\""]);
            assert!(copied.stderr.contains("a copy of the secret P"), "{value:?}: {copied:?}");
        }
    }
}

fn a_restore_revives_no_old_value() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let run = |options: &[&str]| {
        sandbox
            .cli(
                "exec",
                &[options, &["--session", "s", "--", "echo $PWD $TOKEN; cd /tmp"]].concat(),
            )
            .ok()
    };
    assert_eq!(run(&["--secret", "TOKEN=old"]), "/ old");
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!([run(&[]), run(&["--secret", "TOKEN=new"]), run(&[])], ["/tmp", "/tmp new", "/tmp"]);
    assert_eq!(sandbox.sh("echo \"[$TOKEN]\""), "[]");
}

/// This also shows that the search can find one.
fn only_a_live_process_keeps_one() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    let job =
        with_secret(&sandbox, &["-d"], "mkfifo /go; echo \"$TOKEN\"; cat /go; echo \"$TOKEN\"")
            .run()
            .ok();
    wait_until("it has printed", || !sandbox.cli("attach", &[&job]).stdout.is_empty());
    sandbox.turn();
    let places = daemon.places_with(MARK);
    assert!(
        !places.is_empty() && places.iter().all(|place| place.starts_with("./images/")),
        "{places:?}"
    );

    sandbox.crash_and_restore();
    sandbox.sh(": >/go");
    assert_eq!(sandbox.cli("attach", &[&job]).ok(), secret());
    sandbox.turn();
    assert_eq!(daemon.places_with(MARK), places);
}

fn a_secret_that_cannot_be_kept_safe_is_refused() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    with_secret(&sandbox, &["-d", "--restartable"], "true").run().refused("cannot have secrets");
    let misplaced = sandbox.cli("exec", &["--secret", "hunter-2=x", "--", "true"]);
    misplaced.refused("a secret's name");
    assert!(!misplaced.stderr.contains("hunter"));
}
