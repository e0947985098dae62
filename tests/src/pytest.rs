//! Runs each of a folder's Python tests as one of a suite's.

use std::{path::Path, process::Command};

use crate::{Run, Trial, postgres, setting, trial};

/// `folder` is relative to the repository. `prepare` is called as each test starts.
pub fn pytests(folder: &str, prepare: fn(&mut Command)) -> Vec<Trial> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pytest = || {
        let mut pytest = Command::new(setting("PYTHON"));
        pytest.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--rootdir", "."]);
        // The frameworks' plugins take seconds to load.
        pytest.env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1");
        pytest
            .env(
                "PYTHONPATH",
                std::env::join_paths(
                    ["benches/fleet", "clients/python/src", "tests/python"]
                        .map(|it| repository.join(it)),
                )
                .unwrap(),
            )
            .current_dir(repository.join(folder));
        pytest
    };
    let listed = pytest().arg("--collect-only").run().ok();
    let trials = listed.lines().filter(|line| line.contains("::")).map(|test| {
        let mut pytest = pytest();
        pytest.arg(test);
        trial(test.trim_start_matches("tests/"), move || {
            prepare(&mut pytest);
            pytest.envs(
                postgres::is_everywhere().then(|| ("TURNPOINT_CATALOG", postgres::database())),
            );
            let said = pytest.run().ok();
            assert!(said.lines().last().unwrap().starts_with("1 passed"), "{said}");
        })
    });
    trials.collect()
}
