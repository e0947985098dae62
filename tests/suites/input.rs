//! Bad input gets one clear error, and leaves nothing half made.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use turnpoint_tests::{Daemon, Run, Sandbox, scratch, setting, suite, tiny_root};

suite![
    unknown_and_hostile_names,
    bad_root_trees_and_limits,
    broken_traces,
    no_root,
    an_old_or_missing_criu,
    a_full_pool,
    a_full_disk,
];

const NOTHING: [PathBuf; 0] = [];

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn unknown_and_hostile_names() {
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let verbs: [&[&str]; 8] = [
        &["exec", "true"],
        &["turn"],
        &["log"],
        &["diff", "1"],
        &["kill"],
        &["restore"],
        &["fork", "new"],
        &["rm"],
    ];
    for verb in verbs {
        daemon.cli(&[&[verb[0], "ghost"], &verb[1..]].concat()).refused("no sandbox called ghost");
    }
    for name in [
        "",
        "..",
        "../x",
        "a/b",
        "a b",
        "a\nb",
        "\x1b[2J",
        "'; DROP TABLE turns; --",
        "é",
        &"a".repeat(64),
    ] {
        let ran = daemon.cli(&["create", name, "--rootfs", text(root.path())]);
        ran.refused("not a valid name");
        assert!(!ran.stderr.contains('\x1b'));
        daemon.cli(&["rm", name]).refused("not a valid name");
    }
    assert_eq!(daemon.footprint(), NOTHING);

    let sandbox = Sandbox::tiny(&daemon);
    sandbox.cli("create", &["--rootfs", text(root.path())]).refused("already");
    sandbox.cli("exec", &["--session", "../x", "true"]).refused("not a valid name");
    assert_eq!(sandbox.sh("echo unharmed"), "unharmed");
}

fn bad_root_trees_and_limits() {
    let (daemon, files, root) = (Daemon::start(&[]), scratch(), tiny_root());
    let outside = files.path().join("outside");
    fs::create_dir(&outside).unwrap();
    let archive = |name: &str, link: Option<&Path>, entry: &[u8]| {
        let mut builder = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        if let Some(target) = link {
            let mut header = header.clone();
            header.set_entry_type(tar::EntryType::Symlink);
            builder.append_link(&mut header, "link", target).unwrap();
        }
        header.as_old_mut().name[..entry.len()].copy_from_slice(entry);
        header.set_cksum();
        builder.append(&header, &[][..]).unwrap();
        fs::write(files.path().join(name), builder.into_inner().unwrap()).unwrap();
    };
    archive("up.tar", None, b"../../escaped");
    archive("through.tar", Some(&outside), b"link/escaped");
    fs::write(files.path().join("text.tar"), "not an archive").unwrap();

    for (name, words) in [
        ("missing", "missing"),
        ("up.tar", "escaped"),
        ("through.tar", "escaped"),
        ("text.tar", "text.tar"),
        ("outside", "empty"),
    ] {
        daemon.cli(&["create", "box", "--rootfs", text(&files.path().join(name))]).refused(words);
    }
    for (option, value, words) in [
        ("--memory", "1K", "memory limit"),
        ("--pids", "1", "process limit"),
        ("--cpus", "0.001", "CPU limit"),
    ] {
        daemon.cli(&["create", "box", "--rootfs", text(root.path()), option, value]).refused(words);
    }
    assert_eq!((fs::read_dir(&outside).unwrap().count(), daemon.footprint()), (0, vec![]));
    daemon.cli(&["create", "box", "--rootfs", text(root.path())]).ok();
}

fn broken_traces() {
    let (daemon, files, root) = (Daemon::start(&[]), scratch(), tiny_root());
    let trace = files.path().join("trace.json");
    daemon.cli(&["replay", text(&trace), "--rootfs", text(root.path())]).refused("trace.json");
    for content in [
        "",
        r#"{"schema_version": "ATIF-v1.7", "steps": [{"#,
        "[1, 2]",
        r#"{"schema_version": "ATIF-v1.7", "steps": 3}"#,
    ] {
        fs::write(&trace, content).unwrap();
        daemon.cli(&["replay", text(&trace), "--rootfs", text(root.path())]).refused("trace.json");
    }
    assert_eq!(daemon.footprint(), NOTHING);
}

fn no_root() {
    let (daemon, open) = (Daemon::start(&[]), scratch());
    // The built binary may be in a folder that only root can enter.
    fs::set_permissions(open.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let (binary, fresh) = (open.path().join("turnpoint"), open.path().join("state"));
    Command::new("cp").arg(setting("BIN")).arg(&binary).run().ok();
    let as_nobody = |state_dir: &Path, arguments: &[&str]| {
        Command::new(&binary)
            .uid(65_534)
            .gid(65_534)
            .arg("--state-dir")
            .arg(state_dir)
            .args(arguments)
            .run()
    };
    as_nobody(&fresh, &["serve"]).refused("needs root");
    as_nobody(&fresh, &["doctor"]).refused("root");
    as_nobody(&daemon.state_dir, &["purge", "--yes"]).refused("needs root");
    as_nobody(&daemon.state_dir, &["ls"]).refused("only root");
    assert!(!fresh.exists());
}

fn an_old_or_missing_criu() {
    let files = scratch();
    let (criu, state_dir) = (files.path().join("criu"), files.path().join("state"));
    let run = |verb| {
        Command::new(setting("BIN"))
            .args([verb, "--criu", text(&criu), "--state-dir", text(&state_dir)])
            .run()
    };
    run("serve").refused("needs CRIU 4.2.1");
    let script = b"#!/bin/sh\necho 'Version: 3.17.1'\n";
    Command::new("install").arg("/dev/stdin").arg(&criu).start_with(script).finish().ok();
    run("serve").refused("is CRIU 3.17.1");
    let doctor = run("doctor");
    doctor.refused("criu");
    assert!(
        String::from_utf8_lossy(&doctor.stdout).contains("cargo xtask setup")
            && !state_dir.exists()
    );
}

fn a_full_pool() {
    let (daemon, large) = (Daemon::start(&["--pool-max", "256M"]), tiny_root());
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("echo saved >/file");
    sandbox.turn();
    let before = daemon.footprint();
    fs::write(large.path().join("large"), vec![1; 300 << 20]).unwrap();
    daemon.cli(&["create", "large", "--rootfs", text(large.path())]).refused("space");
    assert_eq!(daemon.footprint(), before);

    let filled = sandbox.shell("cat /dev/urandom >/large").run();
    assert!(filled.stderr.contains("No space left"), "{filled:?}");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file; test ! -e /large"), "saved");
}

/// The disk that has the state directory: the catalog and process images, and the pool's image.
fn a_full_disk() {
    struct Disk(tempfile::TempDir);
    impl Drop for Disk {
        fn drop(&mut self) {
            let _ = unmount(self.0.path(), UnmountFlags::DETACH);
        }
    }
    let (disk, root) = (Disk(scratch()), tiny_root());
    mount("tmpfs", disk.0.path(), "tmpfs", MountFlags::empty(), c"size=600m,mode=700").unwrap();
    let (state_dir, filler) = (disk.0.path().join("state"), disk.0.path().join("filler"));
    Command::new(setting("BIN"))
        .args(["serve", "--state-dir", text(&state_dir)])
        .run()
        .refused("space");

    let daemon = Daemon::start_in(Some(&state_dir), &["--pool-size", "256M"]);
    let (sandbox, spare) = (Sandbox::tiny(&daemon), Sandbox::tiny(&daemon));
    sandbox.sh("echo saved >/file; sleep 9999 >/dev/null 2>&1 &");
    let before = daemon.footprint();
    assert!(fs::write(&filler, vec![1; 400 << 20]).is_err());
    sandbox.cli("turn", &["--wait"]).refused("space");
    daemon.cli(&["create", "other", "--rootfs", text(root.path())]).refused("space");
    assert_eq!(daemon.footprint(), before);
    spare.cli("rm", &[]).ok();

    fs::remove_file(&filler).unwrap();
    sandbox.sh("mkfifo /ready /size
        (x=x; while [ ${#x} -lt 9999999 ]; do x=$x$x; done; : >/ready; echo ${#x} >/size) &
        cat /ready");
    assert_eq!(sandbox.verdict(), "full");

    // There is room for the catalog, and not for a copy of the image.
    assert!(fs::write(&filler, vec![1; 400 << 20]).is_err());
    let filler = fs::File::options().write(true).open(filler).unwrap();
    filler.set_len(filler.metadata().unwrap().len() - (8 << 20)).unwrap();
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file /size"), "saved\n16777216");
}
