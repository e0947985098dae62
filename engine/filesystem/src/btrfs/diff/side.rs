//! Looks files up by inode number in one of the two snapshots.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    fs::File,
    io,
};

use linux_raw_sys::btrfs::{
    BTRFS_INODE_EXTREF_KEY, BTRFS_INODE_ITEM_KEY, BTRFS_INODE_REF_KEY, BTRFS_XATTR_ITEM_KEY,
};
use rustix::fs::FileType;

use super::format::{self, Attributes, Record};
use crate::btrfs::{
    search::{Items, Key, Searcher, corrupt},
    subvolume::ROOT_INODE,
};

/// One of a file's names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub parent: u64,
    /// Tells the parent from a later directory with the same number.
    parent_generation: u64,
    pub name: Vec<u8>,
}

/// All of a file but its content or entries.
#[derive(Debug)]
pub struct Node {
    pub attributes: Attributes,
    pub ctime: [u8; 12],
    pub xattrs: BTreeSet<Record>,
    /// Empty for the root directory alone.
    pub links: BTreeSet<Link>,
}

impl Node {
    pub fn is_directory(&self) -> bool {
        self.attributes.file_type == FileType::Directory
    }

    pub fn is_socket(&self) -> bool {
        self.attributes.file_type == FileType::Socket
    }
}

pub struct Side<'a> {
    pub tree: Searcher<'a>,
    generations: RefCell<HashMap<u64, u64>>,
}

impl<'a> Side<'a> {
    pub fn new(snapshot: &'a File) -> Self {
        Self { tree: Searcher::of_subvolume(snapshot), generations: RefCell::default() }
    }

    pub fn items(&self, inode: u64, kind: u32) -> Items<'_> {
        self.tree.items(Key::span(inode, kind..=kind))
    }

    /// `None` also for a file that has no name and lives on only because it was open.
    pub fn node(&self, inode: u64) -> io::Result<Option<Node>> {
        let mut attributes = None;
        let mut xattrs = BTreeSet::new();
        let mut references = Vec::new();
        for item in self.tree.items(Key::span(inode, BTRFS_INODE_ITEM_KEY..=BTRFS_XATTR_ITEM_KEY)) {
            let item = item?;
            match item.key.kind {
                BTRFS_INODE_ITEM_KEY => attributes = Some(format::attributes(&item)?),
                // The root directory refers to itself as "..".
                BTRFS_INODE_REF_KEY | BTRFS_INODE_EXTREF_KEY if inode != ROOT_INODE => {
                    references.extend(format::references(&item)?);
                }
                BTRFS_XATTR_ITEM_KEY => xattrs.extend(format::records(&item)?),
                _ => {}
            }
        }
        let Some((attributes, ctime)) = attributes.filter(|(it, _)| it.link_count > 0) else {
            return Ok(None);
        };
        let mut links = BTreeSet::new();
        for (parent, name) in references {
            links.insert(Link { parent, parent_generation: self.generation(parent)?, name });
        }
        Ok(Some(Node { attributes, ctime, xattrs, links }))
    }

    /// The one name of a directory other than the root.
    pub fn link_to(&self, directory: u64) -> io::Result<Link> {
        let link = self.node(directory)?.and_then(|mut node| node.links.pop_first());
        link.ok_or_else(|| corrupt("a directory in use has no name"))
    }

    fn generation(&self, directory: u64) -> io::Result<u64> {
        if let Some(generation) = self.generations.borrow().get(&directory) {
            return Ok(*generation);
        }
        let item = self.items(directory, BTRFS_INODE_ITEM_KEY).try_next()?;
        let item = item.ok_or_else(|| corrupt("a file's directory is missing"))?;
        let generation = format::attributes(&item)?.0.generation;
        self.generations.borrow_mut().insert(directory, generation);
        Ok(generation)
    }
}
