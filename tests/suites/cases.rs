//! The public recovery cases, each with one crash and with a crash after every turn.

use std::{
    fs,
    path::Path,
    process::{Command, ExitCode},
};

use turnpoint_tests::{
    Daemon, Run, Trial, on_microvms, setting, shared, skipped_for_lack_of, test_root, trial,
};

fn main() -> ExitCode {
    let Some(folder) = shared("cases") else {
        return turnpoint_tests::run(vec![skipped_for_lack_of("cases")]);
    };
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|ending| ending == "toml"));
    let trials: Vec<_> = files.flat_map(|file| cases_in(&file)).collect();
    assert!(!trials.is_empty(), "{} has no cases", folder.display());
    turnpoint_tests::run(trials)
}

fn cases_in(file: &Path) -> Vec<Trial> {
    let text = fs::read_to_string(file).unwrap();
    let names = text.lines().filter_map(|line| line.strip_prefix("name = \"")?.strip_suffix('"'));
    let trials = names.map(|name| {
        let mut runner = Command::new(file.with_file_name("run"));
        runner.args(["--only", name]).arg(file);
        runner.args(std::env::var_os("TURNPOINT_TEST_CAUTIOUS").map(|_| "--cautious"));
        runner.args(on_microvms().then_some("--create-arg=--runtime=microvm"));
        runner.arg("--bin").arg(setting("BIN")).arg("--rootfs").arg(test_root());
        trial(name, move || {
            let said = runner.env("TURNPOINT_STATE_DIR", &Daemon::shared().state_dir).run().ok();
            assert!(said.ends_with(" passed, 0 failed"), "{said}");
        })
    });
    trials.collect()
}
