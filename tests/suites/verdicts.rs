//! Each verdict, and the ways to change a sandbox that an inspector could miss. Every change is also
//! read back after a crash.

use std::{fs, process::ExitCode};

use serde_json::json;
use turnpoint_tests::{Daemon, Sandbox, sandbox, trial};

/// A name, what the keeper sets up, a command that the keeper sleeps through, the verdict, what the
/// keeper prints after a crash, and what that must be. `$K` is its pid.
const BESIDE_A_SLEEPER: &[[&str; 6]] = &[
    [
        "a read",
        "x = 1",
        "cat /etc/passwd; ps aux; ls -lR /proc/$K/fd /usr/share/doc",
        "none",
        "x",
        "1",
    ],
    ["a scratch file", "x = 1", "echo a >/tmp/t; cat /tmp/t; rm /tmp/t", "none", "x", "1"],
    ["a chmod to the same mode", "x = 1", "chmod 644 /etc/passwd", "none", "x", "1"],
    [
        "a chmod to another mode",
        "pass",
        "chmod 444 /etc/passwd",
        "filesystem",
        "oct(os.stat('/etc/passwd').st_mode)",
        "0o100444",
    ],
    [
        "an open file that loses its name and gets it back",
        "open('/f', 'w').write('old'); f = open('/f')",
        "ln /f /g; rm /f; ln /g /f; rm /g",
        "full",
        "f.read()",
        "old",
    ],
    ["another file", "pass", "echo a >/new", "filesystem", "open('/new').read()", "a"],
    [
        "a file in /dev/shm",
        "pass",
        "echo a >/dev/shm/new",
        "filesystem",
        "open('/dev/shm/new').read()",
        "a",
    ],
    [
        "an open file rewritten at the same size",
        "open('/f', 'w').write('old'); f = open('/f')",
        "printf new 1<>/f",
        "full",
        "f.read()",
        "new",
    ],
    [
        "an open file renamed",
        "open('/f', 'w').write('old'); f = open('/f')",
        "mv /f /g",
        "full",
        "os.readlink(f'/proc/self/fd/{f.fileno()}')",
        "/g",
    ],
    [
        "an open file that keeps only another name",
        "open('/f', 'w').write('old'); f = open('/f')",
        "ln /f /g; rm /f",
        "full",
        "f.read(), os.path.exists('/f'), [n for n in os.listdir('/') if 'remap' in n]",
        "old False []",
    ],
    [
        "the directory above its own renamed",
        "os.makedirs('/a/b'); os.chdir('/a/b')",
        "mv /a /c",
        "full",
        "os.getcwd()",
        "/c/b",
    ],
    [
        "a new entry in its directory",
        "os.mkdir('/a'); os.chdir('/a')",
        "touch /a/b",
        "filesystem",
        "os.listdir()",
        "['b']",
    ],
    [
        "a blocked signal",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [10])",
        "kill -USR1 $K",
        "process",
        "[int(s) for s in signal.sigpending()]",
        "[10]",
    ],
    [
        "its limits",
        "pass",
        "prlimit --pid $K --nofile=99",
        "process",
        "resource.getrlimit(resource.RLIMIT_NOFILE)",
        "(99, 99)",
    ],
    ["its priority", "pass", "renice -n 7 $K", "process", "os.nice(0)", "7"],
    [
        "its memory",
        "b = ctypes.create_string_buffer(b'old'); open('/at', 'w').write(str(ctypes.addressof(b)))",
        "printf new | dd of=/proc/$K/mem bs=1 seek=$(cat /at) conv=notrunc",
        "process",
        "b.value",
        "b'new'",
    ],
    [
        "its pipe filled",
        "r, w = os.pipe(); os.dup2(w, 50)",
        "printf new >/proc/$K/fd/50",
        "process",
        "os.read(r, 9)",
        "b'new'",
    ],
    [
        "its pipe's content swapped",
        "r, w = os.pipe(); os.dup2(w, 50); os.write(w, b'old')",
        "dd if=/proc/$K/fd/50 bs=3 count=1; printf new >/proc/$K/fd/50",
        "process",
        "os.read(r, 9)",
        "b'new'",
    ],
    [
        "a datagram",
        "s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); s.bind('\\0s')",
        r#"python3 -Bc "import socket; socket.socket(1, 2).sendto(b'new', '\0s')""#,
        "process",
        "s.recv(9, socket.MSG_DONTWAIT)",
        "b'new'",
    ],
    [
        "a UDP datagram",
        "s = socket.socket(2, 2); s.bind(('', 99))",
        "bash -c 'printf new >/dev/udp/127.0.0.1/99'",
        "process",
        "s.recv(9, socket.MSG_DONTWAIT)",
        "b'new'",
    ],
    [
        "its socket's file replaced",
        "s = socket.socket(1); s.bind('/s'); s.listen()",
        "rm /s; echo new >/s",
        "full",
        "open('/s').read()",
        "new",
    ],
    [
        "its terminal paused",
        "m, s = os.openpty()",
        r#"python3 -Bc "import termios; termios.tcflow(open('/dev/pts/0'), termios.TCOOFF)""#,
        "process",
        "select.select([], [s], [], 0)[1]",
        "[]",
    ],
    [
        "its deleted file",
        "f = open('/f', 'w+'); os.dup2(f.fileno(), 50); os.remove('/f')",
        "printf new >/proc/$K/fd/50",
        "process",
        "f.read()",
        "new",
    ],
    [
        "its file in memory",
        "os.dup2(os.memfd_create('m'), 50)",
        "printf new >/proc/$K/fd/50",
        "process",
        "os.pread(50, 9, 0)",
        "b'new'",
    ],
    [
        "a command beside a pipe that holds data, as in every Node process",
        "r, w = os.pipe(); os.write(w, b'*')",
        "true",
        "none",
        "os.read(r, 9)",
        "b'*'",
    ],
    [
        "its deleted directory",
        "os.mkdir('/gone'); os.chdir('/gone'); os.rmdir('/gone')",
        "chmod 700 /proc/$K/cwd",
        "process",
        "oct(os.stat('.').st_mode)",
        "0o40700",
    ],
    [
        "its shared memory file",
        "f = open('/dev/shm/m', 'w+b'); f.truncate(3); m = mmap.mmap(f.fileno(), 3)",
        "printf new 1<>/dev/shm/m",
        "full",
        "m[:]",
        "b'new'",
    ],
];

fn main() -> ExitCode {
    let mut trials = vec![
        trial("all four verdicts, with their rules and diffs", all_four),
        trial("a writer that the probes cannot see", a_writer_that_the_probes_cannot_see),
        trial("files born among scratch files are seen", files_born_among_scratch_files_are_seen),
        trial("a dump's link is no miss of the probes'", a_dumps_link_is_no_miss),
        trial("missing hooks cost only time", missing_hooks_cost_only_time),
        trial("what init passes on is state", what_init_passes_on_is_state),
        trial("a read of a watched file queues an event", a_read_of_a_watched_file),
        trial("a sleeper with a distant timeout stays asleep", a_distant_timeout),
        trial("hostile names are escaped", hostile_names_are_escaped),
    ];
    for &row in BESIDE_A_SLEEPER {
        trials.push(trial(&format!("beside a sleeper: {}", row[0]), move || {
            beside_a_sleeper(row, false)
        }));
        trials.push(trial(&format!("beside a restored sleeper: {}", row[0]), move || {
            beside_a_sleeper(row, true)
        }));
    }
    turnpoint_tests::run(trials)
}

fn beside_a_sleeper([_, set_up, command, verdict, probe, expected]: [&str; 6], restored: bool) {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask(set_up);
    sandbox.turn();
    if restored {
        sandbox.crash_and_restore();
    }
    sandbox.sh(&format!("K=$(cat /keeper); {command}"));
    let turn = sandbox.turn();
    assert_eq!(turn["verdict"], verdict, "{turn}");
    assert_eq!(sandbox.cli("diff", &["2", "--json"]).json()["missed_by_probes"], 0);
    sandbox.crash_and_restore();
    assert_eq!(sandbox.ask(&format!("print({probe})")), expected);
}

fn all_four() {
    let sandbox = sandbox();
    let end = |script: &str| {
        sandbox.sh(script);
        sandbox.wait_until_idle();
        let diff = sandbox.cli("diff", &[&sandbox.turn()["turn"].to_string(), "--json"]).json();
        let list = |of: &str, name: &str| {
            let items = diff[of].as_array().unwrap().iter();
            items
                .map(|item| format!("{} {}", item["kind"], item[name]).replace('"', ""))
                .collect::<Vec<_>>()
        };
        json!([
            diff["turn"]["verdict"],
            diff["turn"]["rule"],
            list("paths", "path"),
            list("processes", "name")
        ])
    };
    assert_eq!(end("grep -r root /etc"), json!(["none", "nothing-changed", [], []]));
    assert_eq!(end("touch /t; rm /t"), json!(["none", "no-net-change", [], []]));
    assert_eq!(
        end("echo a >/new; chmod 600 /etc/hosts; rm /etc/issue"),
        json!([
            "filesystem",
            "files-changed",
            ["modified /etc/hosts", "removed /etc/issue", "added /new"],
            []
        ])
    );
    assert_eq!(
        end("sleep 9999 >/dev/null 2>&1 &"),
        json!(["process", "processes-changed", [], ["started sleep"]])
    );
    assert_eq!(end("true"), json!(["none", "nothing-changed", [], []]));
    assert_eq!(
        end("rm /new; pkill sleep; while pgrep sleep; do :; done"),
        json!(["full", "both-changed", ["removed /new"], ["ended sleep"]])
    );
}

fn a_writer_that_the_probes_cannot_see() {
    let sandbox = sandbox();
    fs::write(format!("/proc/{}/root/etc/hosts", sandbox.listed()["init_pid"]), "from outside")
        .unwrap();
    assert_eq!(sandbox.verdict(), "filesystem");
    assert_eq!(sandbox.cli("diff", &["1", "--json"]).json()["missed_by_probes"], 1);
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("cat /etc/hosts"), "from outside");
}

/// Such a file's inode may be one that was freed in the same tick, and still has its change time.
fn files_born_among_scratch_files_are_seen() {
    let sandbox = sandbox();
    let script = "import os, tempfile
os.chdir(tempfile.mkdtemp())
for name in range(900):
    open('s', 'w'); os.remove('s'); open(str(name), 'w')";
    for _ in 0..10 {
        sandbox.cli("exec", &["--", "python3", "-Bc", script]).ok();
        let diff = sandbox.cli("diff", &[&sandbox.turn()["turn"].to_string(), "--json"]).json();
        assert_eq!(diff["missed_by_probes"], 0);
    }
}

fn a_dumps_link_is_no_miss() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask("f = open('/a', 'w'); os.link('/a', '/b'); os.remove('/a')");
    sandbox.turn();
    sandbox.ask("f.close(); open('/c', 'w').close()");
    assert_eq!(sandbox.verdict(), "full");
    assert_eq!(sandbox.cli("diff", &["2", "--json"]).json()["missed_by_probes"], 0);
}

fn missing_hooks_cost_only_time() {
    let daemon =
        Daemon::start(&["--without-hook", "btrfs_inode_evict", "--without-hook", "sched_wakeup"]);
    assert_eq!(
        daemon.cli(&["status", "--json"]).json()["missing_hooks"],
        json!(["btrfs_inode_evict", "sched_wakeup"])
    );
    let sandbox = Sandbox::tiny(&daemon);
    let verdicts =
        ["ls", "echo a >/f", "echo b >/f", "sleep 9999 >/dev/null 2>&1 &", "ls"].map(|script| {
            sandbox.sh(script);
            sandbox.verdict()
        });
    assert_eq!(verdicts, ["none", "filesystem", "filesystem", "process", "process"]);
}

fn what_init_passes_on_is_state() {
    let sandbox = sandbox();
    sandbox.sh("prlimit --pid 1 --nofile=321");
    assert_eq!(sandbox.verdict(), "process");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("ulimit -n"), "321");
}

fn a_read_of_a_watched_file() {
    let sandbox = sandbox();
    sandbox.keep();
    sandbox.ask("c = ctypes.CDLL(None); c.inotify_add_watch(c.inotify_init(), b'/etc/issue', 1)");
    sandbox.turn();
    sandbox.sh("cat /etc/issue");
    assert_eq!(sandbox.turn()["rule"], "unsaveable");
}

/// Each freeze ends its wait, and it begins another.
fn a_distant_timeout() {
    let sandbox = sandbox();
    sandbox.sh("python3 -Bc 'import select; select.epoll().poll(9999)' >/dev/null 2>&1 &");
    sandbox.wait_until_idle();
    sandbox.turn();
    let verdicts = ["echo 1 >/f", "true", "echo 2 >/f", "true"].map(|script| {
        sandbox.sh(script);
        sandbox.verdict()
    });
    assert_eq!(verdicts, ["filesystem", "none", "filesystem", "none"]);
}

fn hostile_names_are_escaped() {
    let sandbox = sandbox();
    sandbox.sh(r#"name=/$(printf 'a\033[2J\n\377)'); cp /bin/sleep "$name"; "$name" 9999 >/dev/null 2>&1 &"#);
    sandbox.wait_until_idle();
    assert_eq!(sandbox.verdict(), "full");
    let diff = sandbox.cli("diff", &["1"]).ok();
    assert!(diff.contains(r"/a\u{1b}[2J\n\xff)") && !diff.contains('\x1b'), "{diff}");
    sandbox.crash_and_restore();
    assert_eq!(sandbox.sh("pgrep -cf '[9]999'"), "1");
}
