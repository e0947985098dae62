//! Reads the public recordings, which are not part of this repository, and checks them against
//! the counts that their README gives.
//! `TURNPOINT_TEST_SHARED` names the folder that holds `traces`.

mod mutation;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use libtest_mimic::{Arguments, Trial};
use turnpoint_harness::trace::{Action, Call, Shell, Skip, Trace, Turn};

type Test = fn(&Path);

const TESTS: [(&str, Test); 7] = [
    ("terminal_bench_matches_its_counts", terminal_bench_matches_its_counts),
    ("every_job_that_is_read_was_started", every_job_that_is_read_was_started),
    ("swe_bench_matches_its_counts", swe_bench_matches_its_counts),
    ("other_agents_atif_is_read", other_agents_atif_is_read),
    ("swe_agent_is_read", swe_agent_is_read),
    ("openhands_is_read", openhands_is_read),
    ("no_mutation_of_a_sample_is_fatal", no_mutation_of_a_sample_is_fatal),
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
    assert!(runs.iter().all(|run| run.unplayable().is_empty()));
    assert!(runs.iter().all(|run| run.home == "/app" && run.shell == Shell::Homing));

    let mut waits: Vec<_> = turns(&runs).map(|turn| turn.wait.unwrap().time).collect();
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
    assert_eq!(kimi[0].turns[0].wait.unwrap().time, Duration::from_millis(3798));
    assert_eq!(count_calls(&kimi, Call::reaches_sandbox), 12);
    assert_eq!(count_calls(&kimi, |call| call.expected() == Some(false)), 3);
}

fn tools(trace: &Trace) -> String {
    let shown = trace
        .calls()
        .map(|call| format!("{}{}", if call.reaches_sandbox() { "" } else { "-" }, call.tool));
    Vec::from_iter(shown).join(" ")
}

fn swe_agent_is_read(traces: &Path) {
    let marshmallow = "create edit bash bash find_file open -edit edit bash bash submit";
    for (file, home, expected) in [
        ("marshmallow-1867.function-calling.traj", "/testbed", marshmallow),
        ("marshmallow-1867.window100.traj", "/marshmallow-code__marshmallow", marshmallow),
        (
            "pydicom-1458.traj",
            "/pydicom__pydicom",
            "create edit bash find_file open -edit -edit -edit edit bash bash submit",
        ),
    ] {
        let trace = read(&traces.join("formats").join(file));
        assert_eq!((&*trace.home, &*tools(&trace)), (home, expected), "{file}");
        assert!(trace.unplayable().is_empty() && trace.submission.is_some(), "{file}");
    }
    let trace = read(&traces.join("formats/marshmallow-1867.window100.traj"));
    let Action::Lines { path, keep: 1474, drop: 1, text } = &trace.turns[7].calls[0].action else {
        panic!()
    };
    assert!(
        path.ends_with("/src/marshmallow/fields.py")
            && text.starts_with("        return int(round(")
    );
}

fn openhands_is_read(traces: &Path) {
    let [basic, gui] =
        ["basic", "basic_gui_mode"].map(|name| read(&traces.join(format!("formats/{name}.json"))));
    assert_eq!([tools(&basic), tools(&gui)], ["edit -finish", "run edit edit run -message"]);
    assert_eq!(basic.turns[0].wait.unwrap().time, Duration::from_millis(16_864));
    let Action::Write { content, .. } = &basic.turns[0].calls[0].action else { panic!() };
    assert!(content.starts_with(b"import random\n"));
    // Its server never exits.
    assert!(matches!(gui.turns[3].calls[0].action, Action::Start { .. }));
}

fn no_mutation_of_a_sample_is_fatal(traces: &Path) {
    for entry in fs::read_dir(traces.join("formats")).unwrap() {
        mutation::fuzz(&fs::read(entry.unwrap().path()).unwrap(), 20);
    }
}
