//! `turnpoint bench`: what each policy gets right after each fault. No time is judged.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use turnpoint_tests::{Daemon, Run, Sandbox, scratch, setting, suite, wait_until};

suite![
    every_fault_ends_in_an_exact_restore,
    a_run_can_be_simulated_by_a_user_who_can_only_read_it,
    a_live_run_can_be_exported_and_replayed,
    an_interrupted_run_keeps_its_results_and_leaves_nothing,
    a_policy_is_told_the_changes_and_its_failure_is_shown,
    a_sleeper_that_a_policy_missed_is_not_exact,
    a_restore_that_fails_only_in_the_timed_play_counts,
    bad_input_is_refused_before_anything_runs;
    long: the_shipped_workload_tells_the_policies_apart,
    rewinds_and_forks_are_exact,
    the_engine_is_timed_in_every_case
];

struct Bench(tempfile::TempDir);

impl Bench {
    fn new() -> Self {
        let folder = scratch();
        // A stock container's root must be able to get through it.
        Command::new("chmod").arg("711").arg(folder.path()).run().ok();
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl ToString) -> PathBuf {
        fs::write(self.path(name), content.to_string()).unwrap();
        self.path(name)
    }

    fn command(&self, workload: &Path, settings: &str) -> Command {
        let mut command = Command::new(setting("BIN"));
        command
            .args(["bench", "--json", "--scratch", ".", "--out", "out"])
            .arg(workload)
            .current_dir(self.0.path());
        command.arg("--rootfs").arg(setting("DEMO_ROOTFS"));
        command.args(settings.split_whitespace().flat_map(|setting| ["--set", setting]));
        command
    }

    fn output(&self, name: &str) -> String {
        fs::read_to_string(self.path("out").join(name)).unwrap_or_default()
    }

    #[track_caller]
    fn assert_is_clean(&self) {
        let names = Vec::from_iter(
            fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().file_name()),
        );
        assert!(!format!("{names:?}").contains("turnpoint-workload-"), "{names:?}");
        assert!(
            !fs::read_to_string("/proc/mounts").unwrap().contains(self.0.path().to_str().unwrap())
        );
    }
}

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/workloads").join(name)
}

fn share(summary: &Value, measure: &str) -> (u64, u64) {
    let number = |field: &str| {
        summary[measure][field].as_u64().unwrap_or_else(|| panic!("no {measure} in {summary}"))
    };
    (number("count"), number("of"))
}

#[track_caller]
fn assert_all(policies: &Value, name: &str, measure: &str) {
    let (count, of) = share(&policies[name], measure);
    assert!(count == of && of > 0, "{name} has {measure}: {count} of {of}");
}

#[track_caller]
fn assert_not_all(policies: &Value, name: &str, measure: &str) {
    let (count, of) = share(&policies[name], measure);
    assert!(count < of, "{name} has {measure}: {count} of {of}");
}

/// Six jobs meet all six faults.
fn every_fault_ends_in_an_exact_restore() {
    let bench = Bench::new();
    let settings = "sandboxes=6 repeats=1 speed=inf ramp=1 policies=turnpoint";
    let report = bench.command(&shipped("scripted.toml"), settings).run().json();
    for measure in ["restores_exact", "calls_as_recorded"] {
        assert_all(&report["points"][0]["policies"], "turnpoint", measure);
    }
    assert_met_every_fault(&bench);
    bench.assert_is_clean();
}

#[track_caller]
fn assert_met_every_fault(bench: &Bench) {
    let turns = bench.output("turns.csv");
    for fault in ["call", "wait", "checkpoint", "oom", "daemon", "preempt"] {
        let is_met = |row: &str| row.contains(",turnpoint,") && row.contains(&format!(",{fault},"));
        assert!(turns.lines().any(is_met), "{fault}");
    }
}

fn the_shipped_workload_tells_the_policies_apart() {
    let bench = Bench::new();
    let report = bench.command(&shipped("scripted.toml"), "").run().json();
    let policies = &report["points"].as_array().unwrap().last().unwrap()["policies"];
    for name in ["stock", "full", "no-overlap", "turnpoint"] {
        assert_all(policies, name, "restores_exact");
    }
    for name in ["restart", "stock", "full", "no-overlap", "turnpoint"] {
        assert_all(policies, name, "later_jobs_as_baseline");
        assert_all(policies, name, "calls_as_recorded");
    }
    for name in ["chat", "files"] {
        assert_not_all(policies, name, "restores_exact");
        assert_not_all(policies, name, "later_jobs_as_baseline");
    }
    assert!(
        share(&policies["files"], "restores_exact").0
            > share(&policies["chat"], "restores_exact").0
    );

    let stalled = |name: &str| policies[name]["stalled_percent"]["median"].as_f64().unwrap();
    assert!(stalled("none") == 0.0 && stalled("turnpoint") > 0.0);

    let verdicts = |name: &str| {
        Vec::from_iter(policies[name]["verdicts"].as_object().unwrap().keys().cloned()).join(" ")
    };
    let expected = [
        "",
        "none",
        "filesystem",
        "full",
        "full",
        "filesystem full none process",
        "filesystem full none",
    ];
    assert_eq!(
        ["none", "chat", "files", "stock", "full", "turnpoint", "every-third"].map(verdicts),
        expected
    );
    let bytes =
        |name: &str, of: &str| policies[name][format!("{of}_bytes_per_job")].as_f64().unwrap();
    assert_eq!((bytes("chat", "file"), bytes("files", "process")), (0.0, 0.0));
    // Pages are stored once, so a needless dump adds next to nothing.
    for name in ["full", "turnpoint"] {
        let (ours, stock) = (bytes(name, "process"), bytes("stock", "process"));
        assert!(0.0 < ours && ours < stock / 2.0, "{name}: {ours} against {stock}");
    }
    // One job in three writes 3.4 MB twice, and 1.1 MB once.
    for name in ["stock", "turnpoint"] {
        assert!((2.5e6..3.0e6).contains(&bytes(name, "file")), "{name}: {}", bytes(name, "file"));
    }

    assert_met_every_fault(&bench);
    let page = bench.output("report.html");
    assert_eq!(page.matches("<svg").count(), 7);
    assert!(page.contains(bench.output("overhead.svg").trim()) && !page.contains("src="));
    bench.assert_is_clean();
}

fn rewinds_and_forks_are_exact() {
    for workload in ["search.toml", "rollouts.toml"] {
        let bench = Bench::new();
        let report = bench.command(&shipped(workload), "speed=inf sandboxes=3").run().json();
        let policies = &report["points"][0]["policies"];
        for name in ["stock", "turnpoint"] {
            assert_all(policies, name, "restores_exact");
        }
        for name in ["restart", "stock", "turnpoint"] {
            assert_all(policies, name, "later_jobs_as_baseline");
        }
        assert_not_all(policies, "files", "later_jobs_as_baseline");
        bench.assert_is_clean();
    }
}

fn a_run_can_be_simulated_by_a_user_who_can_only_read_it() {
    let bench = Bench::new();
    let command = || {
        bench.command(
            &shipped("scripted.toml"),
            "sandboxes=3 repeats=1 speed=50 policies=turnpoint oracle=false faults=[]",
        )
    };
    command().arg("--simulate").run().refused("cannot read the results");
    let real = &command().run().json()["points"][0]["policies"]["turnpoint"];

    // Root with no capabilities may only read what is another user's.
    Command::new("chown").args(["-R", "nobody"]).arg(bench.path("out")).run().ok();
    let mut powerless = Command::new("setpriv");
    powerless.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(setting("BIN"));
    powerless.args(command().get_args()).arg("--simulate=3,1000").current_dir(bench.0.path());
    let simulated = powerless.run().json();
    let runs = simulated["runs"].as_array().unwrap();
    let names = Vec::from_iter(
        runs.iter()
            .map(|run| format!("{} {}", run["sandboxes"], run["scheduler"].as_str().unwrap())),
    );
    assert_eq!(
        names.join(", "),
        "3 first-come, 3 two-queues, 3 deadlines, 1000 first-come, 1000 two-queues, 1000 deadlines"
    );
    assert!(runs[5]["exposed_share"].as_f64() > runs[2]["exposed_share"].as_f64());
    let error = &simulated["errors"][0];
    assert_eq!(error["real"]["checkpoint_ms"]["samples"], real["checkpoint_ms"]["samples"]);
    assert_eq!(error["simulated"]["checkpoint_ms"]["samples"], real["checkpoint_ms"]["samples"]);
}

fn a_live_run_can_be_exported_and_replayed() {
    let (bench, daemon) = (Bench::new(), Daemon::start(&["--pool-max", "4G"]));
    let live = Sandbox::create(&daemon, &setting("DEMO_ROOTFS"), &["--record-input"]);
    let (name, note) = (&*live.name, bench.write("note", "uploaded"));
    daemon.cli(&["upload", name, note.to_str().unwrap(), "/app/it's"]).ok();
    daemon.command(&["exec", name, "--", "tee", "/app/fed"]).start_with(b"typed").finish().ok();
    daemon.cli(&["exec", name, "--session", "s", "--", "cd /app; export KEPT=yes"]).ok();
    daemon.cli(&["exec", name, "-d", "--", "sleep", "1000"]).ok();
    daemon.cli(&["turn", name, "--wait"]).ok();
    let mut secret = live.command("exec", &["--secret", "TOKEN", "--", "cat"]);
    assert_eq!(secret.env("TOKEN", "sesame").start_with(b"sesame").finish().ok(), "sesame");
    let recorded = live
        .journal()
        .into_iter()
        .filter_map(|entry| Some(entry["detail"]["data"].as_str()?.to_owned()));
    assert_eq!(
        String::from_iter(recorded),
        "dXBsb2FkZWQ=dHlwZWQ=",
        "only `uploaded` and `typed` may be there"
    );
    live.sh("rm /app/fed");
    daemon.cli(&["restore", name]).ok();
    let check =
        r#"test "$(cat "it's" fed) $KEPT" = "uploadedtyped yes" && pgrep -f 'sleep 100[0]'"#;
    daemon.cli(&["exec", name, "--session", "s", "--", check]).ok();
    daemon.cli(&["turn", name, "--wait"]).ok();
    bench.write("live.json", daemon.cli(&["journal", name, "--json"]).ok());

    let workload =
        bench.write("live.toml", "speed = inf\nfaults = ['wait']\n[[trace]]\npath = 'live.json'");
    let ran = bench.command(&workload, "policies=none,chat,stock,turnpoint").run();
    assert!(
        ran.stderr.contains("live: 2 × exec cannot be replayed: a restore undid it"),
        "{}",
        ran.stderr
    );
    let policies = &ran.json()["points"][0]["policies"];
    for (name, agreed) in [("none", 4), ("chat", 3), ("stock", 4), ("turnpoint", 4)] {
        assert_eq!(share(&policies[name], "calls_as_recorded"), (agreed, 4), "{name}");
        assert_eq!(policies[name]["calls_unplayable"], 2);
    }
}

fn trace(commands: &[&str]) -> Value {
    let step = |command| json!({"source": "agent", "tool_calls": [{"function_name": "Bash", "arguments": {"command": command}}]});
    json!({"schema_version": "ATIF-v1.7", "steps": Vec::from_iter(commands.iter().map(step))})
}

fn an_interrupted_run_keeps_its_results_and_leaves_nothing() {
    let bench = Bench::new();
    bench.write("t.json", trace(&["sleep 1000 &", "true"]));
    // The last policy's program never answers while that file is there.
    let (hold, held) = (bench.write("hold", ""), bench.path("held"));
    let text = "speed = inf\npolicies = ['none', 'stock', 'slow']\n[[trace]]\npath = 't.json'\n[custom]\n\
                slow = ['sh', '-c', 'while read -r _; do touch held; test -e hold || echo full; done']";
    let workload = bench.write("w.toml", text);
    let resume = || bench.command(&workload, "").arg("--resume").start();

    for signal in [Signal::KILL, Signal::INT] {
        let running = resume();
        wait_until("the policy is asked", || fs::remove_file(&held).is_ok());
        running.signal(signal);
        let ran = running.finish();
        assert_eq!(ran.code, (signal == Signal::INT).then_some(130), "{}", ran.stderr);
        assert_eq!(bench.output("waves.jsonl").lines().count(), 3);
    }
    bench.assert_is_clean();
    assert!(bench.output("report.html").contains("only 2 of 3 waves"));

    let before = bench.output("waves.jsonl");
    bench.command(&workload, "").run().refused("add --resume");
    fs::remove_file(hold).unwrap();
    assert_eq!(resume().finish().json()["waves_done"], 3);
    assert_eq!(
        bench.output("waves.jsonl").strip_prefix(&before).map(|rest| rest.lines().count()),
        Some(1)
    );
}

fn a_policy_is_told_the_changes_and_its_failure_is_shown() {
    let bench = Bench::new();
    bench.write("=<i>.json", trace(&["echo > a", "sleep 1000 &", "rm a; false", "true"]));
    let text = r#"speed = inf
        policies = ["none", "<b>"]
        custom."<b>" = ["sh", "-c", "for say in none full filesystem maybe; do head -n 1 >>asked; echo $say; done"]
        [[trace]]
        path = "*.json""#;
    let ran = bench.command(&bench.write("w.toml", text), "").run();
    assert_eq!(ran.code, Some(1), "{}", ran.stderr);
    assert!(
        ran.stderr.contains(r#"<b>, =<i> failed at turn 4: the policy's program answered "maybe""#),
        "{}",
        ran.stderr
    );

    let asked = fs::read_to_string(bench.path("asked")).unwrap();
    let asked =
        Vec::from_iter(asked.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let seen = |turn: &Value| {
        json!([
            turn["verdict"],
            turn["paths"],
            turn["processes"][0]["kind"],
            turn["calls"][0]["code"]
        ])
    };
    let [added, removed] =
        ["added", "removed"].map(|kind| json!([{"kind": kind, "path": "/app/a"}]));
    let expected = json!([
        ["filesystem", added, null, 0],
        ["full", added, "started", 0],
        ["filesystem", removed, null, 1],
        ["none", [], null, 0]
    ]);
    assert_eq!(Value::from_iter(asked.iter().map(seen)), expected);

    let page = bench.output("report.html");
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>") && !page.contains("<i>"));
    assert!(bench.output("turns.csv").contains(",'=<i>,"));
}

/// Searches from turn 2, under `turnpoint` and under a shell script that answers for turn `$turn`.
fn search(commands: &[&str], answer: &str, settings: &str) -> Value {
    let bench = Bench::new();
    bench.write("t.json", trace(commands));
    bench.write("mine", format!("turn=0; while read -r _; do turn=$((turn + 1)); {answer}; done"));
    let text =
        "shape = 'search'\nbranches = 2\ncustom.mine = ['sh', 'mine']\n[[trace]]\npath = 't.json'";
    let settings = format!("policies=turnpoint,mine speed=inf {settings}");
    bench.command(&bench.write("w.toml", text), &settings).run().json()["points"][0]["policies"]
        .take()
}

/// A freeze alters such a sleeper too, and the oracle must excuse only that.
fn a_sleeper_that_a_policy_missed_is_not_exact() {
    let start = "python3 -Bc 'import signal, time; signal.signal(10, lambda *_: None); open(\"up\", \"w\"); time.sleep(1e6)' &";
    let asleep = "until test -e up && grep -q ^230 /proc/$!/syscall; do sleep 0.1; done";
    let start = format!("{start} export PID=$!; {asleep}");
    for (second, exact) in [("kill -10 $PID; sleep 0.5; echo > file", 0), ("echo > file", 1)] {
        let policies =
            search(&[&start, second, "true"], "[ $turn = 2 ] && echo filesystem || echo full", "");
        assert_eq!(
            ["turnpoint", "mine"].map(|name| share(&policies[name], "restores_exact")),
            [(1, 1), (exact, 1)],
            "{second}"
        );
    }
}

fn a_restore_that_fails_only_in_the_timed_play_counts() {
    let once = "[ $turn = 2 ] && mkdir once 2>/dev/null && echo filesystem || echo full";
    let policies = search(
        &["echo > held; sleep 999 < held & sleep 0.2", "rm held", "true"],
        once,
        "sandboxes=2",
    );
    assert_eq!(share(&policies["mine"], "restores_exact"), (2, 3));
}

fn bad_input_is_refused_before_anything_runs() {
    let bench = Bench::new();
    let workload = bench.write("w.toml", "[[trace]]\npath = 't.json'");
    let refused =
        |settings: &str, words: &str| bench.command(&workload, settings).run().refused(words);
    refused("", "there is no trace at");
    bench.write("t.json", "[".repeat(100_000));
    refused("", "100 levels");
    fs::File::create(bench.path("t.json")).unwrap().set_len((1 << 30) + 1).unwrap();
    refused("", "1 GiB");
    bench.write("t.json", trace(&["true"]));
    refused("sandboxes=0", "`sandboxes` must be from 1");
    bench.command(&bench.path("t.json"), "").run().refused("a workload is TOML");
    assert!(!bench.path("out").exists());

    refused("policies=x custom.x=['./nonesuch']", "the policy x needs ./nonesuch");
    refused("setup=nonesuch", "cannot prepare t: its `setup` failed: exit 127");
    bench.assert_is_clean();
}

fn the_engine_is_timed_in_every_case() {
    let (bench, mut command) = (Bench::new(), Command::new(setting("BIN")));
    command.args("bench --engine --json --scratch . --rounds 1 --many 2 --rootfs".split(' '));
    let said = command.arg(setting("ROOTFS")).current_dir(bench.0.path()).run().json();
    let figures = said["figures"].as_array().unwrap();
    assert_eq!(figures.len(), 14, "{said}");
    assert!(figures.iter().all(|it| it["ratio"].as_f64().is_some_and(|it| it > 0.0)), "{said}");
    bench.assert_is_clean();
}
