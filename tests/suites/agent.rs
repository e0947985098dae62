//! The LLM proxy, agents inside sandboxes, and what decides where a run goes on. The tests are in Python,
//! as the providers' clients are, and each has a daemon and a scripted provider to itself.

use std::{path::PathBuf, process::ExitCode, sync::OnceLock};

use turnpoint_tests::{is_long, pytests, skipped, tiny_root};

const NEEDS_A_MODEL: &str = "test_clients.py::test_a_real_model_server";

static TINY_ROOT: OnceLock<PathBuf> = OnceLock::new();

fn main() -> ExitCode {
    let root = tiny_root();
    TINY_ROOT.get_or_init(|| root.path().into());
    let mut trials = pytests("tests/suites/agent", |pytest| {
        pytest.envs(TINY_ROOT.get().map(|root| ("TURNPOINT_TEST_TINY_ROOTFS", root)));
    });
    if std::env::var_os("TURNPOINT_TEST_MODEL_URL").is_none() {
        trials.retain(|trial| trial.name() != NEEDS_A_MODEL);
        let why = "TURNPOINT_TEST_MODEL_URL does not name a llama.cpp server";
        trials.extend(is_long().then(|| skipped(NEEDS_A_MODEL, why)));
    }
    turnpoint_tests::run(trials)
}
