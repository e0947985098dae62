//! Runs the suites that need a build.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::suite::{self, Suite};
use super::tally::Tally;
use super::{How, emulated, libtest, timed};
use crate::build::{Built, TestProgram};
use crate::lab::Guest;
use crate::layout::{self, Layout};
use crate::shell::Run;
use crate::{demo, package, root};

/// For a compiler, or for servers that the smaller tree lacks.
const NEED_THE_TEST_TREE: [&str; 3] = ["isolation", "network", "recordings"];

type Variables = Vec<(&'static str, OsString)>;

pub struct Runner<'a> {
    pub layout: &'a Layout,
    pub how: &'a How,
    pub built: &'a Built,
    /// Where the programs run, if not on this machine.
    pub guest: Option<&'a Guest>,
    pub tally: &'a mut Tally,
}

impl Runner<'_> {
    pub fn run(&mut self, suite: &Suite) {
        match suite {
            Suite::Lint => {}
            Suite::Unit => timed(suite.name(), || self.unit()),
            Suite::Demo => timed(suite.name(), || self.demo()),
            Suite::BlackBox(name) if name == suite::ZFS && self.guest.is_none() => {
                timed(name, || {
                    self.tally.add(name, emulated::run_zfs(self.layout, self.how, self.built))
                });
            }
            Suite::BlackBox(name) if name == suite::MICROVM && self.guest.is_none() => {
                timed(name, || {
                    emulated::run_microvm(self.layout, self.how, self.built, self.tally)
                });
            }
            Suite::BlackBox(name) if name == suite::FLEET => timed(name, || {
                self.black_box(name, false);
                let count = if self.how.long { suite::ON_POSTGRES.len() } else { 1 };
                suite::ON_POSTGRES[..count].iter().for_each(|it| self.black_box(it, true));
            }),
            Suite::BlackBox(name) => timed(name, || self.black_box(name, false)),
        }
    }

    fn unit(&mut self) {
        for program in &self.built.tests {
            if !self.is_black_box(program) {
                let package = program.package.strip_prefix(&self.layout.repository);
                let package = package.unwrap_or(&program.package).display();
                let title = format!("unit: {} in {package}", program.name);
                println!("-- {title}");
                self.tally.add(&title, self.run_as_root(program, Vec::new()));
            }
        }
        if self.guest.is_none() {
            self.doc_examples();
        }
    }

    fn doc_examples(&mut self) {
        let mut cargo = self.layout.cargo();
        cargo.args(["test", "--workspace", "--doc", "--no-fail-fast", self.how.profile.flag()]);
        cargo.arg("--").args(&self.how.arguments);
        self.tally.add("unit: examples in doc comments", libtest::run(&mut cargo));
    }

    fn demo(&mut self) {
        let turnpoint = &self.built.turnpoint;
        let played = match self.guest {
            Some(guest) => guest.check(Command::new(&self.layout.xtask).arg("play").arg(turnpoint)),
            None => demo::command(self.layout, turnpoint).and_then(|mut play| play.run()),
        };
        self.tally.check("demo", played);
    }

    /// On PostgreSQL, it is the quick form that runs.
    fn black_box(&mut self, name: &str, on_postgres: bool) {
        let is_long = self.how.long && !on_postgres;
        let is_emulated_cases = self.guest.is_some() && name == "cases";
        let is_large = NEED_THE_TEST_TREE.contains(&name) || is_long && self.guest.is_none();
        let rootfs = if is_large { layout::test_root() } else { layout::cases_root() };
        let mut variables = tools(rootfs);
        variables.push(("TURNPOINT_TEST_BIN", self.built.turnpoint.clone().into()));
        if on_postgres {
            println!("-- {name}, on PostgreSQL");
            variables.push(("TURNPOINT_TEST_ON_POSTGRES", "1".into()));
        }
        if is_emulated_cases {
            variables.push(("TURNPOINT_TEST_CAUTIOUS", "1".into()));
        }
        if name == suite::CLIENTS {
            let out = self.layout.target.join("test-packages");
            self.tally.check(
                "clients: packaging",
                package::make(self.layout, &self.built.turnpoint, self.how.profile, &out),
            );
            variables.push(("TURNPOINT_TEST_PACKAGES", out.into()));
            variables.push(("TURNPOINT_TEST_CLIENT_TOOLS", layout::client_tools().into()));
            variables.push(("TURNPOINT_TEST_CARGO", self.layout.cargo().get_program().into()));
        }
        let outcome = (self.built.tests.iter())
            .find(|program| self.is_black_box(program) && program.name == name)
            .with_context(|| format!("tests/Cargo.toml has no [[test]] named {name}: add one"))
            .and_then(|program| self.run_as_root(program, variables));
        self.tally
            .add(&format!("{name}{}", if on_postgres { ", on PostgreSQL" } else { "" }), outcome);
    }

    fn is_black_box(&self, program: &TestProgram) -> bool {
        program.package == self.layout.repository.join(suite::PACKAGE)
    }

    fn run_as_root(&self, program: &TestProgram, mut given: Variables) -> Result<libtest::Outcome> {
        given.extend(variables(self.layout, self.how));
        if given.iter().any(|it| it.0 == "TURNPOINT_TEST_ON_POSTGRES") {
            given.retain(|it| it.0 != "TURNPOINT_TEST_LONG");
        }
        given.push(("CARGO_MANIFEST_DIR", program.package.clone().into()));
        if let Some(guest) = self.guest {
            let mut command = Command::new(&program.executable);
            return guest
                .run(command.envs(given).current_dir(&program.package).args(&self.how.arguments));
        }
        let given: Vec<_> = given.iter().map(|(name, value)| (*name, value.as_os_str())).collect();
        let mut command = root::command(&program.executable, &given)?;
        libtest::run(command.current_dir(&program.package).args(&self.how.arguments))
    }
}

/// What every test program is given.
pub fn variables(layout: &Layout, how: &How) -> Variables {
    let shared = layout.repository.parent().unwrap_or(Path::new("/")).join("shared");
    let mut variables = Vec::new();
    if shared.is_dir() {
        variables.push(("TURNPOINT_TEST_SHARED", shared.into()));
    }
    if how.long {
        variables.push(("TURNPOINT_TEST_LONG", "1".into()));
    }
    variables
}

/// What set-up made for the black-box suites.
pub fn tools(rootfs: PathBuf) -> Variables {
    vec![
        ("TURNPOINT_TEST_ROOTFS", rootfs.into()),
        ("TURNPOINT_TEST_LARGE_ROOTFS", layout::test_root().into()),
        ("TURNPOINT_TEST_DEMO_ROOTFS", layout::demo_root().into()),
        ("TURNPOINT_TEST_IMAGE_ROOTFS", layout::image_root().into()),
        ("TURNPOINT_TEST_PYTHON", layout::python().into()),
        ("TURNPOINT_TEST_REGISTRY", layout::registry().into()),
        ("TURNPOINT_TEST_SERVICES", layout::services().into()),
        ("TURNPOINT_TEST_GRPCURL", layout::grpcurl().into()),
    ]
}
