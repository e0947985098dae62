//! Finds every changed inode, at a cost that follows the change and not the tree.
//!
//! Any change to a file rewrites its inode item, and so a leaf, in a transaction after the old
//! snapshot's; the search skips all older leaves. A removed file leaves no item to find, but its
//! directory's inode item was rewritten, and comparing that directory's entries leads to it.

use std::{
    cmp::Ordering,
    collections::{BTreeSet, HashSet},
    io,
};

use linux_raw_sys::btrfs::{BTRFS_DIR_INDEX_KEY, BTRFS_LAST_FREE_OBJECTID};

use super::{
    Change, Comparison, Pair,
    format::{self, Record},
    side::Node,
};
use crate::btrfs::{
    search::{Item, Items, Key},
    subvolume::ROOT_INODE,
};

pub struct Changes<'a> {
    comparison: &'a Comparison<'a>,
    /// The items of every leaf written since the old snapshot.
    rewritten: Items<'a>,
    /// The first of them that belongs to the next inode.
    lookahead: Option<Item>,
    /// Inodes that a changed directory entry names.
    named: Vec<u64>,
    judged: HashSet<u64>,
}

impl<'a> Changes<'a> {
    pub(super) fn new(comparison: &'a Comparison<'a>) -> Self {
        let last_inode = i64::from(BTRFS_LAST_FREE_OBJECTID).cast_unsigned();
        let inodes = Key { object: ROOT_INODE, kind: 0, offset: 0 }..=Key {
            object: last_inode,
            kind: u8::MAX.into(),
            offset: u64::MAX,
        };
        let rewritten = comparison.new.tree.items_from_transaction(inodes, comparison.mark.0 + 1);
        Self { comparison, rewritten, lookahead: None, named: Vec::new(), judged: HashSet::new() }
    }

    pub fn try_next(&mut self) -> io::Result<Option<Change>> {
        while let Some(inode) = self.next_suspect()? {
            if !self.judged.insert(inode) {
                continue;
            }
            let pair = self.comparison.pair(inode)?;
            let entries = self.changed_entries(&pair)?;
            self.named.extend(entries.iter().rev().filter_map(Record::inode));
            // A nested subvolume has no inode in this tree, so its directory stands for it.
            if pair.survivor().is_some() && entries.iter().any(|entry| entry.inode().is_none()) {
                return Ok(Some(Change { pair, modified: true }));
            }
            if let Some(change) = self.comparison.change(pair)? {
                return Ok(Some(change));
            }
        }
        Ok(None)
    }

    fn next_suspect(&mut self) -> io::Result<Option<u64>> {
        if let Some(inode) = self.named.pop() {
            return Ok(Some(inode));
        }
        // Most inodes in a rewritten leaf only share it with the one that changed.
        while let Some(items) = self.next_inode()? {
            let (first, last) = (items[0].key, items[items.len() - 1].key);
            if self.judged.contains(&first.object) {
                continue;
            }
            let before = self.comparison.old.tree.items(first..=last).take(items.len() + 1);
            if before.collect::<io::Result<Vec<_>>>()? != items {
                return Ok(Some(first.object));
            }
        }
        Ok(None)
    }

    /// The next inode's items in rewritten leaves: at least one.
    fn next_inode(&mut self) -> io::Result<Option<Vec<Item>>> {
        let mut items = Vec::from_iter(self.lookahead.take());
        while let Some(item) = self.rewritten.try_next()? {
            if items.first().is_some_and(|first| first.key.object != item.key.object) {
                self.lookahead = Some(item);
                break;
            }
            items.push(item);
        }
        Ok((!items.is_empty()).then_some(items))
    }

    /// The entries that a directory has in only one of the snapshots.
    fn changed_entries(&self, pair: &Pair) -> io::Result<Vec<Record>> {
        if !pair.nodes().any(Node::is_directory) {
            return Ok(Vec::new());
        }
        let mut old = self.comparison.old.items(pair.inode, BTRFS_DIR_INDEX_KEY);
        let mut new = self.comparison.new.items(pair.inode, BTRFS_DIR_INDEX_KEY);
        let (mut gone, mut come) = (BTreeSet::new(), BTreeSet::new());
        let (mut left, mut right) = (old.try_next()?, new.try_next()?);
        loop {
            let order = match (&left, &right) {
                (None, None) => break,
                (Some(left), Some(right)) => left.key.cmp(&right.key),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let differ = left != right;
            if let Some(item) = left.take_if(|_| order.is_le()) {
                if differ {
                    gone.extend(format::records(&item)?);
                }
                left = old.try_next()?;
            }
            if let Some(item) = right.take_if(|_| order.is_ge()) {
                if differ {
                    come.extend(format::records(&item)?);
                }
                right = new.try_next()?;
            }
        }
        // An entry that was renamed away and back is in both, under different keys.
        gone.retain(|entry| !come.remove(entry));
        Ok(gone.into_iter().chain(come).collect())
    }
}
