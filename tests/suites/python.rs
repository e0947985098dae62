//! Each test of the Python package, run by pytest against a real daemon.

use std::{
    path::Path,
    process::{Command, ExitCode},
};

use turnpoint_tests::{Daemon, Run, setting, trial};

fn pytest() -> Command {
    let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("../clients/python");
    let mut pytest = Command::new(setting("PYTHON"));
    pytest
        .args(["-B", "-m", "pytest", "-q"])
        .env("PYTHONPATH", package.join("src"))
        .current_dir(package);
    pytest
}

fn main() -> ExitCode {
    let listed = pytest().arg("--collect-only").run().ok();
    let trials = listed.lines().filter(|line| line.contains("::")).map(|test| {
        let mut pytest = pytest();
        pytest.arg(test);
        trial(test.trim_start_matches("tests/"), move || {
            let said = pytest.env("TURNPOINT_STATE_DIR", &Daemon::shared().state_dir).run().ok();
            assert!(said.lines().last().unwrap().starts_with("1 passed"), "{said}");
        })
    });
    turnpoint_tests::run(trials.collect())
}
