//! What is on disk: shared pages, and damage.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use turnpoint_tests::{Daemon, Run, Sandbox, suite, test_root, wait_until};

suite![
    turns_forks_and_neighbours_store_only_their_new_pages,
    a_dump_that_outgrows_its_memory_goes_to_disk,
    a_segment_that_nobody_maps_comes_back_with_its_pages,
    a_flipped_byte_in_any_stored_file_is_refused_and_a_sound_turn_is_offered,
    a_damaged_manifest_is_refused_and_a_newer_one_is_not_called_damaged,
    a_recovery_does_not_use_a_damaged_head,
    damage_does_not_spread_to_later_checkpoints,
    sleepers_whose_image_is_found_damaged_are_saved_again,
];

const SURVIVOR: &str = "sleep 9999 >/dev/null 2>&1 &";

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn stored_files(daemon: &Daemon) -> Vec<PathBuf> {
    let folders = ["images", "blobs"].map(|name| entries(&daemon.state_dir.join(name))).concat();
    folders.iter().flat_map(|folder| entries(folder)).collect()
}

/// A second flip puts it right.
fn flip(file: &Path, place: impl Fn(usize) -> usize) {
    let mut bytes = fs::read(file).unwrap();
    let place = place(bytes.len());
    bytes[place] ^= 0xff;
    fs::write(file, bytes).unwrap();
}

fn damage_the_packs(daemon: &Daemon) {
    let files = entries(&daemon.state_dir.join("images")).into_iter().flat_map(|it| entries(&it));
    files.filter(|file| !file.ends_with("recipe")).for_each(|pack| flip(&pack, |_| 0));
}

/// Turn 1 has only files, and turn 2 a process and a session too.
fn two_turns() -> Sandbox {
    let sandbox = Sandbox::tiny(&Daemon::start(&[]));
    sandbox.sh("echo first >/file");
    sandbox.turn();
    sandbox.cli("exec", &["--session", "s", SURVIVOR]).ok();
    sandbox.turn();
    sandbox
}

fn found_by_fsck(sandbox: &Sandbox) -> (Option<i32>, Value) {
    let ran = sandbox.daemon.cli(&["fsck", "--json"]);
    let report = &serde_json::from_slice::<Value>(&ran.stdout).unwrap()[0];
    let turns = Vec::from_iter(report["damage"].as_array().unwrap().iter().map(|it| &it["turn"]));
    (ran.code, json!([report["checkpoints"], turns, report["newest_sound_turn"]]))
}

fn turns_forks_and_neighbours_store_only_their_new_pages() {
    const HELD: u64 = 20 << 20;
    let daemon = Daemon::start(&[]);
    let written = |sandbox: &Sandbox| sandbox.turn()["process_bytes"].as_u64().unwrap();
    let filled = || {
        let sandbox = Sandbox::create(&daemon, &test_root(), &[]);
        sandbox.keep();
        sandbox.ask(&format!(
            "import random, zlib; x = bytearray(random.Random(1).randbytes({HELD}))"
        ));
        sandbox
    };
    let first = filled();
    assert!(written(&first) > HELD);
    first.ask("x[12345] ^= 1");
    assert!(written(&first) < HELD / 20);

    let (fork, neighbour) = (first.fork(&[]), filled());
    let sum = first.ask("print(zlib.crc32(x))");
    fork.ask("y = 1");
    neighbour.ask("x[12345] ^= 1");
    assert!(written(&fork) < HELD / 20 && written(&neighbour) < HELD / 5);
    drop(first);
    for sandbox in [&fork, &neighbour] {
        sandbox.crash_and_restore();
        assert_eq!(sandbox.ask("print(zlib.crc32(x))"), sum);
    }
    drop((fork, neighbour));
    assert_eq!(stored_files(&daemon), [""; 0].map(PathBuf::from));
}

/// A file that is only in memory is in the dump, but not in the size of its holder.
fn a_dump_that_outgrows_its_memory_goes_to_disk() {
    let sandbox = Sandbox::create(&Daemon::start(&[]), &test_root(), &[]);
    sandbox.keep();
    sandbox.ask("import os, zlib; f = os.memfd_create('held'); block = os.urandom(1 << 20)");
    sandbox.ask("for _ in range(100): os.write(f, block)");
    let sum = "print(os.fstat(f).st_size, zlib.crc32(os.pread(f, 100 << 20, 0)))";
    for mark in ["a", "b"] {
        sandbox.ask(&format!("os.pwrite(f, b'{mark}', 99 << 20)"));
        let saved = sandbox.ask(sum);
        assert!(["process", "full"].contains(&&*sandbox.verdict()));
        sandbox.crash_and_restore();
        assert_eq!(sandbox.ask(sum), saved);
    }
}

fn a_segment_that_nobody_maps_comes_back_with_its_pages() {
    let sandbox = Sandbox::create(&Daemon::start(&[]), &test_root(), &[]);
    let attached = |code: &str| {
        sandbox.sh(&format!(
            "python3 -c 'from ctypes import *; c = CDLL(None); c.shmat.restype = c_void_p
at = c.shmat(c.shmget(7, 1 << 20, 0o1600), None, 0) + 500000; {code}'"
        ))
    };
    attached("memmove(at, b\"kept\", 4)");
    sandbox.turn();
    sandbox.crash_and_restore();
    assert_eq!(attached("print(string_at(at).decode())"), "kept");
}

fn a_flipped_byte_in_any_stored_file_is_refused_and_a_sound_turn_is_offered() {
    let sandbox = two_turns();
    sandbox.sh("echo unsaved >/file");
    let (before, files) = (sandbox.daemon.footprint(), stored_files(&sandbox.daemon));
    assert!(files.len() >= 4, "a recipe, packs and a session: {files:?}");
    let places: [fn(usize) -> usize; 3] = [|_| 0, |size| size / 2, |size| size - 1];
    for (file, place) in files.iter().flat_map(|file| places.map(|place| (file, place))) {
        flip(file, place);
        sandbox.cli("restore", &[]).refused("the newest sound checkpoint before it is turn 1");
        sandbox.cli("fork", &["copy"]).refused("the newest sound checkpoint before it is turn 1");
        assert_eq!(found_by_fsck(&sandbox), (Some(1), json!([3, [2], 1])), "{file:?}");
        assert_eq!(
            (sandbox.sh("cat /file"), &sandbox.daemon.footprint()),
            ("unsaved".into(), &before)
        );
        flip(file, place);
    }
    assert_eq!(found_by_fsck(&sandbox), (Some(0), json!([3, [], 2])));
    sandbox.cli("restore", &[]).ok();
    sandbox.daemon.cli(&["fsck", "nobody"]).refused("nobody");
}

fn a_damaged_manifest_is_refused_and_a_newer_one_is_not_called_damaged() {
    let sandbox = two_turns();
    let store = |manifest: &str, digest: &str| {
        let script = "import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as catalog:
    catalog.execute('UPDATE checkpoints SET manifest = ?, digest = ? WHERE turn = 2', (sys.argv[2].encode(), sys.argv[3]))";
        let catalog = sandbox.daemon.state_dir.join("catalog.db");
        Command::new("python3")
            .args(["-c", script])
            .arg(catalog)
            .args([manifest, digest])
            .run()
            .ok();
    };
    let newer = r#"{"format":99}"#;
    let digest = blake3::hash(newer.as_bytes()).to_hex();
    store(newer, &digest);
    for verb in ["restore", "fsck"] {
        sandbox.cli(verb, &[]).refused("from a newer Turnpoint");
    }
    store(r#"{"format":98}"#, &digest);
    sandbox
        .cli("restore", &[])
        .refused("its digest; the newest sound checkpoint before it is turn 1");
    assert_eq!(found_by_fsck(&sandbox), (Some(1), json!([3, [2], 1])));
    sandbox.cli("restore", &["--to", "1"]).ok();
    assert_eq!(sandbox.sh("cat /file"), "first");
}

fn a_recovery_does_not_use_a_damaged_head() {
    let sandbox = two_turns();
    damage_the_packs(&sandbox.daemon);
    sandbox.cli("kill", &[]).ok();
    wait_until("it has given up", || sandbox.listed()["state"] == "crashed");
    sandbox.cli("exec", &["true"]).refused("the newest sound checkpoint before it is turn 1");
    sandbox.cli("restore", &["--to", "1"]).ok();
    assert_eq!(sandbox.sh("cat /file"), "first");
}

fn damage_does_not_spread_to_later_checkpoints() {
    let sandbox = two_turns();
    damage_the_packs(&sandbox.daemon);
    sandbox.sh(SURVIVOR);
    sandbox.turn();
    assert_eq!(found_by_fsck(&sandbox), (Some(1), json!([4, [2], 3])));
    sandbox.crash_and_restore();
}

fn sleepers_whose_image_is_found_damaged_are_saved_again() {
    let sandbox = two_turns();
    damage_the_packs(&sandbox.daemon);
    sandbox.cli("fsck", &[]).refused("found damage in 1 checkpoint");
    assert_eq!([sandbox.verdict(), sandbox.verdict()], ["process", "none"]);
    sandbox.crash_and_restore();
}
