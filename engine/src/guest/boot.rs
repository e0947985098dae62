//! Makes a guest that has only its initramfs fit to run a container.

use std::{fs, io, path::Path};

use rustix::{
    mount::{MountFlags, mount, mount_bind, mount_move},
    process::{Resource, Rlimit, chroot, setrlimit},
    system::finit_module,
};

use crate::{Context, Result};

/// The initramfs's folder of kernel modules, which are loaded in the order of their names.
const MODULES: &str = "/modules";

const MOUNTS: [(&str, &str); 5] = [
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("cgroup2", "/sys/fs/cgroup"),
    ("devtmpfs", "/dev"),
    ("tmpfs", "/run"),
];

pub fn set_up() -> Result<()> {
    leave_the_first_mount().context("mount the guest's root")?;
    for (kind, path) in MOUNTS {
        let mounted = fs::create_dir_all(path)
            .and_then(|()| Ok(mount(kind, path, kind, MountFlags::empty(), None)?));
        mounted.context(format!("mount {kind} in the guest"))?;
    }
    let mut modules =
        Vec::from_iter(fs::read_dir(MODULES).into_iter().flatten().flatten().map(|it| it.path()));
    modules.sort();
    for module in modules {
        // One may be for hardware that is not there. What is needed fails later, by its own name.
        if let Err(error) = load(&module) {
            tracing::warn!(module = %module.display(), %error, "a module is not loaded");
        }
    }
    let most = Some(1 << 20);
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .context("raise a limit")?;
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids")
        .context("enable the guest's cgroup controllers")
}

/// A container cannot pivot away from it.
fn leave_the_first_mount() -> io::Result<()> {
    const SECOND: &str = "/second";
    fs::create_dir(SECOND)?;
    mount_bind("/", SECOND)?;
    std::env::set_current_dir(SECOND)?;
    mount_move(".", "/")?;
    chroot(".")?;
    std::env::set_current_dir("/")
}

fn load(module: &Path) -> io::Result<()> {
    finit_module(fs::File::open(module)?, c"", 0)?;
    fs::remove_file(module)
}
