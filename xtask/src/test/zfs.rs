//! The `zfs` suite: several programs, on a pool in one of the lab's guests.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::resume_unwind;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};

use super::libtest::Outcome;
use super::{How, runner, suite};
use crate::build::{self, Built};
use crate::lab::{Guest, Kernel, job};
use crate::layout::{self, Layout};

type Arguments = &'static [&'static str];

/// Each program, and its arguments in the long form and in the quick one, if that runs it. Under
/// emulation a test takes about a minute.
pub const PROGRAMS: [(&str, Arguments, Option<Arguments>); 4] = [
    // The filesystem crate's tests.
    ("pools", &["--skip", "btrfs::"], None),
    ("contract", &[], Some(&["--skip", "a_quota"])),
    (suite::ZFS, &[], Some(&[])),
    ("cases", &[], None),
];

/// Builds what it needs.
fn prepare(layout: &Layout, how: &How, built: &Built) -> Result<(Guest, Command)> {
    let helper = build::zfs_helper(layout, how.profile)?;
    let limit = Duration::from_mins(if how.long { 240 } else { 20 });
    let guest = Guest::prepare(layout, Kernel::WITH_ZFS, limit)?.with_zfs(helper);
    let mut script = b"failed=0\n".to_vec();
    for (name, long, quick) in PROGRAMS {
        let Some(arguments) = (if how.long { Some(long) } else { quick }) else { continue };
        let program = built.tests.iter().find(|program| program.name == name);
        let program = program.with_context(|| format!("cargo built no test called {name}"))?;
        let mut command = Command::new(&program.executable);
        command.current_dir(&program.package).args(arguments).args(&how.arguments);
        script.extend([b"(", &job::script(&command)[..], b") || failed=1\n"].concat());
    }
    script.extend(b"exit $failed");
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(OsStr::from_bytes(&script));
    shell.envs(runner::variables(layout, how)).envs(runner::tools(layout::cases_root()));
    shell.env("TURNPOINT_TEST_BIN", &built.turnpoint).env("TURNPOINT_TEST_CAUTIOUS", "1");
    Ok((guest, shell))
}

pub fn run(layout: &Layout, how: &How, built: &Built) -> Result<Outcome> {
    let (guest, mut shell) = prepare(layout, how, built)?;
    guest.run(&mut shell)
}

/// The guest keeps only one core busy, so other suites can run meanwhile. Its output comes after theirs.
pub fn run_beside(
    layout: &Layout,
    how: &How,
    built: &Built,
    others: impl FnOnce(),
) -> Result<Outcome> {
    let prepared =
        prepare(layout, how, built).and_then(|it| Ok((it, tempfile::NamedTempFile::new()?)));
    thread::scope(|scope| {
        let running = scope.spawn(|| {
            let (((mut guest, mut shell), log), started) = (prepared?, Instant::now());
            guest.log = Some(log.reopen()?);
            anyhow::Ok((guest.run(&mut shell), log, started.elapsed()))
        });
        others();
        println!("\n== {}", suite::ZFS);
        let (outcome, mut log, took) =
            running.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        io::copy(&mut log, &mut io::stdout())?;
        println!("== {} took {} s, beside the others", suite::ZFS, took.as_secs());
        outcome
    })
}
