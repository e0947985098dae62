//! The adapters with their real frameworks, MCP, the page in a browser, access, operations, and the packages as
//! installed.

use turnpoint_tests::{is_long, pytests};

fn main() -> std::process::ExitCode {
    let mut trials = pytests("tests/suites/clients", |_| {});
    // It compiles everything anew.
    trials.retain(|trial| is_long() || !trial.name().contains("cargo_install"));
    turnpoint_tests::run(trials)
}
