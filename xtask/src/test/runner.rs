//! Runs the suites that need a build.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result};

use super::tally::Tally;
use super::{Options, libtest, suite};
use crate::build::{Built, TestProgram};
use crate::layout::{self, Layout};
use crate::shell::Run;
use crate::{demo, root};

pub struct Runner<'a> {
    pub layout: &'a Layout,
    pub options: &'a Options,
    pub built: &'a Built,
    pub tally: &'a mut Tally,
}

impl Runner<'_> {
    pub fn unit(&mut self) {
        for program in &self.built.tests {
            if !self.is_black_box(program) {
                let package = program.package.strip_prefix(&self.layout.repository);
                let package = package.unwrap_or(&program.package).display();
                let title = format!("unit: {} in {package}", program.name);
                println!("-- {title}");
                self.tally.add(&title, self.run_as_root(program, Vec::new()));
            }
        }
        let mut cargo = self.layout.cargo();
        cargo.args(["test", "--workspace", "--doc", "--no-fail-fast", self.options.profile.flag()]);
        cargo.arg("--").args(&self.options.arguments);
        self.tally.add("unit: examples in doc comments", libtest::run(&mut cargo));
    }

    pub fn demo(&mut self) {
        let played = demo::command(self.layout, &self.built.turnpoint).and_then(|mut c| c.run());
        self.tally.check("demo", played);
    }

    pub fn black_box(&mut self, name: &str) {
        let (rootfs, grpcurl) = (layout::test_root(), layout::grpcurl());
        let variables = vec![
            ("TURNPOINT_TEST_BIN", self.built.turnpoint.as_os_str()),
            ("TURNPOINT_TEST_ROOTFS", rootfs.as_os_str()),
            ("TURNPOINT_TEST_GRPCURL", grpcurl.as_os_str()),
        ];
        let outcome = (self.built.tests.iter())
            .find(|program| self.is_black_box(program) && program.name == name)
            .with_context(|| format!("tests/Cargo.toml has no [[test]] named {name}: add one"))
            .and_then(|program| self.run_as_root(program, variables));
        self.tally.add(name, outcome);
    }

    fn is_black_box(&self, program: &TestProgram) -> bool {
        program.package == self.layout.repository.join(suite::PACKAGE)
    }

    fn run_as_root(
        &self,
        program: &TestProgram,
        variables: Vec<(&str, &OsStr)>,
    ) -> Result<libtest::Outcome> {
        let shared = self.layout.repository.parent().unwrap_or(Path::new("/")).join("shared");
        let mut variables = variables;
        variables.push(("CARGO_MANIFEST_DIR", program.package.as_os_str()));
        if shared.is_dir() {
            variables.push(("TURNPOINT_TEST_SHARED", shared.as_os_str()));
        }
        if self.options.long {
            variables.push(("TURNPOINT_TEST_LONG", OsStr::new("1")));
        }
        let mut command = root::command(&program.executable, &variables)?;
        libtest::run(command.current_dir(&program.package).args(&self.options.arguments))
    }
}
