//! The shim's own mount namespace, in which it lays out what a container is made from. The host
//! sees none of these mounts, and they go when the shim does, however it ends.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::Path,
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
    mount::{
        MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change,
        move_mount, open_tree,
    },
    process::{Pid, WaitOptions, waitpid},
    thread::{UnshareFlags, unshare_unsafe},
};
use turnpoint_wire::shim::{INIT_NAME, Launch, Share};

use super::spec::IDS;
use crate::{Context, Result};

/// The state directory is closed to the sandbox's root, who has to be able to reach these.
pub const STAGE: &str = "/run/turnpoint-stage";
pub const ROOT: &str = "/run/turnpoint-stage/root";
pub const INIT: &str = "/run/turnpoint-stage/init";
pub const BUNDLE: &str = "/run/turnpoint-stage/bundle";
pub const ASIDE: &str = "/run/turnpoint-stage/aside";

/// Call after [`lay_out`].
pub fn furnish(launch: &Launch) -> Result<()> {
    copy_init(launch).context("copy the sandbox's init")?;
    mount_tree(launch).context("mount the sandbox's tree with mapped ids")?;
    launch.shares.iter().enumerate().try_for_each(|(index, share)| {
        clear_the_way(&launch.tree, share)
            .and_then(|()| mount_share(launch, share, &share_path(index)))
            .context(format!("share the folder {}", share.host))
    })
}

pub fn share_path(index: usize) -> String {
    format!("{STAGE}/share-{index}")
}

pub fn lay_out() -> io::Result<()> {
    fs::create_dir_all(STAGE)?;
    // SAFETY: the process has one thread, and its descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount("tmpfs", STAGE, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    [ROOT, BUNDLE, ASIDE].into_iter().try_for_each(fs::create_dir)
}

fn copy_init(launch: &Launch) -> io::Result<()> {
    fs::copy(launch.directory.join(INIT_NAME), INIT)?;
    fs::set_permissions(INIT, fs::Permissions::from_mode(0o555))
}

/// Files keep their own ids on disk, so sandboxes with different ranges can share a snapshot.
fn mount_tree(launch: &Launch) -> io::Result<()> {
    let map = format!("0 {} {IDS}", launch.id_base);
    let users = user_namespace([map.clone(), map])?;
    // Without `noatime`, a read would move the filesystem's counter.
    let clear = libc::MOUNT_ATTR__ATIME | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC;
    mount_mapped(&File::open(&launch.tree)?, ROOT, &users, libc::MOUNT_ATTR_NOATIME, clear)
}

/// If a folder above a mount was moved, a file or a symlink may have its name. That is renamed, so
/// that the mount neither fails nor lands elsewhere.
fn clear_the_way(tree: &Path, share: &Share) -> io::Result<()> {
    let mut path = tree.to_owned();
    for name in Path::new(&share.path).iter().skip(1) {
        path.push(name);
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => {}
            Ok(_) => {
                let mut names =
                    (1..).map(|number| path.with_added_extension(format!("aside-{number}")));
                let free = names.find(|name| name.symlink_metadata().is_err());
                return fs::rename(&path, free.unwrap_or_default());
            }
            Err(_) => break,
        }
    }
    Ok(())
}

/// The folder's owner is the sandbox's default user. Every other id in the sandbox is its own id on
/// the host, so a sandbox cannot make a file that belongs to anyone else there.
fn mount_share(launch: &Launch, share: &Share, at: &str) -> io::Result<()> {
    // A sandbox that has a folder above this one could have put a symlink in its way.
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder =
        File::from(openat2(CWD, &share.host, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
    let (found, base) = (folder.metadata()?, launch.id_base);
    let map = |on_disk: u32, inside: u32| {
        if launch.keeps_ids {
            return format!("0 {base} {IDS}");
        }
        let (own, next) = (base + inside, base + inside + 1);
        let ranges = [(on_disk, own, 1), (base, base, inside), (next, next, IDS - inside - 1)];
        let ranges = ranges.into_iter().filter(|&(.., count)| count > 0);
        String::from_iter(ranges.map(|(from, to, count)| format!("{from} {to} {count}\n")))
    };
    let users =
        user_namespace([map(found.uid(), launch.owner.0), map(found.gid(), launch.owner.1)])?;
    let set = libc::MOUNT_ATTR_NOSUID | if share.read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    fs::create_dir(at)?;
    mount_mapped(&folder, at, &users, set, 0).map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidInput => {
            io::Error::other("its filesystem cannot map ids; use `--copy`")
        }
        _ => cause,
    })
}

/// A namespace with these maps of users and groups. Only a process can make one, so a child does.
fn user_namespace(maps: [String; 2]) -> io::Result<File> {
    let flags = libc::c_long::from(libc::CLONE_NEWUSER | libc::SIGCHLD);
    // SAFETY: with no new stack this is a fork, whose child only exits.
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
        .zip(maps)
        .try_for_each(|(name, map)| fs::write(file(name), map))
        .and_then(|()| File::open(file("ns/user")));
    waitpid(Some(child), WaitOptions::empty())?;
    namespace
}

fn mount_mapped(folder: &File, at: &str, users: &File, set: u64, clear: u64) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = open_tree(folder, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NODEV | set,
        attr_clr: clear,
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
    Ok(move_mount(&tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
