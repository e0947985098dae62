//! Where runc's containers live: a btrfs image like the daemon's, with their trees and checkpoints.

use std::{
    cell::Cell,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::rig::programs::{command, find, run, search_path};

/// The image is sparse.
const POOL_BYTES: u64 = 256 << 30;
const PROGRAMS: [&str; 6] = ["runc", "iptables-restore", "btrfs", "ip", "losetup", "nsenter"];

pub struct Yard {
    folder: PathBuf,
    names: Cell<u64>,
}

impl Yard {
    pub fn check_programs() -> Result<()> {
        for program in PROGRAMS {
            ensure!(
                find(program, Path::new("/")).is_some(),
                "the policies `stock` and `runc` need {program}; leave them out, or run \
                 `apt-get install --no-install-recommends runc iptables btrfs-progs iproute2 mount`"
            );
        }
        Ok(())
    }

    pub async fn make(folder: &Path, criu: &Path) -> Result<Self> {
        let yard = Self { folder: folder.into(), names: Cell::new(0) };
        [folder, &folder.join("bin"), &yard.pool()].into_iter().try_for_each(open_folder)?;
        // Since 1.2, runc looks for CRIU only on `PATH`.
        symlink(criu, folder.join("bin/criu"))?;
        let image = folder.join("pool.img");
        let file = File::create(&image)?;
        file.set_permissions(Permissions::from_mode(0o600))
            .and_then(|()| file.set_len(POOL_BYTES))?;
        run(command("mkfs.btrfs").args(["--nodiscard", "--metadata", "single"]).arg(&image))
            .await?;
        run(command("mount").args(["-o", "loop,noatime,nodiscard"]).arg(&image).arg(yard.pool()))
            .await?;
        let device = run(command("losetup")
            .args(["--noheadings", "--output", "NAME", "--associated"])
            .arg(&image))
        .await?;
        // As for the daemon's image, where the filesystem below allows it.
        let _ = run(command("losetup").args(["--direct-io=on", device.trim()])).await;
        Ok(yard)
    }

    /// Ends every container in `folder`, and unmounts its image.
    pub async fn clear(folder: &Path) -> Result<()> {
        let yard = Self { folder: folder.into(), names: Cell::new(0) };
        for container in fs::read_dir(folder.join("runc")).into_iter().flatten() {
            run(yard.runc().args(["delete", "--force"]).arg(container?.file_name())).await?;
        }
        if let (Ok(outer), Ok(inner)) = (folder.metadata(), yard.pool().metadata())
            && outer.dev() != inner.dev()
        {
            run(command("umount").arg("--lazy").arg(yard.pool())).await?;
        }
        Ok(())
    }

    pub fn pool(&self) -> PathBuf {
        self.folder.join("pool")
    }

    /// An empty folder in the pool. Its name is one that no other run has, so it can name a cgroup.
    pub fn new_folder(&self) -> Result<PathBuf> {
        self.names.update(|count| count + 1);
        let run = self
            .folder
            .parent()
            .and_then(Path::file_name)
            .context("the scratch folder has no name")?;
        let path = self.pool().join(format!("{}-{}", run.display(), self.names.get()));
        open_folder(&path).map(|()| path)
    }

    pub fn runc(&self) -> Command {
        let mut runc = command("runc");
        runc.env("PATH", format!("{}:{}", self.folder.join("bin").display(), search_path()));
        runc.arg("--root").arg(self.folder.join("runc"));
        runc
    }
}

/// A container's root must be able to get in, whatever the umask.
pub fn open_folder(path: &Path) -> Result<()> {
    fs::create_dir(path)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}

pub async fn snapshot(from: &Path, to: &Path) -> Result<()> {
    run(command("btrfs").args(["subvolume", "snapshot"]).args([from, to])).await.map(drop)
}

/// The file data that `new` has and `old` has not.
pub async fn new_bytes(old: &Path, new: &Path) -> Result<u64> {
    let since = async |tree: &Path, generation: u64| {
        run(command("btrfs").args(["subvolume", "find-new"]).arg(tree).arg(generation.to_string()))
            .await
    };
    let marker = since(old, u32::MAX.into()).await?;
    let marker: u64 = marker
        .split_whitespace()
        .last()
        .unwrap_or_default()
        .parse()
        .context("btrfs gave no generation")?;
    // inode 257 file offset 0 len 4096 disk start …
    let length = |line: &str| line.strip_prefix("inode ")?.split(' ').nth(5)?.parse::<u64>().ok();
    Ok(since(new, marker + 1).await?.lines().filter_map(length).sum())
}
