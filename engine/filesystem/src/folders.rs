//! The folders that every back end has in the state directory.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use crate::{Result, context::Context};

pub const POOL: &str = "pool";
pub const BASES: &str = "bases";
pub const TREES: &str = "trees";

pub fn make_private_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).on("create", path)
}

pub fn is_mount_point(path: &Path) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
