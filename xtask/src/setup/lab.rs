//! What the lab's guest is made of: QEMU, Debian's kernels, and a disk that holds the root trees.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use super::{tree, zfs};
use crate::lab::{Kernel, qemu};
use crate::layout;
use crate::shell::Run;

/// The host's own QEMU is not used: apt may have to remove a package to install it, and its
/// version would vary.
const QEMU_SUITE: &str = "trixie";
const QEMU_PACKAGES: &str = "qemu-system-x86";
const KERNEL_PACKAGES: &str = "busybox-static linux-image-amd64";
const KERNEL_SCRIPT: &str = include_str!("../../lab/kernel.sh");
const INIT_SCRIPT: &str = include_str!("../../lab/init.sh");
/// The file is sparse. Each boot's writes are thrown away, so a journal would only cost time.
const DISK_SIZE: &str = "64G";
const DISK_OPTIONS: &[&str] = &["-t", "ext4", "-O", "^has_journal,^metadata_csum", "-N", "1000000"];

/// All but the older kernel.
pub fn steps() -> [Step; 3] {
    let mut kernel = kernel_step(Kernel::WITH_ZFS, "lab-linux-6.12", |workshop, to| {
        make_kernel(Kernel::WITH_ZFS, workshop, to)?;
        zfs::add_to_kernel(workshop, Kernel::WITH_ZFS.suite(), to)
    });
    kernel.description += ", with OpenZFS built for it";
    kernel.recipe.extend([zfs::MODULE_PACKAGES, zfs::MODULE_SCRIPT].map(str::to_owned));
    [qemu_step(), kernel, disk_step()]
}

pub fn older_kernel_step() -> Step {
    kernel_step(Kernel::Bookworm, "lab-linux-6.1", |workshop, to| {
        make_kernel(Kernel::Bookworm, workshop, to)
    })
}

fn qemu_step() -> Step {
    Step {
        name: "lab-qemu",
        description: "Debian's QEMU, with its libraries".into(),
        destination: layout::lab_qemu(),
        packages: tree::HOST_PACKAGES,
        recipe: vec![QEMU_SUITE.into(), QEMU_PACKAGES.into()],
        works: |tree| qemu::command(tree).arg("-version").succeeds(),
        make: |workshop, tree| unpack(workshop, QEMU_SUITE, QEMU_PACKAGES, tree),
    }
}

fn kernel_step(
    kernel: Kernel,
    name: &'static str,
    make: fn(&Workshop, &Path) -> Result<()>,
) -> Step {
    Step {
        name,
        description: format!("Debian's Linux {kernel}, for the lab's guest"),
        destination: kernel.directory(),
        packages: &["ca-certificates", "debian-archive-keyring", "kmod", "mmdebstrap", "xz-utils"],
        recipe: [kernel.suite(), KERNEL_PACKAGES, KERNEL_SCRIPT, INIT_SCRIPT]
            .map(str::to_owned)
            .into(),
        works: |directory| directory.join("initramfs").is_file(),
        make,
    }
}

fn make_kernel(kernel: Kernel, workshop: &Workshop, directory: &Path) -> Result<()> {
    let [packages, script, init] =
        ["packages", "kernel.sh", "init.sh"].map(|name| workshop.scratch.join(name));
    unpack(workshop, kernel.suite(), KERNEL_PACKAGES, &packages)?;
    fs::write(&script, KERNEL_SCRIPT)?;
    fs::write(&init, INIT_SCRIPT)?;
    workshop.run(Command::new("sh").arg(script).arg(packages).arg(directory).arg(init))
}

/// Unpacks packages and their dependencies, and runs none of their scripts.
pub fn unpack(workshop: &Workshop, suite: &str, packages: &str, to: &Path) -> Result<()> {
    let mut command = Command::new("mmdebstrap");
    command.args(["--mode=root", "--variant=extract", "--format=directory"]);
    workshop.run(command.arg(format!("--include={packages}")).arg(suite).arg(to))
}

fn disk_step() -> Step {
    let mut recipe = tree::test_step().recipe;
    recipe.extend(tree::CASES.recipe());
    recipe.extend([&[DISK_SIZE], DISK_OPTIONS].concat().into_iter().map(str::to_owned));
    Step {
        name: "lab-disk",
        description: "the guest's disk, with the test tree and a smaller one".into(),
        destination: layout::lab_disk(),
        packages: &["e2fsprogs"],
        recipe,
        works: Path::is_file,
        make: make_disk,
    }
}

fn make_disk(workshop: &Workshop, image: &Path) -> Result<()> {
    let content = workshop.scratch.join("content");
    fs::create_dir(&content)?;
    let trees = [layout::test_root(), layout::cases_root()];
    workshop.run(Command::new("cp").arg("--archive").args(trees).arg(&content))?;
    let mut mke2fs = Command::new("mke2fs");
    workshop.run(mke2fs.args(DISK_OPTIONS).arg("-d").arg(content).arg(image).arg(DISK_SIZE))
}
