//! What is particular to ZFS. It needs a pool, so `cargo xtask test` runs it in the lab.

use std::{fs, os::fd::AsRawFd, path::PathBuf, process::Command, ptr};

use rustix::process::Signal;
use turnpoint_tests::{Daemon, Ran, Run, Sandbox, scratch, setting, suite, wait_until};

suite![
    a_quiet_turn_syncs_nothing_and_a_write_from_outside_is_still_seen,
    what_is_someone_elses_is_left_alone;
    long:
    a_mapped_store_is_saved_though_the_quota_is_spent,
    restores_leave_no_chain_of_origins,
    a_wrong_dataset_or_helper_is_refused,
    a_btrfs_image_works_on_a_dataset,
    checkpoints_outlast_an_export_of_the_pool,
    a_full_dataset_says_so_and_loses_nothing
];

fn tool(program: &str, arguments: &[&str]) -> String {
    Command::new(program).args(arguments).run().ok()
}

/// A pool to itself, whose history no other test adds to.
struct Pool {
    name: String,
    folder: tempfile::TempDir,
}

impl Pool {
    fn new(name: &str) -> Self {
        let (name, folder) = (format!("turnpoint-{}-{name}", std::process::id()), scratch());
        let disk = folder.path().join("disk");
        fs::File::create(&disk).unwrap().set_len(512 << 20).unwrap();
        tool(
            "zpool",
            &["create", "-o", "cachefile=none", "-m", "none", &name, disk.to_str().unwrap()],
        );
        Self { name, folder }
    }

    fn daemon(&self) -> std::sync::Arc<Daemon> {
        Daemon::start(&["--zfs", &self.name])
    }

    /// Each transaction group that has been synced, and how many seconds it was open.
    fn groups(&self) -> Vec<(u64, f64)> {
        let table = fs::read_to_string(format!("/proc/spl/kstat/zfs/{}/txgs", self.name)).unwrap();
        let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
        let synced = rows.filter(|row| row.get(2) == Some(&"C"));
        synced.map(|row| (row[0].parse().unwrap(), row[8].parse::<f64>().unwrap() / 1e9)).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        Command::new("zpool").args(["destroy", "-f", &self.name]).run();
    }
}

fn tree(sandbox: &Sandbox) -> PathBuf {
    let mut trees = fs::read_dir(sandbox.daemon.state_dir.join("pool/trees")).unwrap();
    trees.next().unwrap().unwrap().path().join("root")
}

fn a_quiet_turn_syncs_nothing_and_a_write_from_outside_is_still_seen() {
    let pool = Pool::new("quiet");
    let sandbox = Sandbox::tiny(&pool.daemon());
    sandbox.sh("echo old >/file; test ! -e /.zfs");
    sandbox.turn();
    sandbox.crash_and_restore();
    // Only a group that somebody waits for is closed before ZFS's own timer runs out.
    let timer = fs::read_to_string("/sys/module/zfs/parameters/zfs_txg_timeout").unwrap();
    let timer: f64 = timer.trim().parse().unwrap();
    wait_until("the collector rests", || pool.groups().last().unwrap().1 > timer / 2.0);
    let last = pool.groups().last().unwrap().0;
    for _ in 0..3 {
        sandbox.sh("cat /file; ls /bin");
        assert_eq!(sandbox.turn()["rule"], "nothing-changed");
    }
    let hurried =
        pool.groups().into_iter().filter(|&(group, open)| group > last && open < timer / 2.0);
    assert_eq!(hurried.count(), 0, "{:?}", pool.groups());

    // The probes see only the sandbox's own processes.
    fs::write(tree(&sandbox).join("file"), "new").unwrap();
    assert_eq!(sandbox.verdict(), "filesystem");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "new");
    assert_eq!(sandbox.daemon.cli(&["status", "--json"]).json()["counters"]["missed_by_probes"], 1);
}

fn what_is_someone_elses_is_left_alone() {
    let pool = Pool::new("shared");
    let daemon = pool.daemon();
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("echo 1 >/file");
    sandbox.turn();
    let ours = daemon.datasets();
    let snapshot = ours.iter().find(|name| name.contains("/tree-") && name.contains('@')).unwrap();
    let (tree, _) = snapshot.split_once('@').unwrap();
    let theirs = [
        format!("{}/tree-theirs", ours[0]),
        format!("{}/clone", pool.name),
        format!("{tree}@backup"),
    ];
    tool("zfs", &["create", &theirs[0]]);
    tool("zfs", &["clone", snapshot, &theirs[1]]);
    // Their snapshot must not hide a change that came before it.
    fs::write(self::tree(&sandbox).join("file"), "2").unwrap();
    tool("zfs", &["snapshot", &theirs[2]]);
    daemon.restart();
    assert_eq!(sandbox.verdict(), "filesystem");

    drop(sandbox);
    daemon.stop(Signal::TERM);
    daemon.cli(&["purge", "--yes"]).refused("that it did not make");
    theirs.iter().for_each(|name| drop(tool("zfs", &["destroy", name])));
    daemon.cli(&["purge", "--yes"]).ok();
    assert_eq!(tool("zfs", &["list", "-Hr", "-t", "all", "-o", "name", &pool.name]), pool.name);
}

/// ZFS lets such a store succeed, and then cannot write it out.
fn a_mapped_store_is_saved_though_the_quota_is_spent() {
    let root = turnpoint_tests::tiny_root();
    let sandbox = Sandbox::create(&Daemon::start(&[]), root.path(), &["--disk", "8M"]);
    sandbox.sh("echo old >/file");
    let file =
        fs::File::options().read(true).write(true).open(tree(&sandbox).join("file")).unwrap();
    assert!(sandbox.shell("cat /dev/urandom >/large").run().stderr.contains("quota exceeded"));
    sandbox.turn();
    // SAFETY: the file is longer than what is stored, and nothing else uses the mapping.
    unsafe {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let mapped = libc::mmap(ptr::null_mut(), 3, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_ne!(mapped, libc::MAP_FAILED);
        mapped.cast::<[u8; 3]>().write_volatile(*b"new");
        libc::munmap(mapped, 3);
    }
    drop(file);
    assert_eq!(sandbox.verdict(), "filesystem");
    assert_ne!(sandbox.shell("head -c 4M /dev/urandom >/more").run().code, Some(0));
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "new");
}

fn restores_leave_no_chain_of_origins() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::tiny(&daemon);
    for round in 0..4 {
        sandbox.crash_and_restore();
        sandbox.sh(&format!("head -c 4M /dev/urandom >/large; echo {round} >>/log"));
        sandbox.turn();
    }
    sandbox.cli("gc", &["--max-checkpoints", "1"]).ok();
    let of_trees = || daemon.datasets().iter().filter(|name| name.contains("/tree-")).count();
    wait_until("one tree and one snapshot are left", || of_trees() == 2);
    wait_until("the space is back", || {
        let used = tool("zfs", &["get", "-Hpo", "value", "used", &daemon.datasets()[0]]);
        used.parse::<u64>().unwrap() < 10 << 20
    });
    assert_eq!(sandbox.verdict(), "none");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /log"), "0\n1\n2\n3");
}

fn a_wrong_dataset_or_helper_is_refused() {
    let (folder, pool) = (scratch(), Pool::new("wrong"));
    let serve = |state: &std::path::Path, dataset: &str, helper: Option<&str>| -> Ran {
        let mut serve = Command::new(setting("BIN"));
        serve.arg("serve").arg("--state-dir").arg(state).arg(format!("--zfs={dataset}"));
        serve.envs(helper.map(|path| ("TURNPOINT_ZFS_HELPER", path))).run()
    };
    let (new, missing) = (folder.path().join("new"), format!("{}/missing", pool.name));
    for (dataset, helper, words) in [
        (&*missing, None, "there is no dataset"),
        ("no-such-pool", None, "there is no dataset"),
        ("-o", None, "not the name of a ZFS dataset"),
        ("pool@snapshot", None, "not the name of a ZFS dataset"),
        (&pool.name, Some("/no/such/helper"), "cargo install"),
        (&pool.name, Some("/bin/echo"), "another version"),
    ] {
        serve(&new, dataset, helper).refused(words);
        assert!(!new.exists());
    }

    let daemon = pool.daemon();
    daemon.stop(Signal::TERM);
    serve(&daemon.state_dir, &missing, None).refused("keeps its files under");
    assert!(daemon.cli(&["doctor"]).ok().contains(&format!("files go under {}", pool.name)));
    fs::create_dir(&new).unwrap();
    for name in ["turnpoint.lock", "pool.zfs"] {
        fs::copy(daemon.state_dir.join(name), new.join(name)).unwrap();
    }
    serve(&new, &pool.name, None).refused("belongs to the state directory");
    let mut purge = Command::new(setting("BIN"));
    purge.args(["purge", "--yes", "--state-dir"]).arg(&new).run().refused("belongs to the state");
    fs::rename(new.join("pool.zfs"), new.join("pool.img")).unwrap();
    serve(&new, &pool.name, None).refused("keeps its files on btrfs");
}

/// A host whose root is on ZFS has this, unless it says `--zfs`.
fn a_btrfs_image_works_on_a_dataset() {
    let pool = Pool::new("image");
    let mounted = pool.folder.path().join("mounted");
    let at = format!("mountpoint={}", mounted.display());
    tool("zfs", &["create", "-o", &at, &format!("{}/host", pool.name)]);
    let sandbox = Sandbox::tiny(&Daemon::start_on_btrfs(&mounted.join("state")));
    assert!(mounted.join("state/pool.img").exists());
    sandbox.sh("echo kept >/file");
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /file"), "kept");
}

/// As at a reboot, which also takes every mount.
fn checkpoints_outlast_an_export_of_the_pool() {
    let pool = Pool::new("export");
    let daemon = pool.daemon();
    let sandbox =
        Sandbox::create(&daemon, turnpoint_tests::tiny_root().path(), &["--manual-recovery"]);
    sandbox.sh("echo saved >/file; sleep 9999 >/dev/null 2>&1 &");
    sandbox.turn();
    sandbox.sh("echo unsaved >/file");
    sandbox.cli("kill", &[]).ok();
    daemon.stop(Signal::KILL);
    tool("umount", &["--recursive", daemon.state_dir.join("pool").to_str().unwrap()]);
    fs::remove_dir(daemon.state_dir.join("pool")).unwrap();
    wait_until("it is exported", || {
        Command::new("zpool").args(["export", &pool.name]).run().code == Some(0)
    });
    daemon.cli(&["serve"]).refused("import its pool");
    daemon.cli(&["purge", "--yes"]).refused("import its pool");

    tool(
        "zpool",
        &[
            "import",
            "-N",
            "-o",
            "cachefile=none",
            "-d",
            pool.folder.path().to_str().unwrap(),
            &pool.name,
        ],
    );
    daemon.restart();
    assert_eq!(sandbox.cli("restore", &["--json"]).json()["left_behind"], 2);
    assert_eq!(sandbox.sh("cat /file"), "saved");
    assert!(sandbox.sh("cat /proc/[0-9]*/comm").contains("sleep"));
    sandbox.cli("restore", &["--to", "2", "--files-only"]).ok();
    assert_eq!(sandbox.sh("cat /file"), "unsaved");
}

fn a_full_dataset_says_so_and_loses_nothing() {
    let pool = Pool::new("full");
    tool("zfs", &["set", "quota=24M", &pool.name]);
    let daemon = pool.daemon();
    let (sandbox, large) = (Sandbox::tiny(&daemon), turnpoint_tests::tiny_root());
    sandbox.sh("echo kept >/file");
    sandbox.turn();
    tool("sh", &["-c", "head -c 64M /dev/urandom >$0/large", large.path().to_str().unwrap()]);
    let refused = Sandbox::reserve(&daemon);
    refused.cli("create", &["--rootfs", large.path().to_str().unwrap()]).refused("is full");
    sandbox.cli("kill", &[]).ok();
    wait_until("it is restored", || sandbox.cli("restore", &[]).code == Some(0));
    assert_eq!(sandbox.sh("cat /file"), "kept");
}
