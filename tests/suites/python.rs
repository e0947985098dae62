//! Each test of the Python package, run by pytest against a real daemon.

use std::process::ExitCode;

use turnpoint_tests::{Daemon, pytests};

fn main() -> ExitCode {
    turnpoint_tests::run(pytests("clients/python", |pytest| {
        pytest.env("TURNPOINT_STATE_DIR", &Daemon::shared().state_dir);
    }))
}
