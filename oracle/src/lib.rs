//! Fingerprints all that a checkpoint promises to keep, by reading every file and every page.
//!
//! It is the judge of the inspector and of restores, so it depends on no other crate of Turnpoint,
//! and trusts no probe, counter or change time. It leaves a sandbox as it found it.

mod content;
mod facts;
mod files;
mod glance;
mod ipc;
mod processes;
mod sockets;
mod system;

use std::{io, path::Path};

pub use facts::{Difference, Facts};
pub use glance::Glance;

pub struct Target<'a> {
    /// On the host.
    pub init: i32,
    /// Its directory in the v2 tree.
    pub cgroup: &'a Path,
}

#[derive(Clone, Default)]
pub struct Fingerprint {
    /// By path.
    pub files: Facts,
    pub processes: Facts,
}

impl Fingerprint {
    /// The sandbox must be frozen. `root` is its tree, mounted `noatime` with nothing on top.
    pub fn take(target: &Target, root: &Path, id_base: u32) -> io::Result<Self> {
        let tree = files::Tree::read(root, id_base)?;
        let mut processes = processes::describe(target, &tree)?;
        system::inside(target.init, "ipc", || ipc::describe(&mut processes))?;
        Ok(Self { files: tree.facts, processes })
    }
}

/// Only the files, of a tree that nothing is writing to.
pub fn files(root: &Path, id_base: u32) -> io::Result<Facts> {
    files::Tree::read(root, id_base).map(|tree| tree.facts)
}
