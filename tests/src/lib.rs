//! What the black-box suites share. They drive the built binary, as root, on the real kernel;
//! `cargo xtask test` gives them their variables.

mod criu;
mod daemon;
pub mod oci;
pub mod postgres;
mod process;
mod pytest;
mod roots;
mod sandbox;
pub mod shell_keeper;
mod tripwire;

use std::{
    path::PathBuf,
    process::ExitCode,
    sync::LazyLock,
    time::{Duration, Instant},
};

pub use criu::SteeredCriu;
pub use daemon::Daemon;
pub use libtest_mimic::Trial;
pub use process::{Ran, Run, Running, through};
pub use pytest::pytests;
pub use roots::{test_root, tiny_root};
pub use sandbox::{Sandbox, UNSAVEABLE, sandbox};
pub use tripwire::Tripwire;

/// Only a hang takes this long. No test passes or fails by how fast something is.
/// The lab's emulated guest asks for more.
static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    let seconds = std::env::var("TURNPOINT_TEST_PATIENCE_S")
        .map_or(Ok(if is_long() { 1200 } else { 300 }), |text| text.parse());
    Duration::from_secs(seconds.expect("TURNPOINT_TEST_PATIENCE_S is not a whole number"))
});

/// Makes `main` from a list of test functions.
#[macro_export]
macro_rules! suite {
    ($($test:ident),* $(,)? $(; long: $($long:ident),*)?) => {
        fn main() -> std::process::ExitCode {
            let quick = vec![$($crate::trial(stringify!($test), $test)),*];
            let long = vec![$($($crate::trial(stringify!($long), $long)),*)?];
            let long = long.into_iter().filter(|_| $crate::is_long());
            $crate::run(quick.into_iter().chain(long).collect())
        }
    };
}

pub fn trial(name: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

pub fn run(trials: Vec<Trial>) -> ExitCode {
    run_at_once(None, trials)
}

/// For tests that mostly wait.
pub fn run_at_once(threads: Option<usize>, trials: Vec<Trial>) -> ExitCode {
    let mut arguments = libtest_mimic::Arguments::from_args();
    arguments.test_threads = arguments.test_threads.or(threads);
    let conclusion = libtest_mimic::run(&arguments, trials);
    daemon::stop_shared();
    postgres::stop();
    conclusion.exit_code()
}

/// Stands for tests that need the public data, when it is absent.
pub fn skipped_for_lack_of(what: &str) -> Trial {
    skipped(what, &format!("there is no {what} in a `shared` folder beside the repository"))
}

/// Stands for a test that cannot run here.
pub fn skipped(name: &str, why: &str) -> Trial {
    eprintln!("SKIPPED: {why}");
    Trial::test(name, || Err("it cannot run here".into())).with_ignored_flag(true)
}

pub fn setting(name: &str) -> PathBuf {
    let name = format!("TURNPOINT_TEST_{name}");
    std::env::var_os(&name)
        .unwrap_or_else(|| panic!("{name} is not set; run `cargo xtask test`"))
        .into()
}

pub fn shared(folder: &str) -> Option<PathBuf> {
    let shared = PathBuf::from(std::env::var_os("TURNPOINT_TEST_SHARED")?);
    Some(shared.join(folder)).filter(|path| path.is_dir())
}

/// The dataset under which every daemon keeps its files, if they are not on btrfs.
pub fn zfs() -> Option<String> {
    std::env::var("TURNPOINT_TEST_ZFS").ok()
}

/// Whether every sandbox is one.
pub fn on_microvms() -> bool {
    std::env::var_os("TURNPOINT_TEST_MICROVMS").is_some()
}

pub fn is_long() -> bool {
    std::env::var_os("TURNPOINT_TEST_LONG").is_some()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < *PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Not under `/tmp`, which may be in memory.
pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("turnpoint-test-").tempdir_in("/var/tmp").unwrap()
}
