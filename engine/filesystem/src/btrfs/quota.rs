//! Disk quotas, as btrfs's *simple* ones: an extent counts against the tree that wrote it, until no
//! tree or snapshot has it. Each sandbox has a group, of all the trees that it has had. Full quotas
//! would slow every commit by the number of snapshots.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use turnpoint_model::{Digest, SandboxId};

use crate::{Error, Result, context::Context, sys::quota as sys};

const LEVEL: u64 = 1 << 48;
/// Sets Turnpoint's groups apart from any that the host has, which have small numbers.
const OURS: u64 = 1 << 47;

pub struct Quotas {
    pool: File,
    /// In sysfs. It exists while quotas are on.
    groups: PathBuf,
    /// Whether the filesystem is an image of Turnpoint's.
    is_own: bool,
}

impl Quotas {
    pub fn of(path: &Path, is_own: bool) -> Result<Self> {
        let pool = File::open(path).on("open", path)?;
        let uuid = sys::filesystem_uuid(&pool).on("identify", path)?;
        Ok(Self { pool, groups: format!("/sys/fs/btrfs/{uuid}/qgroups").into(), is_own })
    }

    pub fn limit(&self, subvolume: u64, sandbox: SandboxId, bytes: u64) -> Result<()> {
        self.turn_on()?;
        let group = LEVEL | number(sandbox);
        let or_there = |made: io::Result<()>| match made {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            other => other,
        };
        or_there(sys::make_group(&self.pool, group, true))
            .and_then(|()| sys::limit(&self.pool, group, bytes))
            .and_then(|()| or_there(sys::assign(&self.pool, subvolume, group)))
            .doing(|| "set the disk quota".into())
    }

    /// btrfs refuses to remove a group until it has freed all that was in it.
    pub fn remove_empty_groups(&self) {
        for entry in fs::read_dir(&self.groups).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if let Some(Ok(number @ OURS..LEVEL)) =
                name.to_string_lossy().strip_prefix("1_").map(str::parse)
            {
                let _ = sys::make_group(&self.pool, LEVEL | number, false);
            }
        }
    }

    fn turn_on(&self) -> Result<()> {
        let are_on =
            || fs::read_to_string(self.groups.join("mode")).is_ok_and(|it| it == "squota\n");
        if are_on() || self.is_own && sys::enable_simple(&self.pool).is_ok() && are_on() {
            return Ok(());
        }
        Err(Error::BadRoot(format!(
            "a disk quota needs Linux 6.7 or later{}",
            if self.is_own {
                ""
            } else {
                ", and `btrfs quota enable --simple` on the state directory"
            }
        )))
    }
}

fn number(sandbox: SandboxId) -> u64 {
    let digits = Digest::of(sandbox.to_string().as_bytes()).to_string();
    OURS | u64::from_str_radix(&digits[..12], 16).expect("a digest is hexadecimal")
}
