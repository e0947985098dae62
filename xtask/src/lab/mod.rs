//! Runs a suite, or one command, on Debian's kernels in a QEMU guest under software emulation.

mod guest;
pub mod job;
mod kernel;
mod power;
pub mod qemu;

use std::num::NonZeroU32;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

pub use self::guest::Guest;
pub use self::kernel::Kernel;
use crate::build::{self, Built};
use crate::layout::{self, Layout};
use crate::setup::{self, Goal};
use crate::test::runner::{self, Runner};
use crate::test::suite::{self, Suite};
use crate::test::tally::Tally;
use crate::test::{self, timed};

#[derive(Args)]
pub struct Options {
    /// unit, demo, or the name of a file in tests/suites
    #[arg(default_value = "cases")]
    suite: String,
    /// Boot only this kernel [default: each in turn]
    #[arg(long)]
    kernel: Option<Kernel>,
    /// Keep the sandboxes' files on a ZFS pool, which only Linux 6.12 has
    #[arg(long, conflicts_with_all = ["kernel", "power_cuts"])]
    zfs: bool,
    /// Make every sandbox a microVM, with the Firecracker in TURNPOINT_FIRECRACKER or on PATH
    #[arg(long, conflicts_with_all = ["kernel", "power_cuts"])]
    microvm: bool,
    /// Run this shell command as root in place of a suite, and build nothing
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["suite", "release", "arguments"])]
    run: Option<String>,
    /// Build nothing, and take `turnpoint` and the suite's program from this folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["run", "release"])]
    prebuilt: Option<PathBuf>,
    /// In place of a suite, cut the guest's power this many times while a sandbox ends turns
    #[arg(long, value_name = "N", conflicts_with_all = ["suite", "run", "arguments"])]
    power_cuts: Option<NonZeroU32>,
    /// Stop a guest, as a failure, after this long
    #[arg(long, value_name = "MINUTES", default_value_t = 240)]
    timeout: u32,
    #[command(flatten)]
    how: test::How,
}

impl Options {
    fn only_kernel(&self) -> Option<Kernel> {
        self.kernel.or((self.zfs || self.microvm).then_some(Kernel::WITH_ZFS))
    }

    fn set_up(&self, layout: &Layout) -> Result<()> {
        if self.microvm {
            layout::firecracker().and_then(|_| setup::ensure(layout, Goal::Microvm))?;
        }
        let is_one = self.only_kernel() == Some(Kernel::WITH_ZFS);
        setup::ensure(layout, if is_one { Goal::Zfs } else { Goal::Lab })
    }
}

pub fn run(layout: &Layout, options: &Options) -> Result<ExitCode> {
    if let Some(line) = &options.run {
        return Ok(test::sum_up(|tally| run_line(layout, options, line, tally)));
    }
    if let Some(cuts) = options.power_cuts {
        return Ok(test::sum_up(|tally| cut_power(layout, options, cuts.get(), tally)));
    }
    let suite = suite::select(&layout.repository, Some(&options.suite))?.remove(0);
    ensure!(suite != Suite::Lint, "lint needs no guest; run `cargo xtask test lint`");
    Ok(test::sum_up(|tally| run_suite(layout, options, &suite, tally)))
}

fn run_line(layout: &Layout, options: &Options, line: &str, tally: &mut Tally) -> Result<()> {
    options.set_up(layout)?;
    let mut shell = Command::new("bash");
    shell.args(["-c", line]).current_dir(std::env::current_dir()?);
    shell.envs(runner::variables(layout, &options.how)).envs(runner::tools(layout::test_root()));
    on_each_kernel(layout, options, tally, |guest, tally| {
        tally.check("the command", guest.check(&mut shell));
    })
}

fn cut_power(layout: &Layout, options: &Options, cuts: u32, tally: &mut Tally) -> Result<()> {
    options.set_up(layout)?;
    // The demo needs the program, and no test of its own.
    let built = build_for(layout, options, &Suite::Demo)?;
    on_each_kernel(layout, options, tally, |guest, tally| {
        tally.check("power cuts", power::cut(guest, &built.turnpoint, cuts));
    })
}

fn build_for(layout: &Layout, options: &Options, suite: &Suite) -> Result<Built> {
    match &options.prebuilt {
        Some(folder) => prebuilt(layout, &path::absolute(folder)?, suite),
        None => timed("build", || build::workspace(layout, options.how.profile, &suite.targets())),
    }
}

fn run_suite(layout: &Layout, options: &Options, suite: &Suite, tally: &mut Tally) -> Result<()> {
    options.set_up(layout)?;
    let built = build_for(layout, options, suite)?;
    on_each_kernel(layout, options, tally, |guest, tally| {
        let mut doctor = Command::new("sh");
        doctor
            .args([
                "-c",
                r#"uname -r && exec "$0" doctor ${TURNPOINT_TEST_ZFS:+--zfs=$TURNPOINT_TEST_ZFS}"#,
            ])
            .arg(&built.turnpoint);
        // It is not counted when it passes, so that a run which finds no test still fails.
        if let Err(error) = guest.check(&mut doctor) {
            return tally.fail("turnpoint doctor", &error);
        }
        Runner { layout, how: &options.how, built: &built, guest: Some(guest), tally }.run(suite);
    })
}

fn on_each_kernel(
    layout: &Layout,
    options: &Options,
    tally: &mut Tally,
    mut work: impl FnMut(&Guest, &mut Tally),
) -> Result<()> {
    let limit = Duration::from_mins(options.timeout.into());
    let only = options.only_kernel();
    let kernels = only.map_or_else(|| Kernel::value_variants().to_vec(), |one| vec![one]);
    for kernel in kernels {
        let mut guest =
            Guest::prepare(layout, kernel, limit).context("cannot prepare the guest")?;
        if options.zfs {
            guest = guest.with_zfs(match &options.prebuilt {
                Some(folder) => path::absolute(folder)?.join(build::ZFS_HELPER),
                None => build::zfs_helper(layout, options.how.profile)?,
            });
        }
        if options.microvm {
            guest = guest.with_microvms(layout::firecracker()?);
        }
        let title = format!("Linux {kernel}");
        timed(&title, || tally.within(&title, |tally| work(&guest, tally)));
    }
    Ok(())
}

fn prebuilt(layout: &Layout, folder: &Path, suite: &Suite) -> Result<Built> {
    ensure!(*suite != Suite::Unit, "the unit tests are many programs; leave out `--prebuilt`");
    let find = |name: &str| {
        let program = folder.join(name);
        ensure!(program.is_file(), "there is no {}; copy it there", program.display());
        Ok(program)
    };
    let mut tests = Vec::new();
    if let Suite::BlackBox(name) = suite {
        let package = layout.repository.join(suite::PACKAGE);
        tests.push(build::TestProgram { name: name.clone(), package, executable: find(name)? });
    }
    Ok(Built { turnpoint: find("turnpoint")?, tests })
}
