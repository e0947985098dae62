//! Writes out one tree's buffered data, so that its counter can be trusted.
//!
//! `syncfs` would wait for every neighbour's data, and for a commit. btrfs has no call for one
//! subvolume, but a request for a snapshot writes its source out before it looks at the new name.
//! With a name that is taken, that is all it does. No manual promises this order, so it is tried on
//! each pool, and `syncfs` serves where the trial fails.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::subvolume::{self, Subvolume};
use crate::{Result, context::Context, folders::TREES, sys::btrfs as sys};

const TRIAL_NAME: &str = "trial";
/// Another program's flush can spoil one.
const TRIALS: usize = 3;

pub enum WriteOut {
    /// Has the pool's folder. No snapshot is made in that, so nobody holds its lock over a commit.
    OneTree(File),
    WholePool,
}

impl WriteOut {
    pub fn choose(pool: &Path) -> Self {
        let Ok(folder) = File::open(pool) else { return Self::WholePool };
        let (quick, scratch) = (Self::OneTree(folder), pool.join(TREES).join(TRIAL_NAME));
        let works = subvolume::destroy(&scratch).and_then(|()| quick.is_proved_in(scratch.clone()));
        let _ = subvolume::destroy(&scratch);
        if matches!(works, Ok(true)) { quick } else { Self::WholePool }
    }

    pub fn run(&self, tree: &Subvolume) -> Result<()> {
        let Self::OneTree(pool) = self else { return tree.sync() };
        match sys::snapshot(&tree.file, pool, TREES.as_ref(), true) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            _ => tree.sync(),
        }
    }

    /// Whether a buffered write moves the counter only once this has run.
    fn is_proved_in(&self, scratch: PathBuf) -> Result<bool> {
        let tree = Subvolume::create(scratch)?;
        let path = tree.path.join("file");
        let file = File::create(&path).on("create", &path)?;
        for _ in 0..TRIALS {
            tree.sync()?;
            let committed = tree.info()?.changed;
            file.write_all_at(b"x", 0).on("write", &path)?;
            if tree.info()?.changed == committed {
                self.run(&tree)?;
                return Ok(tree.info()?.changed > committed);
            }
        }
        Ok(false)
    }
}
