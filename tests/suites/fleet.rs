//! Hosts that share a PostgreSQL and an S3 server, each in a network namespace of its own; and exports.

#[path = "fleet/catalog.rs"]
mod catalog;

use turnpoint_tests::{is_long, pytests, shared, skipped_for_lack_of};

fn main() -> std::process::ExitCode {
    let mut trials = pytests("tests/suites/fleet", |_| {});
    let has_recordings = shared("traces/terminal-bench").is_some();
    trials.retain(|it| !it.name().contains("recorded_runs") || is_long() && has_recordings);
    trials.extend(
        (is_long() && !has_recordings).then(|| skipped_for_lack_of("traces/terminal-bench")),
    );
    turnpoint_tests::run_at_once(Some(8), trials.into_iter().chain(catalog::trials()).collect())
}
