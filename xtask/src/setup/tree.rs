//! The Debian root trees that the demo's and the tests' sandboxes start from.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use crate::layout;

const SUITE: &str = "bookworm";
const OPTIONS: &[&str] = &[
    "--mode=root",
    "--variant=minbase",
    "--format=directory",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/*",
];
pub const HOST_PACKAGES: &[&str] = &["ca-certificates", "debian-archive-keyring", "mmdebstrap"];
const COMMON_HOOK: &str = include_str!("../../trees/common.sh");
const NPM_HOOK: &str = include_str!("../../trees/npm.sh");

pub struct Tree {
    /// Separated by spaces.
    packages: &'static str,
    /// Shell scripts, run in this order once the packages are in.
    hooks: &'static [&'static str],
}

const DEMO: Tree = Tree { packages: "curl procps python3", hooks: &[COMMON_HOOK] };

/// What the recovery cases and the recorded agents expect to find.
const TEST: Tree = Tree {
    packages: "ca-certificates curl gcc git iproute2 libc6-dev nginx nodejs npm openssh-client \
               openssh-server openssl procps python-is-python3 python3 redis-server rsync rustc \
               sqlite3 tmux util-linux",
    hooks: &[NPM_HOOK, COMMON_HOOK],
};

/// Small enough to push to a registry in each run.
const IMAGE: Tree = Tree { packages: "curl git python3-pip", hooks: &[COMMON_HOOK] };

/// Only what the recovery cases and most suites need. Each new sandbox walks its tree, and the test
/// tree's 40,000 files would take half of a run.
pub const CASES: Tree =
    Tree { packages: "curl git procps python3 redis-server sqlite3 tmux", hooks: &[COMMON_HOOK] };

pub fn demo_step() -> Step {
    Step {
        name: "demo-root",
        description: "a small Debian tree for the demo".into(),
        destination: layout::demo_root(),
        packages: HOST_PACKAGES,
        recipe: DEMO.recipe(),
        works: is_a_tree,
        make: |workshop, root| DEMO.make(workshop, root),
    }
}

pub fn test_step() -> Step {
    Step {
        name: "test-root",
        description: "a Debian tree for the tests, with compilers and servers".into(),
        destination: layout::test_root(),
        packages: HOST_PACKAGES,
        recipe: TEST.recipe(),
        works: is_a_tree,
        make: |workshop, root| TEST.make(workshop, root),
    }
}

pub fn cases_step() -> Step {
    Step {
        name: "cases-root",
        description: "a smaller one, for the quick forms".into(),
        destination: layout::cases_root(),
        packages: HOST_PACKAGES,
        recipe: CASES.recipe(),
        works: is_a_tree,
        make: |workshop, root| CASES.make(workshop, root),
    }
}

pub fn image_step() -> Step {
    Step {
        name: "image-root",
        description: "a Debian tree with pip and git, to make an image of".into(),
        destination: layout::image_root(),
        packages: HOST_PACKAGES,
        recipe: IMAGE.recipe(),
        works: is_a_tree,
        make: |workshop, root| IMAGE.make(workshop, root),
    }
}

/// mmdebstrap mounts the host's /dev, /proc and /sys in the tree. In a namespace of their own those
/// mounts die with it, so removing a half-made tree can never reach into them.
pub fn installer() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "mmdebstrap"]).args(OPTIONS);
    command
}

fn is_a_tree(root: &Path) -> bool {
    root.join("usr/bin/bash").is_file() && root.join("app").is_dir()
}

impl Tree {
    pub fn recipe(&self) -> Vec<String> {
        let parts = [&[SUITE, self.packages], OPTIONS, self.hooks].concat();
        parts.into_iter().map(str::to_owned).collect()
    }

    /// mmdebstrap keeps packages from starting their daemons.
    pub fn make(&self, workshop: &Workshop, root: &Path) -> Result<()> {
        let mut command = installer();
        command.arg(format!("--include={}", self.packages));
        for (index, hook) in self.hooks.iter().enumerate() {
            let script = workshop.scratch.join(format!("hook-{index}.sh"));
            fs::write(&script, hook)?;
            command.arg(format!("--customize-hook=sh {} \"$1\"", script.display()));
        }
        workshop.run(command.arg(SUITE).arg(root))
    }
}
