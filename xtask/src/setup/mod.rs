//! Installs what the demo and the tests need on Debian or Ubuntu.

mod apt;
mod client_tools;
mod criu;
mod download;
mod grpcurl;
mod lab;
mod microvm;
mod python;
mod registry;
mod services;
mod step;
mod tree;
mod zfs;

use std::ffi::OsStr;
use std::path::Path;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;

use self::step::Step;
use crate::layout::{CACHE, Layout};
use crate::shell::{Run, which};
use crate::{cache, root};

/// What to set up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Goal {
    /// Only the kernel that microVMs boot
    Microvm,
    /// Compiling the workspace
    Build,
    /// Also CRIU, btrfs's tools and a small root tree
    Demo,
    /// Also the tests' trees and tools
    Tests,
    /// Also Node.js, Temporal, Prometheus, PostgreSQL, SeaweedFS, containerd and a browser
    Clients,
    /// Also QEMU, Debian 13's kernel with OpenZFS, and a disk for the guest
    Zfs,
    /// Also Debian 12's kernel
    Lab,
}

/// Installs whatever `goal` lacks. It asks for root only if something is missing.
pub fn ensure(layout: &Layout, goal: Goal) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "Turnpoint runs on x86-64 only");
    let plan = Plan::of(goal)?;
    if plan.packages.is_empty() && plan.steps.is_empty() {
        return Ok(());
    }
    plan.announce();
    // These are often in the caller's home directory, and sudo replaces `PATH`.
    let tools: Vec<_> = ["grpcurl", "micromamba"].into_iter().filter_map(which).collect();
    let tools = std::env::join_paths(tools.iter().filter_map(|tool| tool.parent()))?;
    let goal = format!("{goal:?}").to_lowercase();
    root::command(&layout.xtask, &[(crate::shell::EXTRA_PATH, OsStr::new(&tools))])?
        .args(["install", &goal])
        .run()
        .map_err(|_| anyhow!("set-up did not finish; run it again to redo what is missing"))
}

/// The part that runs as root.
pub fn install(goal: Goal) -> Result<()> {
    // SAFETY: the call has no preconditions. A stricter mask would end up in the trees' modes.
    unsafe { libc::umask(0o022) };
    let _lock = cache::lock(Path::new(CACHE))?;
    if goal >= Goal::Zfs {
        // Its disk is made from the test trees, and the steps of one plan run side by side.
        carry_out(Goal::Tests)?;
    }
    carry_out(goal)
}

fn carry_out(goal: Goal) -> Result<()> {
    // Another run may have done some of it while this one waited for the lock.
    let plan = Plan::of(goal)?;
    apt::install(&plan.packages)?;
    let failed = thread::scope(|scope| {
        let running: Vec<_> = plan.steps.iter().map(|step| scope.spawn(|| step.run())).collect();
        let ended = running.into_iter().map(|thread| thread.join().unwrap_or(false));
        ended.filter(|succeeded| !succeeded).count()
    });
    ensure!(failed == 0, "{failed} of {} set-up steps failed", plan.steps.len());
    Ok(())
}

/// What is still missing.
struct Plan {
    packages: Vec<&'static str>,
    steps: Vec<Step>,
}

impl Plan {
    fn of(goal: Goal) -> Result<Self> {
        let mut packages = apt::TO_BUILD.to_vec();
        let mut steps = Vec::new();
        if goal == Goal::Microvm {
            packages.push("libfaketime");
            steps.push(microvm::step());
        }
        if goal >= Goal::Demo {
            packages.extend(apt::TO_RUN);
            steps.extend([criu::step(), tree::demo_step()]);
        }
        if goal >= Goal::Tests {
            packages.extend(apt::TO_TEST);
            steps.extend([
                tree::test_step(),
                tree::cases_step(),
                tree::image_step(),
                grpcurl::step(),
                python::step(),
                registry::step(),
                zfs::libraries_step(),
            ]);
        }
        if goal >= Goal::Clients {
            packages.extend([
                "chromium",
                "containernetworking-plugins",
                "fonts-dejavu-core",
                "systemd",
            ]);
            // Debian's would remove Docker's own.
            packages.extend(crate::shell::which("containerd").is_none().then_some("containerd"));
            steps.extend([client_tools::step(), services::step()]);
        }
        if goal >= Goal::Zfs {
            steps.extend(lab::steps());
        }
        if goal >= Goal::Lab {
            steps.push(lab::older_kernel_step());
        }
        steps.retain(|step| !step.is_done());
        packages.extend(steps.iter().flat_map(|step| step.packages));
        Ok(Self { packages: apt::missing(packages)?, steps })
    }

    fn announce(&self) {
        println!("Set-up will install, as root:");
        if !self.packages.is_empty() {
            println!("  - with apt: {}", self.packages.join(" "));
        }
        for step in &self.steps {
            println!("  - {}, at {}", step.description, step.destination.display());
        }
        println!("docs/development.md says how to remove it all.");
    }
}
