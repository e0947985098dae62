//! Compares two snapshots by their B-trees, without walking their directories.
//!
//! `changes` finds the inodes that may differ, [`Comparison::change`] judges each, and `listing`
//! and `held` answer the two questions that are asked of the result. Neither reads a file's data or
//! opens a path, so no name is too long or too odd.

mod changes;
mod format;
mod held;
mod listing;
mod paths;
mod side;

use std::{fs::File, io};

use linux_raw_sys::btrfs::BTRFS_EXTENT_DATA_KEY;

use self::{
    changes::Changes,
    side::{Node, Side},
};
pub use self::{
    held::{disturbed, touched},
    listing::list,
};
use crate::Mark;

pub struct Comparison<'a> {
    old: Side<'a>,
    new: Side<'a>,
    /// When `old` was taken.
    mark: Mark,
}

/// One inode number in both snapshots.
pub struct Pair {
    inode: u64,
    old: Option<Node>,
    new: Option<Node>,
}

/// An inode number whose file was added, removed, replaced, renamed or modified.
pub struct Change {
    pair: Pair,
    /// The same file is in both snapshots, and differs in more than its names.
    modified: bool,
}

impl Pair {
    /// Both versions, if they are of the same file.
    fn survivor(&self) -> Option<(&Node, &Node)> {
        let both = self.old.as_ref().zip(self.new.as_ref());
        both.filter(|(old, new)| old.attributes.generation == new.attributes.generation)
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.old.iter().chain(&self.new)
    }
}

impl<'a> Comparison<'a> {
    pub fn new(old: &'a File, new: &'a File, mark: Mark) -> Self {
        Self { old: Side::new(old), new: Side::new(new), mark }
    }

    pub fn changes(&self) -> Changes<'_> {
        Changes::new(self)
    }

    fn pair(&self, inode: u64) -> io::Result<Pair> {
        Ok(Pair { inode, old: self.old.node(inode)?, new: self.new.node(inode)? })
    }

    /// A directory's entries are not part of it here: each is a change to the file that it names.
    fn change(&self, pair: Pair) -> io::Result<Option<Change>> {
        let Some((old, new)) = pair.survivor() else {
            let exists = pair.nodes().next().is_some();
            return Ok(exists.then_some(Change { pair, modified: false }));
        };
        let modified = old.attributes != new.attributes
            || old.xattrs != new.xattrs
            || !self.same_extents(pair.inode)?;
        let renamed = old.links != new.links;
        Ok((modified || renamed).then_some(Change { pair, modified }))
    }

    fn new_bytes(&self, pair: &Pair) -> io::Result<u64> {
        let mut bytes = 0;
        for extent in self.new.items(pair.inode, BTRFS_EXTENT_DATA_KEY) {
            let (generation, length) = format::extent(&extent?)?;
            bytes += if generation > self.mark.0 { length } else { 0 };
        }
        Ok(bytes)
    }

    /// Equal extents mean equal data: btrfs never overwrites an extent that a snapshot shares, even
    /// for a no-COW file. Equal data in other extents counts as a change, which is the safe error.
    fn same_extents(&self, inode: u64) -> io::Result<bool> {
        let mut old = self.old.items(inode, BTRFS_EXTENT_DATA_KEY);
        let mut new = self.new.items(inode, BTRFS_EXTENT_DATA_KEY);
        loop {
            match (old.try_next()?, new.try_next()?) {
                (None, None) => return Ok(true),
                (old, new) if old != new => return Ok(false),
                _ => {}
            }
        }
    }
}
