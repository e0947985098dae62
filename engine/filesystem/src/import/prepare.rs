//! Gives an imported tree what a sandbox's root needs.
//!
//! `/dev` is part of the tree, not a tmpfs, so snapshots cover `/dev/shm` and a dump has no extra
//! mount to save. The devices themselves are bind mounts onto empty files.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps};

use super::{
    bad_entry,
    builder::remove,
    metadata::path_through,
    resolve::{directory_in_root, make_directory},
};
use crate::{Result, context::Context};

const MOUNT_TARGETS: [&str; 7] = ["null", "zero", "full", "random", "urandom", "tty", "init"];
const DEV_DIRECTORIES: [(&str, u32); 3] = [("pts", 0o755), (".empty", 0o755), ("shm", 0o1777)];
const DEV_SYMLINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

pub fn make_root(path: &Path) -> Result<()> {
    let root = File::open(path).on("open", path)?;
    let action = || "set up the root tree's /dev, /proc, /sys, /tmp and /etc/hosts".to_owned();
    make_directories(&root).and_then(|()| fill_dev(&root)).doing(action)?;
    let etc = directory_in_root(&root, b"etc").map_err(|cause| {
        bad_entry(b"etc", format_args!("does not lead to a directory: {cause}"))
    })?;
    // A container engine mounts its own file here, so an image has an empty one or none.
    if path_through(&etc, b"hosts").symlink_metadata().is_ok_and(|hosts| hosts.len() == 0) {
        remove(&etc, b"hosts").doing(action)?;
    }
    unless_present(make_file(&etc, "hosts", HOSTS).and_then(|()| make_timeless(&etc, "hosts")))
        .doing(action)
}

fn make_directories(root: &File) -> io::Result<()> {
    rustix::fs::fchmod(root, Mode::from_raw_mode(0o755))?;
    for name in ["proc", "sys", "dev"] {
        remove(root, name.as_bytes())?;
        make_directory(root, name.as_bytes(), 0o755)?;
    }
    unless_present(make_directory(root, b"tmp", 0o1777))?;
    unless_present(make_directory(root, b"etc", 0o755))
}

fn fill_dev(root: &File) -> io::Result<()> {
    let dev = directory_in_root(root, b"dev")?;
    for name in MOUNT_TARGETS {
        make_file(&dev, name, "").and_then(|()| make_timeless(&dev, name))?;
    }
    for (name, mode) in DEV_DIRECTORIES {
        make_directory(&dev, name.as_bytes(), mode)?;
    }
    for (name, target) in DEV_SYMLINKS {
        rustix::fs::symlinkat(target, &dev, name)?;
        make_timeless(&dev, name)?;
    }
    Ok(())
}

/// So that every host makes the same tree of one image.
fn make_timeless(parent: &File, name: &str) -> io::Result<()> {
    let times =
        Timestamps { last_access: Timespec::default(), last_modification: Timespec::default() };
    Ok(rustix::fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn make_file(parent: &File, name: &str, content: &str) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(parent, name, flags, Mode::RUSR)?);
    rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
    file.write_all(content.as_bytes())
}

fn unless_present(creation: io::Result<()>) -> io::Result<()> {
    match creation {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}
