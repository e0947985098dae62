//! The shim's own mount namespace, in which it lays out what a container is made from. The host
//! sees none of these mounts, and they go when the shim does, however it ends.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
};

use rustix::{
    fs::CWD,
    mount::{
        MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change,
        move_mount, open_tree,
    },
    process::{Pid, WaitOptions, waitpid},
    thread::{UnshareFlags, unshare_unsafe},
};
use turnpoint_wire::shim::{INIT_NAME, Launch};

use super::spec::IDS;
use crate::{Context, Result};

/// The state directory is closed to the sandbox's root, who has to be able to reach these.
const STAGE: &str = "/run/turnpoint-stage";
pub const ROOT: &str = "/run/turnpoint-stage/root";
pub const INIT: &str = "/run/turnpoint-stage/init";
pub const BUNDLE: &str = "/run/turnpoint-stage/bundle";

pub fn prepare(launch: &Launch) -> Result<()> {
    lay_out(launch).context("make a mount namespace for the sandbox")?;
    let users = user_namespace(launch.id_base).context("make a user namespace")?;
    mount_mapped(launch, &users).context("mount the sandbox's tree with mapped ids")
}

fn lay_out(launch: &Launch) -> io::Result<()> {
    fs::create_dir_all(STAGE)?;
    // SAFETY: the process has one thread, and its descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount("tmpfs", STAGE, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    fs::create_dir(ROOT)?;
    fs::create_dir(BUNDLE)?;
    fs::copy(launch.directory.join(INIT_NAME), INIT)?;
    fs::set_permissions(INIT, fs::Permissions::from_mode(0o555))
}

/// A namespace with the container's mapping. Only a process can make one, so a child does.
fn user_namespace(id_base: u32) -> io::Result<File> {
    let flags = libc::c_long::from(libc::CLONE_NEWUSER | libc::SIGCHLD);
    // SAFETY: with no new stack this is a fork, of a process with one thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) } as i32;
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(child) = Pid::from_raw(pid) else {
        // SAFETY: it ends the child at once. Its namespace lasts until it is reaped.
        unsafe { libc::_exit(0) }
    };
    let file = |name: &str| format!("/proc/{pid}/{name}");
    let namespace = ["uid_map", "gid_map"]
        .into_iter()
        .try_for_each(|map| fs::write(file(map), format!("0 {id_base} {IDS}")))
        .and_then(|()| File::open(file("ns/user")));
    waitpid(Some(child), WaitOptions::empty())?;
    namespace
}

/// Files keep their own ids on disk, so sandboxes with different ranges can share a snapshot.
fn mount_mapped(launch: &Launch, users: &File) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = open_tree(CWD, &launch.tree, flags)?;
    let attributes = libc::mount_attr {
        // Without `noatime`, a read would move the filesystem's counter.
        attr_set: libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOATIME,
        attr_clr: libc::MOUNT_ATTR__ATIME | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC,
        propagation: libc::MS_PRIVATE,
        userns_fd: users.as_raw_fd() as u64,
    };
    let (fd, size) = (tree.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the call reads an empty string and `size` bytes of attributes.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &attributes,
            size,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(move_mount(&tree, "", CWD, ROOT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
