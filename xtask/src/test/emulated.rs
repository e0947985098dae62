//! The `zfs` and `microvm` suites. Each is several programs, which run in the lab's guests.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};

use super::libtest::Outcome;
use super::tally::Tally;
use super::{How, runner, suite};
use crate::build::{self, Built};
use crate::lab::{Guest, Kernel, job};
use crate::layout::{self, Layout};
use crate::setup::{self, Goal};

type Arguments = &'static [&'static str];
/// Its arguments in the long form, and in the quick one if that runs it.
pub type Program = (&'static str, Arguments, Option<Arguments>);

const NO_QUOTA: Arguments = &["--skip", "a_quota"];
/// Under emulation a test takes about a minute.
pub const ON_ZFS: [Program; 4] = [
    // The filesystem crate's tests.
    ("pools", &["--skip", "btrfs::"], None),
    ("contract", &[], Some(NO_QUOTA)),
    (suite::ZFS, &[], Some(&[])),
    ("cases", &[], None),
];
/// A microVM's quota does not count what its checkpoints keep.
pub const ON_MICROVMS: [Program; 3] = [
    ("contract", NO_QUOTA, Some(NO_QUOTA)),
    (suite::MICROVM, &[], Some(&[])),
    ("cases", &[], None),
];

struct Setting {
    programs: &'static [Program],
    has_zfs: bool,
    firecracker: Option<PathBuf>,
}

const ZFS: Setting = Setting { programs: &ON_ZFS, has_zfs: true, firecracker: None };

/// Builds what it needs.
fn prepare(
    layout: &Layout,
    how: &How,
    built: &Built,
    setting: &Setting,
) -> Result<(Guest, Command)> {
    let minutes =
        if how.long { 240 } else { 20 } * if setting.firecracker.is_some() { 6 } else { 1 };
    let is_second = setting.has_zfs && setting.firecracker.is_some();
    let prepare = if is_second { Guest::prepare_second } else { Guest::prepare };
    let mut guest = prepare(layout, Kernel::WITH_ZFS, Duration::from_mins(minutes))?;
    if setting.has_zfs {
        guest = guest.with_zfs(build::zfs_helper(layout, how.profile)?);
    }
    if let Some(firecracker) = &setting.firecracker {
        guest = guest.with_microvms(firecracker.clone());
    }
    let (mut script, mut shell) = (b"failed=0\n".to_vec(), Command::new("sh"));
    for &(name, long, quick) in setting.programs {
        let Some(arguments) = (if how.long { Some(long) } else { quick }) else { continue };
        let program = built.tests.iter().find(|program| program.name == name);
        let program = program.with_context(|| format!("cargo built no test called {name}"))?;
        let mut command = Command::new(&program.executable);
        command.current_dir(&program.package).args(arguments).args(&how.arguments);
        script.extend([b"(", &job::script(&command)[..], b") || failed=1\n"].concat());
    }
    script.extend(b"exit $failed");
    shell.arg("-c").arg(OsStr::from_bytes(&script));
    shell.envs(runner::variables(layout, how)).envs(runner::tools(layout::cases_root()));
    shell.env("TURNPOINT_TEST_BIN", &built.turnpoint).env("TURNPOINT_TEST_CAUTIOUS", "1");
    Ok((guest, shell))
}

fn run(layout: &Layout, how: &How, built: &Built, setting: &Setting) -> Result<Outcome> {
    let (guest, mut shell) = prepare(layout, how, built, setting)?;
    guest.run(&mut shell)
}

pub fn run_zfs(layout: &Layout, how: &How, built: &Built) -> Result<Outcome> {
    run(layout, how, built, &ZFS)
}

pub fn run_microvm(layout: &Layout, how: &How, built: &Built, tally: &mut Tally) {
    let firecracker = match layout::firecracker() {
        Ok(found) => found,
        Err(why) => return tally.skip(suite::MICROVM, &why.to_string()),
    };
    let ready =
        [Goal::Zfs, Goal::Microvm].into_iter().try_for_each(|goal| setup::ensure(layout, goal));
    if let Err(error) = ready {
        return tally.fail(suite::MICROVM, &error);
    }
    let [on_btrfs, on_zfs] = [false, true].map(|has_zfs| Setting {
        programs: &ON_MICROVMS,
        has_zfs,
        firecracker: Some(firecracker.clone()),
    });
    let (title, prepared) = ("microVMs on ZFS", prepare(layout, how, built, &on_zfs));
    let outcome = beside(title, prepared, || {
        tally.add("microVMs on btrfs", run(layout, how, built, &on_btrfs))
    });
    tally.add(title, outcome);
}

pub fn run_zfs_beside(
    layout: &Layout,
    how: &How,
    built: &Built,
    others: impl FnOnce(),
) -> Result<Outcome> {
    beside(suite::ZFS, prepare(layout, how, built, &ZFS), others)
}

/// A guest keeps only one core busy, so other suites can run meanwhile. Its output comes after theirs.
fn beside(
    title: &str,
    prepared: Result<(Guest, Command)>,
    others: impl FnOnce(),
) -> Result<Outcome> {
    let prepared = prepared.and_then(|it| Ok((it, tempfile::NamedTempFile::new()?)));
    thread::scope(|scope| {
        let running = scope.spawn(|| {
            let (((mut guest, mut shell), log), started) = (prepared?, Instant::now());
            guest.log = Some(log.reopen()?);
            anyhow::Ok((guest.run(&mut shell), log, started.elapsed()))
        });
        others();
        println!("\n== {title}");
        let (outcome, mut log, took) =
            running.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        io::copy(&mut log, &mut io::stdout())?;
        println!("== {title} took {} s, beside the others", took.as_secs());
        outcome
    })
}
