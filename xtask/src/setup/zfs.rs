//! OpenZFS: its modules and tools for the lab's guest, and the libraries that the helper links to.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::step::{Step, Workshop};
use super::tree;
use crate::layout;

const COMPONENTS: &str = "--components=main,contrib";
pub const MODULE_PACKAGES: &str = "linux-headers-amd64,zfs-dkms,zfsutils-linux";
pub const MODULE_SCRIPT: &str = include_str!("../../lab/zfs.sh");
/// Its libraries run on every host that set-up does, and work with any later module.
const LIBRARY_SUITE: &str = "bookworm";
const LIBRARY_PACKAGE: &str = "libzfslinux-dev";
/// Only OpenZFS's own, so that the helper takes all others from the host.
const LIBRARY_SCRIPT: &str = r#"
mkdir -p "$2"
for name in zfs_core zfs nvpair uutil; do
    cp -L "$1"/lib/x86_64-linux-gnu/lib$name.so.? "$2"
    ln -s "$(basename "$2"/lib$name.so.?)" "$2/lib$name.so"
done
printf 'Name: libzfs_core\nDescription: OpenZFS\nVersion: 2\nLibs: -L${pcfiledir} -lzfs_core\n' \
    >"$2/libzfs_core.pc"
"#;

/// Debian keeps them in `contrib`, which the host's apt may not have, so they are only unpacked.
pub fn libraries_step() -> Step {
    Step {
        name: "libzfs",
        description: "OpenZFS's libraries, to build the ZFS helper with".into(),
        destination: layout::zfs_libraries(),
        packages: tree::HOST_PACKAGES,
        recipe: [LIBRARY_SUITE, LIBRARY_PACKAGE, LIBRARY_SCRIPT].map(str::to_owned).into(),
        works: |directory| directory.join("libzfs_core.so").is_file(),
        make: unpack_libraries,
    }
}

fn unpack_libraries(workshop: &Workshop, directory: &Path) -> Result<()> {
    let packages = workshop.scratch.join("packages");
    let mut unpack = Command::new("mmdebstrap");
    unpack.args(["--mode=root", "--variant=extract", "--format=directory", COMPONENTS]);
    unpack.arg(format!("--include={LIBRARY_PACKAGE}")).arg(LIBRARY_SUITE).arg(&packages);
    workshop.run(&mut unpack)?;
    workshop
        .run(Command::new("sh").args(["-euc", LIBRARY_SCRIPT, "sh"]).arg(packages).arg(directory))
}

/// Builds the modules for that suite's current kernel, which is in `kernel`.
pub fn add_to_kernel(workshop: &Workshop, suite: &str, kernel: &Path) -> Result<()> {
    let [tree, script] = ["zfs", "zfs.sh"].map(|name| workshop.scratch.join(name));
    let mut install = tree::installer();
    // The headers bring their kernel, which would have an initramfs made for nothing.
    install.arg(r#"--essential-hook=chroot "$1" dpkg-divert --local /usr/sbin/update-initramfs"#);
    install.arg(r#"--essential-hook=ln -s /bin/true "$1/usr/sbin/update-initramfs""#);
    install.args([COMPONENTS, &format!("--include={MODULE_PACKAGES}"), suite]).arg(&tree);
    workshop.run(&mut install)?;
    fs::write(&script, MODULE_SCRIPT)?;
    workshop.run(Command::new("sh").arg(script).arg(tree).arg(kernel))
}
