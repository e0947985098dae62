//! Formatting, clippy, ruff, mypy, eslint, tsc, and the freshness of the probe object. Each check counts as one test.

use std::process::Command;

use anyhow::{Context, Result};

use super::tally::Tally;
use crate::layout::{self, Layout};
use crate::shell::Run;
use crate::{build, package, probes};

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

pub fn run(layout: &Layout, long: bool, tally: &mut Tally) {
    if let Err(error) = install_components(layout) {
        return tally.fail("lint", &error);
    }
    tally.check("lint: rustfmt", layout.cargo().args(["fmt", "--all", "--check"]).run());
    let mut clippy = layout.cargo();
    clippy.args(["clippy", "--workspace", "--all-targets"]).args(DENY_WARNINGS);
    tally.check("lint: clippy", clippy.run());
    let mut clippy = build::zfs_helper_cargo(layout, "clippy");
    tally.check("lint: clippy of the ZFS helper", clippy.args(DENY_WARNINGS).run());

    let python = |folder: &str, arguments: &[&str]| {
        let mut python = Command::new(layout::python());
        python.args(["-B", "-m"]).args(arguments).current_dir(layout.repository.join(folder));
        python.env("MYPY_CACHE_DIR", layout.target.join("mypy")).env("RUFF_NO_CACHE", "true").run()
    };
    tally.check("lint: ruff's format", python("", &["ruff", "format", "--check"]));
    tally.check("lint: ruff", python("", &["ruff", "check"]));
    tally.check("lint: mypy", python("clients/python", &["mypy"]));
    tally.check(
        "lint: mypy of the benchmarks",
        python(
            "benches",
            &[
                "mypy",
                "--strict",
                "network/run.py",
                "proxy/latency.py",
                "workloads/every_third_turn.py",
            ],
        ),
    );

    // It takes one module of each name at a time.
    tally.check(
        "lint: mypy of the fleet's benchmarks",
        python("benches/fleet", &["mypy", "--strict", "run.py"]),
    );

    for (title, script) in
        [("prettier", &["format", "--", "--check"][..]), ("eslint", &["lint"]), ("tsc", &["check"])]
    {
        let ran = package::npm(layout)
            .and_then(|mut npm| npm.args(["run", "--silent"]).args(script).run());
        tally.check(&format!("lint: {title}"), ran);
    }

    let format = probes::cargo(layout, "fmt").and_then(|mut cargo| cargo.arg("--check").run());
    tally.check("lint: rustfmt of the probes", format);
    // Only their release profile has the `panic = "abort"` that a `no_std` binary needs.
    let clippy = probes::cargo(layout, "clippy")
        .and_then(|mut cargo| cargo.args(["--locked", "--release"]).args(DENY_WARNINGS).run());
    tally.check("lint: clippy of the probes", clippy);

    tally.check("lint: the probe object is up to date", probes::check(layout));
    if long {
        let title = "lint: a rebuild of the probes gives the same bytes";
        match probes::is_reproducible_here(layout) {
            Ok(true) => tally.check(title, probes::reproduce(layout)),
            Ok(false) => tally.skip(title, "another version of rustc built the object"),
            Err(error) => tally.fail(title, &error),
        }
    }
}

fn install_components(layout: &Layout) -> Result<()> {
    for (verb, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !layout.cargo().args([verb, "--version"]).succeeds() {
            println!("Installing {component} with rustup");
            let added = Command::new("rustup").args(["component", "add", component]).run();
            added.with_context(|| format!("{component} is missing: add it to your toolchain"))?;
        }
    }
    Ok(())
}
