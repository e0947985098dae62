//! `turnpoint attach`, on containers of runc's.

use std::{fs, path::Path};

use turnpoint_harness::trace::{Action, Trace, Turn};
use turnpoint_oracle::{Fingerprint, Glance, Target};
use turnpoint_tests::{
    Run, Trial, is_long, setting, shared, skipped_for_lack_of, trial, wait_until,
};

use crate::plain::Plain;

const IDLE: [&str; 2] = ["sleep", "infinity"];
const QUICK_RECORDING: &str = "nginx-request-logging.coder";
const MAPPER: &str = "import mmap, os, signal
mapped = mmap.mmap(os.open('/app/mapped', os.O_RDWR), 0)
def store(*_): mapped[0] += 1
signal.signal(signal.SIGUSR1, store); store(); open('/app/ready', 'w').close()
while True: signal.pause()";

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("attach_gives_each_verdict", gives_each_verdict),
        trial("attach_sees_what_moves_no_time_and_wakes_nobody", sees_quiet_changes),
        trial("attach_refuses_what_it_cannot_see_into", refuses_what_it_cannot_see_into),
    ];
    let Some(folder) = shared("traces/terminal-bench") else {
        trials.push(skipped_for_lack_of("traces/terminal-bench"));
        return trials;
    };
    for file in fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
        let name = file.file_stem().unwrap().to_str().unwrap().to_owned();
        if file.extension().is_some_and(|it| it == "json") && (is_long() || name == QUICK_RECORDING)
        {
            trials.push(trial(&format!("attach_misses_nothing_in_{name}"), move || {
                misses_nothing(&file)
            }));
        }
    }
    trials
}

fn attached(tree: &str, program: &[&str]) -> Plain {
    let plain = Plain::start(&setting(tree), program);
    plain.cli("attach", &["--container", &plain.name]).ok();
    plain
}

/// Runs a script in a container that was still, and checks the verdict.
#[track_caller]
fn expect(plain: &Plain, script: &str, verdict: &str) -> serde_json::Value {
    plain.settle();
    assert!(plain.run("/app", &format!("set -e; {script}")).is_some(), "{script}");
    let turn = plain.turn();
    let diff = plain.cli("diff", &[&turn["turn"].to_string()]).json();
    assert_eq!(turn["verdict"], verdict, "{script}: {diff}");
    assert!(turn["reason"].as_str().unwrap().contains("no second witness"));
    diff
}

fn gives_each_verdict() {
    let plain = attached("DEMO_ROOTFS", &IDLE);
    expect(&plain, "ls /; ps; touch scratch; rm scratch", "none");
    let diff = expect(&plain, "echo a >note; rm /etc/issue", "filesystem");
    let paths =
        diff["paths"].as_array().unwrap().iter().map(|it| format!("{} {}", it["kind"], it["path"]));
    assert_eq!(Vec::from_iter(paths), [r#""added" "/app/note""#, r#""removed" "/etc/issue""#]);
    expect(&plain, "touch -r note /tmp/was; echo b >note; touch -r /tmp/was note", "filesystem");
    expect(&plain, "python3 -Bc \"import os; os.setxattr('.', 'user.a', b'1')\"", "filesystem");
    expect(&plain, "sleep 999 <note &", "process");
    expect(&plain, "echo c >>note", "full");
    expect(&plain, "mv note moved", "full");

    plain.settle();
    fs::write(plain.root().join("app/from-outside"), "").unwrap();
    assert_eq!(plain.turn()["verdict"], "filesystem");
    let share = plain.cli("attach", &[]).json();
    assert_eq!(
        share["share_saved"],
        share["none"].as_f64().unwrap() / share["turns"].as_f64().unwrap()
    );
    assert!(plain.daemon.cli(&["attach", &plain.name]).ok().contains(" full; "));
    assert!(plain.cli("gate", &[]).json()["last"]["turn"] == share["turns"]);

    plain.runc(&["kill", &plain.name, "KILL"]).run().ok();
    wait_until("it has ended", || plain.turn()["rule"] == "unseen");
    assert_eq!(plain.turn()["verdict"], "full");
}

fn sees_quiet_changes() {
    let plain = attached("DEMO_ROOTFS", &IDLE);
    // Its pid 1 is a process like any other, and reaps nothing.
    let poke = "import re
start = int(re.search(r'(\\w+)-.*stack', open('/proc/1/maps').read())[1], 16)
with open('/proc/1/mem', 'r+b', 0) as memory: memory.seek(start); memory.write(b'x')";
    expect(&plain, &format!("python3 -Bc \"{poke}\""), "process");
    expect(&plain, "(true &); sleep 0.5", "process");

    expect(&plain, "echo a >/dev/shm/file", "filesystem");
    let store =
        "import mmap, os; it = mmap.mmap(os.open('/dev/shm/file', os.O_RDWR), 0); it[0] += 1";
    expect(&plain, &format!("python3 -Bc \"{store}\""), "filesystem");
    let start = format!(
        "echo a >mapped; python3 -Bc \"{MAPPER}\" & until [ -e ready ]; do sleep 0.05; done"
    );
    expect(&plain, &start, "full");
    expect(&plain, "pkill -USR1 python3; sleep 0.2", "full");

    let watch = "import ctypes, signal; c = ctypes.CDLL(None); c.inotify_add_watch(c.inotify_init(), b'/dev/shm/a/b', 2)
open('/app/watching', 'w').close(); signal.pause()";
    let start = format!(
        "mkdir -p /dev/shm/a/b; python3 -Bc \"{watch}\" & until [ -e watching ]; do sleep 0.05; done"
    );
    expect(&plain, &start, "full");
    expect(&plain, "mv /dev/shm/a /dev/shm/c", "full");
}

/// A program with gVisor's name stands in for it.
fn refuses_what_it_cannot_see_into() {
    let plain = Plain::start(&setting("DEMO_ROOTFS"), &IDLE);
    let by_pid = ["--pid", &plain.pid.to_string()];
    plain.cli("attach", &by_pid).ok();
    plain.daemon.cli(&["attach", "twice", "--cgroup", &plain.name]).refused("watched already");
    plain.daemon.cli(&["attach", "none", "--container", "no-such-container"]).refused("0 cgroups");
    plain.daemon.cli(&["create", &plain.name, "--rootfs", "/nowhere"]).refused(&plain.name);
    for name in ["runsc-sandbox", "qemu-system-x86_64"] {
        plain.run("/", &format!("pkill -f ^runsc; exec -a {name} sleep 999 & sleep 0.2"));
        assert_eq!([plain.turn(), plain.turn()].map(|it| it["verdict"].clone()), ["full", "full"]);
    }
    plain.cli("rm", &[]).ok();
    plain.cli("attach", &by_pid).refused("gVisor and Kata");
}

/// The oracle has to freeze it, which stirs its sleepers. So the share comes from a second play.
fn misses_nothing(file: &Path) {
    let trace = Trace::read(file).unwrap();
    let (plain, mut directory) = (attached("LARGE_ROOTFS", &IDLE), trace.home.clone());
    let target = Target { init: plain.pid, cgroup: &plain.cgroup() };
    let cut = || {
        let before = Glance::take(&target);
        plain.freeze(true);
        let (turn, taken) = (plain.turn(), Fingerprint::take(&target, &plain.root(), 0));
        plain.freeze(false);
        Glance::take(&target);
        plain.turn();
        (turn, taken.unwrap(), before, Glance::take(&target))
    };
    let ((_, mut last, _, mut after_last), mut changed) = (cut(), 0);
    for turn in &trace.turns {
        play(&plain, turn, &mut directory);
        let (turn, now, before, after) = cut();
        let (verdict, sleepers) =
            (turn["verdict"].as_str().unwrap(), before.unchanged_since(Some(&after_last)));
        let files = last.files.differences(&now.files).next().map(|it| it.to_string());
        let [was, is] = [&last, &now].map(|it| sleepers.blur(it.processes.clone()));
        let processes = was.differences(&is).next().map(|it| it.to_string());
        assert!(
            files.is_none() || ["filesystem", "full"].contains(&verdict),
            "{turn} missed {files:?}"
        );
        assert!(
            processes.is_none() || ["process", "full"].contains(&verdict),
            "{turn} missed {processes:?}"
        );
        changed += usize::from(files.is_some());
        (last, after_last) = (now, after);
    }
    assert!(changed > 0);

    let (plain, mut directory) = (attached("LARGE_ROOTFS", &IDLE), trace.home.clone());
    for turn in &trace.turns {
        play(&plain, turn, &mut directory);
        plain.turn();
    }
    let share = plain.cli("attach", &[]).json();
    eprintln!("{}: {share}", file.file_stem().unwrap().display());
    assert!(share["turns"] == trace.turns.len() && share["none"] != 0);
}

/// Of a shell's state, only its directory carries on.
fn play(plain: &Plain, turn: &Turn, directory: &mut String) {
    let inside = |path: &str| plain.root().join(path.trim_start_matches('/'));
    let write = |path: &str, content: &[u8]| {
        let script = r#"mkdir -p "$(dirname "$0")" && cat >"$0""#;
        plain.runc(&["exec", &plain.name, "sh", "-c", script, path]).start_with(content).finish();
    };
    for call in &turn.calls {
        match &call.action {
            Action::Run { script, .. } => {
                *directory = plain.run(directory, script).unwrap_or(directory.clone())
            }
            Action::Start { script, .. } => {
                drop(plain.run(directory, &format!("exec 9>&-; bash -c {} &", quoted(script))))
            }
            Action::Write { path, content, .. } => write(path, content),
            Action::Edit { path, replacements } => {
                let text = fs::read_to_string(inside(path)).unwrap_or_default();
                let edited = replacements.iter().fold(text, |text, it| {
                    text.replacen(&it.old, &it.new, if it.all { usize::MAX } else { 1 })
                });
                write(path, edited.as_bytes());
            }
            Action::Read { path } | Action::Look { path, .. } => {
                drop(plain.run("/", &format!("grep -r a {}", quoted(path))))
            }
            _ => {}
        }
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
