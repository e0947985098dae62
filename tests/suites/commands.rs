//! Commands, jobs, sessions, terminals and file transfer.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt};

use rustix::process::Signal;
use serde_json::json;
use turnpoint_tests::{Daemon, Run, Sandbox, sandbox, scratch, suite, test_root, wait_until};

suite![
    streams_and_the_exit_code_pass_through,
    large_input_and_output_arrive_whole,
    output_arrives_while_the_command_runs,
    arguments_stay_text,
    directory_environment_and_user_are_honoured,
    a_command_that_cannot_start_says_why,
    exec_returns_although_a_child_holds_its_output,
    a_timeout_ends_the_whole_process_group,
    a_signal_to_exec_reaches_the_command,
    a_jobs_output_can_be_read_later,
    a_session_carries_over_without_a_process,
    a_session_runs_nothing_in_place_of_a_lost_directory,
    a_terminal_is_a_terminal,
    files_go_in_and_out_whole,
    no_link_leads_a_transfer_out_of_the_sandbox,
    init_works_in_a_tree_with_no_programs,
    each_command_is_journalled_with_its_result,
];

fn noise(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index.wrapping_mul(2_654_435_761) >> 13) as u8).collect()
}

fn streams_and_the_exit_code_pass_through() {
    let sandbox = sandbox();
    let ran = sandbox.shell("cat; echo err >&2; exit 7").start_with(b"in\0\xff").finish();
    assert_eq!((ran.code, &ran.stdout[..], &*ran.stderr), (Some(7), &b"in\0\xff"[..], "err\n"));
    assert_eq!(sandbox.shell("kill -SEGV $$").run().code, Some(139));
}

fn large_input_and_output_arrive_whole() {
    let (sandbox, data) = (sandbox(), noise(24 << 20));
    let ran = sandbox.shell("cat").start_with(&data).finish();
    assert!(
        ran.code == Some(0) && ran.stdout == data,
        "{:?}, {} bytes",
        ran.code,
        ran.stdout.len()
    );
    assert_eq!(sandbox.shell("head -c 1 | wc -c").start_with(&data).finish().ok(), "1");
}

fn output_arrives_while_the_command_runs() {
    let sandbox = sandbox();
    let command = sandbox.shell("mkfifo /go; echo first; cat /go").start();
    command.wait_for_output("first");
    sandbox.sh("echo second >/go");
    assert_eq!(command.finish().ok(), "first\nsecond");
}

fn arguments_stay_text() {
    let sandbox = sandbox();
    let words: [&[u8]; 4] = [b"$(echo no); `id` *", b"", b"a'b\"c\nd\\", b"\xff\xfe"];
    for options in [&["--"][..], &["--session", "s", "--"]] {
        let mut command = sandbox.command("exec", options);
        let ran = command.args(["printf", "%s|"]).args(words.map(OsStr::from_bytes)).run();
        assert_eq!(ran.stdout, [words.join(&b'|'), b"|".into()].concat(), "{options:?}");
    }
}

fn directory_environment_and_user_are_honoured() {
    let sandbox = sandbox();
    let script = "echo $PWD $GREETING $(id -un):$(id -gn) $HOME >/dev/stdout";
    let options = ["-w", "/tmp", "-e", "GREETING=a=b", "-u", "www-data", "--", "sh", "-c", script];
    assert_eq!(sandbox.cli("exec", &options).ok(), "/tmp a=b www-data:www-data /var/www");
    assert_eq!(sandbox.sh("echo $PWD $(id -u) ${TURNPOINT_STATE_DIR-unset}"), "/ 0 unset");
}

fn a_command_that_cannot_start_says_why() {
    let sandbox = sandbox();
    for (arguments, code, words) in [
        (&["nonesuch"][..], 127, "nonesuch"),
        (&["/etc/passwd"], 126, "Permission denied"),
        (&["-w", "/nowhere", "true"], 126, "/nowhere"),
        (&["-u", "nobody-at-all", "true"], 126, "nobody-at-all"),
    ] {
        let ran = sandbox.cli("exec", arguments);
        ran.refused(words);
        assert_eq!(ran.code, Some(code));
    }
}

fn exec_returns_although_a_child_holds_its_output() {
    let sandbox = sandbox();
    assert_eq!(sandbox.sh("sleep 9999 & echo done"), "done");
    wait_until("the child is alive", || sandbox.sh("pgrep -cx sleep || true") == "1");
}

fn a_timeout_ends_the_whole_process_group() {
    let sandbox = sandbox();
    let ran = sandbox.cli(
        "exec",
        &["--timeout", "500ms", "--", "sh", "-c", "trap '' TERM; sleep 9999 & sleep 9999"],
    );
    assert_eq!(ran.code, Some(124));
    wait_until("both are gone", || sandbox.sh("pgrep -cx sleep || true") == "0");
}

fn a_signal_to_exec_reaches_the_command() {
    let sandbox = sandbox();
    let command = sandbox
        .shell("trap 'exit 9' TERM; echo ready; while :; do sleep 0.05 || true; done")
        .start();
    command.wait_for_output("ready");
    command.signal(Signal::TERM);
    assert_eq!(command.finish().code, Some(9));
}

fn a_jobs_output_can_be_read_later() {
    let sandbox = sandbox();
    sandbox.sh("mkfifo /go");
    let job = sandbox.cli("exec", &["-d", "--", "sh", "-c", "echo one; cat /go; exit 3"]).ok();
    wait_until("it has printed", || sandbox.cli("attach", &[&job]).ok() == "one");
    assert_eq!(sandbox.cli("jobs", &["--json"]).json()[0]["exit"], json!(null));
    sandbox.sh("echo two >/go");
    let rest = sandbox.cli("attach", &[&job, "--follow", "--offset", "4"]);
    assert_eq!((rest.code, &rest.stdout[..]), (Some(3), &b"two\n"[..]));
    sandbox.cli("attach", &["999"]).refused("no command 999");
    sandbox.cli("signal", &["999"]).refused("no command 999");
}

fn a_session_carries_over_without_a_process() {
    let sandbox = sandbox();
    let run = |session: &str, script: &str| {
        sandbox.cli("exec", &["--session", session, "--", script]).ok()
    };
    run("a", "cd /etc; plain='x y'; export shared=z; greet() { echo \"hi $1\"; }");
    assert_eq!(sandbox.verdict(), "none");
    run("a", "cd /; plain=unsaved");
    sandbox.crash_and_restore();
    assert_eq!(run("a", "greet \"$plain\"; pwd; sh -c 'echo $shared$plain'"), "hi x y\n/etc\nz");
    assert_eq!(run("b", "echo $PWD$plain"), "/");
}

fn a_session_runs_nothing_in_place_of_a_lost_directory() {
    for shell in ["true", "rm /bin/bash"] {
        let sandbox = sandbox();
        let run = |script: &str| sandbox.cli("exec", &["--session", "s", "--", script]);
        sandbox.sh(shell);
        run("mkdir /d; cd /d; x=kept; rmdir /d").ok();
        run("touch here").refused("cannot enter /d");
        assert_eq!(run("test ! -e here && echo $PWD $x").ok(), "/ kept");
    }
}

fn a_terminal_is_a_terminal() {
    let sandbox = sandbox();
    let script = "test -t 0 -a -t 1 -a -t 2; read line </dev/tty; echo \"$(tty) got $line\"";
    let ran =
        sandbox.command("exec", &["-t", "--", "sh", "-ec", script]).start_with(b"typed\n").finish();
    assert!(ran.ok().ends_with("/dev/pts/0 got typed"), "{ran:?}");
}

fn files_go_in_and_out_whole() {
    let (sandbox, data) = (sandbox(), noise(9 << 20));
    sandbox
        .command("upload", &["-", "/new/dir/a b", "--mode", "750"])
        .start_with(&data)
        .finish()
        .ok();
    assert_eq!(sandbox.sh("stat -c '%s %a %U' /new/dir/*"), format!("{} 750 root", data.len()));
    assert!(sandbox.cli("download", &["/new/dir/a b"]).stdout == data);
    sandbox.cli("upload", &["-", "/new/dir/a b"]).ok();
    assert_eq!(sandbox.sh("stat -c '%s %a' /new/dir/*"), "0 750");
    sandbox.cli("download", &["/nonesuch"]).refused("No such file");
    sandbox.cli("download", &["/dev/zero"]).refused("not a regular file");
    sandbox
        .command("upload", &["-", "/etc"])
        .start_with(&data)
        .finish()
        .refused("not a regular file");
}

fn no_link_leads_a_transfer_out_of_the_sandbox() {
    let (sandbox, host) = (sandbox(), scratch());
    let (folder, secret) = (host.path().display(), host.path().join("secret"));
    fs::write(&secret, "the host's").unwrap();
    sandbox.sh(&format!("ln -s {folder}/secret /absolute; ln -s ../../../../../../../..{folder}/secret /relative; ln -s /proc/1/root/../..{folder}/secret /magic"));
    for link in ["/absolute", "/relative", "/magic"] {
        let ran = sandbox.cli("download", &[link]);
        assert!(ran.code != Some(0) && ran.stdout.is_empty(), "{ran:?}");
    }
    for link in ["/magic", "/relative", "/absolute"] {
        sandbox.command("upload", &["-", link]).start_with(b"the sandbox's").finish();
    }
    assert_eq!(fs::read_to_string(&secret).unwrap(), "the host's");
    assert_eq!(sandbox.sh(&format!("cat {folder}/secret")), "the sandbox's");
}

fn init_works_in_a_tree_with_no_programs() {
    let root = scratch();
    fs::write(root.path().join("only"), "a file").unwrap();
    let sandbox = Sandbox::create(&Daemon::shared(), root.path(), &[]);
    sandbox.command("upload", &["-", "/second"]).start_with(b"another").finish().ok();
    assert_eq!(sandbox.verdict(), "filesystem");
    sandbox.crash_and_restore();
    assert_eq!(
        ["/only", "/second"].map(|path| sandbox.cli("download", &[path]).ok()),
        ["a file", "another"]
    );
}

fn each_command_is_journalled_with_its_result() {
    let sandbox = Sandbox::create(&Daemon::shared(), &test_root(), &["--manual-recovery"]);
    sandbox.shell("echo four; exit 4").run();
    sandbox.command("upload", &["-", "/file"]).start_with(b"abc").finish().ok();
    sandbox.cli("exec", &["-d", "sleep", "9999"]).ok();
    sandbox.cli("kill", &[]).ok();
    let expected = [
        "created",
        "command_started",
        "command_ended",
        "command_started",
        "command_ended",
        "command_started",
        "crashed",
        "command_lost",
    ];
    assert_eq!(sandbox.events(), expected);
    let details: Vec<_> =
        sandbox.journal().into_iter().map(|entry| entry["detail"].clone()).collect();
    assert_eq!(details[1]["action"]["exec"]["argv"], json!(["sh", "-ec", "echo four; exit 4"]));
    assert_eq!([&details[2]["result"]["code"], &details[2]["result"]["output_bytes"]], [4, 5]);
    assert_eq!(
        (&details[3]["action"]["upload"]["path"], &details[4]["result"]["input_bytes"]),
        (&json!("/file"), &json!(3))
    );
}
