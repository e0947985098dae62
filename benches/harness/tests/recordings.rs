//! Reads the public recordings, which are not part of this repository, and checks them against
//! the counts that their README gives.
//! `TURNPOINT_TEST_SHARED` names the folder that holds `traces`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use libtest_mimic::{Arguments, Trial};
use turnpoint_harness::trace::{Action, Call, Shell, Skip, Trace, Turn};

type Test = fn(&Path);

const TESTS: [(&str, Test); 5] = [
    ("terminal_bench_matches_its_counts", terminal_bench_matches_its_counts),
    ("every_job_that_is_read_was_started", every_job_that_is_read_was_started),
    ("swe_bench_matches_its_counts", swe_bench_matches_its_counts),
    ("other_agents_atif_is_read", other_agents_atif_is_read),
    ("other_formats_are_refused_by_name", other_formats_are_refused_by_name),
];

fn main() -> ExitCode {
    let beside_the_repo = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    let shared = env::var_os("TURNPOINT_TEST_SHARED").map_or_else(beside_the_repo, PathBuf::from);
    let traces = shared.join("traces");
    let absent = !traces.is_dir();
    if absent {
        eprintln!(
            "SKIPPED: the public recordings are not in {}; set TURNPOINT_TEST_SHARED to the \
             folder that holds `traces`",
            traces.display()
        );
    }
    let trials = TESTS.map(|(name, test)| {
        let traces = traces.clone();
        let run = move || {
            test(&traces);
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(absent)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn read(path: &Path) -> Trace {
    Trace::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn read_all(folder: &Path) -> Vec<Trace> {
    fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

fn turns(traces: &[Trace]) -> impl Iterator<Item = &Turn> {
    traces.iter().flat_map(|trace| &trace.turns)
}

fn count_calls(traces: &[Trace], wanted: impl Fn(&Call) -> bool) -> usize {
    traces.iter().flat_map(Trace::calls).filter(|call| wanted(call)).count()
}

fn terminal_bench_matches_its_counts(traces: &Path) {
    let runs = read_all(&traces.join("terminal-bench"));
    assert_eq!((runs.len(), turns(&runs).count()), (16, 482));
    assert_eq!(turns(&runs).filter(|turn| turn.is_todo_only()).count(), 79);
    assert_eq!(count_calls(&runs, |call| call.expected().is_some()), 404);

    // The call with an empty name, and one Write.
    assert_eq!(count_calls(&runs, |call| call.action == Action::Skip(Skip::Failed)), 2);
    assert_eq!(count_calls(&runs, |call| call.action == Action::Skip(Skip::UnknownTool)), 0);
    assert!(runs.iter().all(|run| run.home == "/app" && run.shell == Shell::Homing));

    let mut waits: Vec<_> = turns(&runs).map(|turn| turn.wait.time).collect();
    waits.sort();
    assert_eq!(format!("{:.1}", waits[waits.len() / 2].as_secs_f64()), "4.4");
}

fn every_job_that_is_read_was_started(traces: &Path) {
    let mut reads = 0;
    for run in read_all(&traces.join("terminal-bench")) {
        let mut started = Vec::new();
        for call in run.calls() {
            match &call.action {
                Action::Start { job, .. } => started.extend(job),
                Action::JobOutput { job } => {
                    assert!(started.contains(&job), "{job} is not among {started:?}");
                    reads += 1;
                }
                _ => {}
            }
        }
    }
    assert_eq!(reads, 3);
}

fn swe_bench_matches_its_counts(traces: &Path) {
    let runs = read_all(&traces.join("swe-bench"));
    assert_eq!((runs.len(), turns(&runs).count()), (14, 449));
    assert!(runs.iter().all(|run| run.home == "/testbed" && run.shell == Shell::Fresh));

    // Eleven messages hold several blocks, and so ran nothing.
    let limit = Duration::from_secs(60);
    let limited =
        |call: &Call| matches!(call.action, Action::Run { timeout, .. } if timeout == limit);
    assert_eq!(count_calls(&runs, limited), 438);
    assert_eq!(count_calls(&runs, |call| call.expected() == Some(true)), 408);
    assert_eq!(count_calls(&runs, |call| call.expected() == Some(false)), 30);
}

fn other_agents_atif_is_read(traces: &Path) {
    let terminus = [read(&traces.join("formats/golden-hello-world.terminus-2.json"))];
    assert_eq!((terminus[0].turns.len(), terminus[0].shell), (7, Shell::Lasting));
    assert_eq!(count_calls(&terminus, Call::reaches_sandbox), 5);

    let kimi = [read(&traces.join("formats/nginx-request-logging.claude-code-kimi.json"))];
    assert_eq!(kimi[0].turns.len(), 27);
    assert_eq!(kimi[0].turns[0].wait.time, Duration::from_millis(3798));
    assert_eq!(count_calls(&kimi, Call::reaches_sandbox), 12);
    assert_eq!(count_calls(&kimi, |call| call.expected() == Some(false)), 3);
}

fn other_formats_are_refused_by_name(traces: &Path) {
    for (file, format) in [
        ("basic.json", "OpenHands"),
        ("basic_gui_mode.json", "OpenHands"),
        ("marshmallow-1867.function-calling.traj", "SWE-agent"),
        ("marshmallow-1867.window100.traj", "SWE-agent"),
        ("pydicom-1458.traj", "SWE-agent"),
    ] {
        let error = Trace::read(&traces.join("formats").join(file)).unwrap_err().to_string();
        assert!(error.contains(format), "{file}: {error}");
    }
}
