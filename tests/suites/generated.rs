//! Seeded turns, crashes, rewinds and forks, with the oracle judging each.
//!
//! `TURNPOINT_TEST_SEEDS=100..200` plays other episodes, and `TURNPOINT_TEST_EPISODE='WORDS'` one
//! that a failure printed. `TURNPOINT_TEST_NO_SHRINK=1` saves the time that shrinking takes.

mod generator {
    pub mod player;
    pub mod script;
    pub mod shrink;
}

use std::{
    env, fs,
    ops::Range,
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
};

use generator::{
    player::{Failure, Tally, play},
    script::{ACTOR, episode, verbs},
    shrink::shrink,
};
use turnpoint_tests::{Daemon, Run, is_long, scratch, suite};

suite![no_verdict_misses_and_every_restore_is_exact, a_real_miss_is_found_and_shrunk];

const TURNS_EACH: usize = 50;
const PLAYERS: usize = 3;

fn actors_root() -> tempfile::TempDir {
    let root = scratch();
    fs::create_dir(root.path().join("w")).unwrap();
    let libraries = Command::new("ldd").arg(ACTOR).run().ok();
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    Command::new("cp")
        .args(["--parents", "--dereference"])
        .args(libraries)
        .arg(root.path())
        .run()
        .ok();
    Command::new("strip").arg(ACTOR).arg("-o").arg(root.path().join("actor")).run().ok();
    root
}

fn auditing_daemon() -> Arc<Daemon> {
    Daemon::start_in(None, &["--audit", "1", "--pool-size", "1G", "--checkpoint-workers", "4"])
}

fn shrunk(daemon: &Arc<Daemon>, root: &Path, words: &[String], failure: &Failure) -> Vec<String> {
    let may_shrink = env::var_os("TURNPOINT_TEST_NO_SHRINK").is_none();
    shrink(words[..failure.played].to_vec(), |words| {
        may_shrink
            && play(daemon, root, words, &mut Tally::new())
                .is_err_and(|again| again.kind == failure.kind)
    })
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var("TURNPOINT_TEST_SEEDS").ok()?;
    let (first, end) = text.split_once("..").expect("seeds such as 100..200");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

fn no_verdict_misses_and_every_restore_is_exact() {
    let (daemon, root) = (auditing_daemon(), actors_root());
    if let Ok(words) = env::var("TURNPOINT_TEST_EPISODE") {
        let words: Vec<_> = words.split_whitespace().map(String::from).collect();
        let played = play(&daemon, root.path(), &words, &mut Tally::new());
        return played.unwrap_or_else(|failure| panic!("{}: {}", failure.kind, failure.detail));
    }
    let seeds = Mutex::new(chosen_seeds().unwrap_or(0..if is_long() { 440 } else { 10 }));
    let (total, failures) = (Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let play_on = || {
        while let Some(seed) = { seeds.lock().unwrap().next() } {
            let (words, mut tally) = (episode(seed, TURNS_EACH), Tally::new());
            if let Err(failure) = play(&daemon, root.path(), &words, &mut tally) {
                eprintln!("seed {seed}: {}: {}", failure.kind, failure.detail);
                failures.lock().unwrap().push((words, failure));
            }
            let mut total = total.lock().unwrap();
            tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
        }
    };
    std::thread::scope(|scope| (0..PLAYERS).for_each(|_| _ = scope.spawn(play_on)));

    let (total, failures) = (total.into_inner().unwrap(), failures.into_inner().unwrap());
    eprintln!(
        "{:#?}",
        Tally::from_iter(total.clone().into_iter().filter(|it| !it.0.starts_with("verb ")))
    );
    if let Some((words, failure)) = failures.iter().min_by_key(|(_, failure)| failure.played) {
        let words = shrunk(&daemon, root.path(), words, failure).join(" ");
        panic!("{} failed; {} in TURNPOINT_TEST_EPISODE='{words}'", failures.len(), failure.kind);
    }
    let counters = &daemon.cli(&["status", "--json"]).json()["counters"];
    for counter in ["verdicts_missed", "restores_inexact", "audits_failed", "missed_by_probes"] {
        assert_eq!(counters[counter], 0, "{counter}");
    }
    if chosen_seeds().is_none() {
        covers_enough(&total);
    }
}

fn covers_enough(total: &Tally) {
    let count = |what: &str| total.get(what).copied().unwrap_or(0);
    let (turns, restores) = if is_long() { (20_000, 2_000) } else { (400, 40) };
    assert!(count("turns") >= turns && count("restores") >= restores);
    for kind in ["VERDICT_NONE", "VERDICT_FILESYSTEM", "VERDICT_PROCESS", "VERDICT_FULL", "raced"] {
        assert!(count(kind) * 10 >= count("turns"), "too few were {kind}");
    }
    assert!(
        count("not judged") <= count("files only") && count("files only") * 10 <= count("turns")
    );
    // A kernel may be built without the 32-bit ABI.
    for verb in verbs().values().flatten().filter(|verb| is_long() && *verb != "chmod-32-bit") {
        assert!(count(&format!("verb {verb}")) > 0, "{verb} never worked");
    }
}

fn a_real_miss_is_found_and_shrunk() {
    let (daemon, root) = (auditing_daemon(), actors_root());
    let words =
        "p.create.1.2 turn p.start.0.4 p.mkdir.2.0 turn p.cat.0.0 meddle p.ps.0.0 turn crash";
    let words: Vec<_> = words.split(' ').map(String::from).collect();
    let failure = play(&daemon, root.path(), &words, &mut Tally::new()).unwrap_err();
    assert_eq!(failure.kind, "a miss");
    assert!(failure.detail.contains("memory at 70000000"), "{}", failure.detail);
    assert_eq!(
        shrunk(&daemon, root.path(), &words, &failure).join(" "),
        "p.start.0.4 turn meddle turn"
    );
}
