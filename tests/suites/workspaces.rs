//! The host's files in a sandbox: `--copy`, `cp`, and `--mount`.

use std::{fs, path::Path, process::Command};

use serde_json::json;
use turnpoint_tests::{Daemon, Run, Sandbox, scratch, setting, suite, tiny_root};

suite![
    a_copy_is_checkpointed_and_leaves_the_host_alone,
    cp_carries_a_folder_both_ways,
    a_mount_is_never_rewound_and_its_writes_are_named,
    a_mount_gives_no_more_than_its_owner_has,
    a_survivor_finds_shared_files_as_they_now_are,
    moving_what_a_survivor_holds_in_a_mount_is_saved,
    moving_what_a_survivor_watches_in_a_mount_is_saved,
    a_mount_that_was_moved_needs_consent,
    a_removal_before_the_daemon_started_is_not_hidden,
    what_would_write_to_a_mount_is_not_saved,
    a_restore_that_a_mount_no_longer_fits_is_refused,
    a_bad_copy_or_mount_is_refused,
];

const PROJECT: &str = "mkdir -p src/empty; echo one >src/a; echo two >'src/b c'; chmod 750 src/a
    ln -s a src/link; mkfifo pipe; head -c 3000000 /dev/urandom >big; touch -d 2001-01-01 big; chown -R 1234:1234 .";
const LISTING: &str = "find . ! -type p ! -name . -printf '%p %y %m %l\n' -type f -printf '%p %Ts ' -exec cksum {} ';' | LC_ALL=C sort";

fn on_host(folder: &Path, script: &str) -> String {
    Command::new("sh").args(["-ec", script]).current_dir(folder).run().ok()
}

fn project() -> tempfile::TempDir {
    let folder = scratch();
    on_host(folder.path(), PROJECT);
    folder
}

fn with(option: &str, folder: &tempfile::TempDir, rest: &str) -> Sandbox {
    let value = format!("{}{rest}", folder.path().display());
    Sandbox::create(&Daemon::shared(), &setting("IMAGE_ROOTFS"), &[option, &value])
}

fn a_copy_is_checkpointed_and_leaves_the_host_alone() {
    let folder = project();
    let (sandbox, before) =
        (with("--copy", &folder, ":/lib/deep/work"), on_host(folder.path(), LISTING));
    let inside = || sandbox.sh(&format!("cd /usr/lib/deep/work; {LISTING}"));
    assert_eq!(
        (inside(), sandbox.sh("stat -c %u /lib/deep/work/big")),
        (before.clone(), "0".into())
    );
    sandbox.sh("rm -r /lib/deep/work/src");
    assert_eq!(sandbox.verdict(), "filesystem");
    sandbox.cli("restore", &["--to", "0"]).ok();
    assert_eq!([inside(), on_host(folder.path(), LISTING)], [&*before; 2]);

    assert_eq!(
        with("--copy", &folder, "/src/a:/tmp").sh("cat /tmp/a; stat -c %a /tmp"),
        "one\n1777"
    );
    assert_eq!(
        with("--copy", &folder, "/src/a:/etc/motd")
            .sh("cat /etc/motd; ls /lib/deep 2>/dev/null || :"),
        "one"
    );

    on_host(
        folder.path(),
        "mkdir -p over/bin over/tmp; echo tool >over/bin/tool; echo >over/tmp/x",
    );
    assert_eq!(with("--copy", &folder, "/over:/").sh("cat /usr/bin/tool; stat -c %a /tmp; getent hosts $(cat /proc/sys/kernel/hostname) >/dev/null"), "tool\n1777");
}

fn cp_carries_a_folder_both_ways() {
    let (folder, back) = (project(), scratch());
    let sandbox = Sandbox::create(&Daemon::shared(), &setting("IMAGE_ROOTFS"), &[]);
    let cp = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|it| {
            it.replace("BOX", &sandbox.name).replace("HOST", folder.path().to_str().unwrap())
        });
        sandbox.daemon.command(&["cp", &from, &to]).current_dir(&back).run()
    };
    let listing = on_host(folder.path(), LISTING);
    cp("HOST", "BOX:/new/work").ok();
    assert_eq!(sandbox.sh(&format!("cd /new/work; {LISTING}")), listing);
    assert_eq!(sandbox.verdict(), "filesystem");
    cp("BOX:/new/work", ".").ok();
    assert_eq!(on_host(&back.path().join("work"), LISTING), listing);
    assert_eq!(sandbox.verdict(), "none");

    cp("HOST/src/.", "BOX:/tmp").ok();
    sandbox.sh("chmod 6755 /tmp/a");
    cp("BOX:/tmp/link", "renamed").ok();
    assert_eq!(on_host(back.path(), "cat renamed; stat -c %a renamed"), "one\n755");
    cp("BOX:/missing", "nothing/here").refused("No such file");
    cp("HOST/missing", "BOX:/tmp").refused("cannot read");
    cp("HOST/src", "BOX:/etc/passwd").refused("is not a folder");
    cp("HOST/src", "BOX:tmp").refused("must be an absolute path");
    for name in ["pipe", "src/link"] {
        cp("BOX:/etc/passwd", &format!("HOST/{name}")).refused("it would replace a symlink");
    }
    cp("a", "b").refused("must be SANDBOX:PATH");

    // One copy leaves a symlink, and the next would write through it.
    sandbox.sh(&format!("mkdir /trap; ln -s {} /trap/door", folder.path().display()));
    cp("BOX:/trap", ".").ok();
    sandbox.sh("rm /trap/door; mkdir /trap/door; echo evil >/trap/door/big");
    cp("BOX:/trap", ".").refused("is not a folder");
    assert_eq!(
        [on_host(folder.path(), LISTING), on_host(back.path(), "ls")],
        [&*listing, "renamed\ntrap\nwork"]
    );
}

fn a_mount_is_never_rewound_and_its_writes_are_named() {
    let folder = project();
    let sandbox = with("--mount", &folder, ":/work");
    sandbox.sh("cd /work; echo early >early; echo brief >brief; sleep 0.1");
    assert_eq!(sandbox.verdict(), "none");
    sandbox.sh(
        "cd /work; echo more >>src/a; rm brief; mkdir made; echo late >made/late; echo lost >/lost",
    );
    sandbox.cli("kill", &[]).ok();
    sandbox.shell("true").run().refused("but not the writes to /work/brief and more");
    let named = sandbox.cli("restore", &["--json"]).json()["not_undone"].clone();
    let changes =
        [("removed", "brief"), ("added", "made"), ("added", "made/late"), ("modified", "src/a")];
    assert_eq!(
        named,
        json!(changes.map(|(kind, name)| json!({"kind": kind, "path": format!("/work/{name}")})))
    );
    assert_eq!(sandbox.sh("test ! -e /lost; cat /work/src/a /work/made/late"), "one\nmore\nlate");

    assert!(
        sandbox
            .cli("restore", &["--to", "0"])
            .ok()
            .contains("not undone, in a mount: added /work/early")
    );
    on_host(folder.path(), "echo host >from-host");
    assert_eq!(sandbox.fork(&[]).sh("cat /work/from-host"), "host");
    let before = on_host(folder.path(), LISTING);
    drop(sandbox);
    assert_eq!(on_host(folder.path(), LISTING), before);
}

fn a_mount_gives_no_more_than_its_owner_has() {
    let folder = project();
    on_host(folder.path(), "echo secret >roots; chmod 600 roots; chmod 777 .");
    let (writable, read_only) =
        (with("--mount", &folder, ":/work"), with("--mount", &folder, ":/work:ro"));
    for _ in 0..2 {
        writable.sh("cd /work; test $(stat -c %u big) = 0; touch mine; ! cat roots");
        writable.cli("exec", &["-u", "7:7", "--", "touch", "/work/sevens"]).ok();
        assert_eq!(
            on_host(folder.path(), "stat -c %u:%g mine; test $(stat -c %u sevens) -gt 1000000"),
            "1234:1234"
        );
        assert!(read_only.shell("touch /work/no").run().stderr.contains("Read-only"));
        assert!(read_only.sh("grep ' /work ' /proc/mounts").contains(" ro,nosuid,nodev"));
        for sandbox in [&writable, &read_only] {
            sandbox.sh("setsid -f sleep infinity >/dev/null 2>&1");
            sandbox.turn();
            sandbox.crash_and_restore();
        }
    }
}

fn a_survivor_finds_shared_files_as_they_now_are() {
    let folder = project();
    let sandbox = with("--mount", &folder, ":/work");
    sandbox.keep();
    sandbox.ask(
        "os.chdir('/work/src'); a = open('a', buffering=1); log = open('log', 'a', buffering=1); log.write('1')
big = open('/work/big', 'r+b'); view = mmap.mmap(big.fileno(), 4); view[:] = b'then'; fcntl.flock(big, fcntl.LOCK_EX)
watch = ctypes.CDLL(None).inotify_init(); ctypes.CDLL(None).inotify_add_watch(watch, b'/work/src/empty', 0x100)",
    );
    assert_eq!(sandbox.turn()["files_only"], false);
    on_host(folder.path(), "echo longer >src/a; chmod 600 src/a; printf now! 1<>big");
    let before = on_host(folder.path(), LISTING);
    sandbox.crash_and_restore();
    assert_eq!(on_host(folder.path(), LISTING), before);
    on_host(folder.path(), "touch src/empty/seen; ! flock -n big true");
    assert_eq!(
        sandbox.ask("print(a.read().strip(), view[:], os.getcwd(), b'seen' in os.read(watch, 99))"),
        "longer b'now!' /work/src True"
    );
}

fn moving_what_a_survivor_holds_in_a_mount_is_saved() {
    let folder = project();
    let sandbox = with("--mount", &folder, ":/above/work");
    sandbox.keep();
    sandbox.ask("a = open('/above/work/src/a'); os.chdir('/above/work/src/empty')");
    sandbox.turn();
    sandbox.sh("cat /above/work/src/a");
    assert_eq!(sandbox.verdict(), "none");
    for script in ["mv src/a src/rotated", "mv src/empty src/other", "mv src moved"] {
        sandbox.sh(&format!("cd /above/work; {script}"));
        assert_eq!(sandbox.verdict(), "process", "{script}");
        sandbox.cli("verify", &[]).ok();
        sandbox.crash_and_restore();
    }
    assert_eq!(
        sandbox.ask("print(a.read().strip(), os.getcwd()); a.close(); os.chdir('/')"),
        "one /above/work/moved/other"
    );
    sandbox.turn();
    sandbox.sh("mv /above /aside");
    assert!(sandbox.turn()["reason"].as_str().unwrap().contains("was moved with its parent"));
    sandbox.cli("restore", &["--files-only"]).ok();
    assert_eq!(sandbox.sh("cat /above/work/moved/rotated"), "one");
}

fn moving_what_a_survivor_watches_in_a_mount_is_saved() {
    let folder = project();
    let sandbox = with("--mount", &folder, ":/work");
    sandbox.keep();
    sandbox.ask("watch = ctypes.CDLL(None).inotify_init(); ctypes.CDLL(None).inotify_add_watch(watch, b'/work/src/empty', 0x100)");
    sandbox.turn();
    sandbox.sh("cd /work; mv src moved; mkdir -p src/empty");
    assert_eq!(sandbox.verdict(), "process");
    sandbox.crash_and_restore();
    on_host(folder.path(), "touch src/empty/wrong moved/empty/right");
    assert_eq!(sandbox.ask("print(os.read(watch, 99)[16:21])"), "b'right'");
}

fn a_mount_that_was_moved_needs_consent() {
    let (folder, other) = (project(), scratch());
    let [one, two] = [(&folder, "a"), (&other, "b")]
        .map(|(it, at)| format!("{}:/{at}/work", it.path().display()));
    let sandbox = Sandbox::create(
        &Daemon::shared(),
        &setting("IMAGE_ROOTFS"),
        &["--mount", &one, "--mount", &two],
    );
    for (script, kept) in [
        ("mv /a /c", "test -d /c/work"),
        ("mv /a /c; mv /b /a; mv /c /b", "true"),
        ("mv /a /c; echo >/a", "test -f /a.aside-1"),
        ("mv /a /c; mkdir -p /d/work; echo >/d/work/mine; ln -s /d /a", "test -f /d/work/mine"),
    ] {
        sandbox.sh(script);
        let turn = sandbox.turn();
        assert_eq!(turn["files_only"], true, "{script}");
        let number = turn["turn"].to_string();
        sandbox.cli("restore", &["--to", &number]).refused("was moved with its parent");
        sandbox.cli("restore", &["--to", &number, "--files-only"]).ok();
        assert_eq!(sandbox.sh(&format!("{kept} && cat /a/work/src/a")), "one", "{script}");
        sandbox.cli("restore", &["--to", "0"]).ok();
    }
}

fn a_removal_before_the_daemon_started_is_not_hidden() {
    let (daemon, folder) = (Daemon::start(&[]), project());
    let mount = format!("{}:/work", folder.path().display());
    let sandbox = Sandbox::create(&daemon, tiny_root().path(), &["--mount", &mount]);
    on_host(folder.path(), "sleep 0.1");
    sandbox.turn();
    on_host(folder.path(), "rm big; echo >new");
    daemon.stop(rustix::process::Signal::KILL);
    daemon.restart();
    let named = sandbox.crash_and_restore()["not_undone"].clone();
    assert_eq!(
        named,
        json!([{"kind": "modified", "path": "/work/"}, {"kind": "added", "path": "/work/new"}])
    );
}

fn what_would_write_to_a_mount_is_not_saved() {
    for (holding, script, words) in [
        ("a = open('/work/src/a')", "rm /work/src/a", "gone from its shared folder"),
        ("a = open('/work/src/a')", "cd /work/src; ln a twin; rm a", "gone from its shared folder"),
        (
            "a = socket.socket(socket.AF_UNIX); a.bind('/work/socket')",
            "true",
            "a Unix socket in a shared folder",
        ),
    ] {
        let folder = project();
        let sandbox = with("--mount", &folder, ":/work");
        sandbox.keep();
        sandbox.ask(holding);
        sandbox.turn();
        sandbox.sh(script);
        let (before, turn) = (on_host(folder.path(), LISTING), sandbox.turn());
        assert!(
            turn["files_only"] == true && turn["reason"].as_str().unwrap().contains(words),
            "{turn}"
        );
        sandbox.cli("restore", &["--files-only"]).ok();
        assert_eq!(on_host(folder.path(), LISTING), before);
    }
}

fn a_restore_that_a_mount_no_longer_fits_is_refused() {
    let folder = project();
    let sandbox = with("--mount", &folder, ":/work");
    sandbox.sh("cd /work; cp /bin/sleep tool; setsid -f ./tool infinity <src/a >/dev/null 2>&1; until grep -qs tool /proc/*/comm; do :; done");
    sandbox.turn();
    let restore = || sandbox.cli("restore", &["--to", "1"]);
    for (change, words, repair) in [
        ("mv src/a src/z", "/work/src/a, in a shared folder, which is gone", "mv src/z src/a"),
        (
            "mv tool old; cp old tool",
            "/work/tool, in a shared folder, which has changed",
            "mv old tool",
        ),
    ] {
        on_host(folder.path(), change);
        restore().refused(words);
        on_host(folder.path(), repair);
        restore().ok();
    }
    sandbox.keep();
    sandbox.ask("big = open('/work/big', 'r+'); fcntl.lockf(big, fcntl.LOCK_EX)");
    sandbox.turn();
    sandbox.cli("restore", &[]).refused("is locked by another process");
    sandbox.crash_and_restore();

    let inner = with("--mount", &folder, "/src:/work");
    on_host(folder.path(), "mv src real; ln -s /etc src");
    inner.cli("restore", &[]).refused("cannot share the folder");
}

fn a_bad_copy_or_mount_is_refused() {
    let (daemon, root, folder) = (Daemon::start(&[]), tiny_root(), project());
    let (host, state) = (folder.path().to_str().unwrap(), daemon.state_dir.to_str().unwrap());
    std::os::unix::fs::symlink("/proc", root.path().join("door")).unwrap();
    fs::write(root.path().join("file"), "").unwrap();
    for (options, words) in [
        ("--copy HOST/none:/a", "cannot copy"),
        ("--copy HOST/pipe:/a", "neither a folder nor a regular file"),
        ("--copy STATE/..:/a", "state directory"),
        ("--copy HOST:/file", "cannot be a folder"),
        ("--mount HOST/none:/a", "No such file"),
        ("--mount HOST/big:/a", "it is not a folder"),
        ("--mount STATE/images:/a", "overlaps the state directory"),
        ("--mount /:/a", "overlaps the state directory"),
        ("--mount HOST:/", "choose a path below /"),
        ("--mount HOST:/door/a", "/proc is the sandbox's own"),
        ("--mount HOST:/a --mount HOST:/a/b", "inside another mount"),
        ("--mount HOST:/a --copy HOST:/a/b", "would hide"),
    ] {
        let options = options.replace("HOST", host).replace("STATE", state);
        let sandbox = Sandbox::reserve(&daemon);
        sandbox
            .command("create", &Vec::from_iter(options.split(' ')))
            .arg("--rootfs")
            .arg(root.path())
            .run()
            .refused(words);
        assert_eq!(daemon.footprint(), [] as [&Path; 0], "{options}");
    }
}
