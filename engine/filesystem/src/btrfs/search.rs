//! Reads ranges of items out of btrfs's B-trees.

use std::{cell::RefCell, fs::File, io, ops::RangeInclusive, vec};

use linux_raw_sys::btrfs::{BTRFS_ROOT_TREE_OBJECTID, btrfs_ioctl_search_key};

use crate::sys::btrfs::SearchBuffer;

/// Ordered as the tree orders its items.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub object: u64,
    pub kind: u32,
    pub offset: u64,
}

impl Key {
    /// Every key of one object whose kind is in `kinds`.
    pub fn span(object: u64, kinds: RangeInclusive<u32>) -> RangeInclusive<Self> {
        let (first, last) = kinds.into_inner();
        Self { object, kind: first, offset: 0 }..=Self { object, kind: last, offset: u64::MAX }
    }

    fn successor(self) -> Option<Self> {
        if self.offset < u64::MAX {
            Some(Self { offset: self.offset + 1, ..self })
        } else if self.kind < u8::MAX.into() {
            Some(Self { kind: self.kind + 1, offset: 0, ..self })
        } else {
            Some(Self { object: self.object.checked_add(1)?, kind: 0, offset: 0 })
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub key: Key,
    pub data: Vec<u8>,
}

pub struct Searcher<'a> {
    file: &'a File,
    tree: u64,
    buffer: RefCell<Box<SearchBuffer>>,
}

impl<'a> Searcher<'a> {
    /// Searches the subvolume that `file` is in.
    pub fn of_subvolume(file: &'a File) -> Self {
        Self { file, tree: 0, buffer: RefCell::new(SearchBuffer::new()) }
    }

    /// Searches the tree that lists the filesystem's subvolumes.
    pub fn of_roots(file: &'a File) -> Self {
        Self { tree: BTRFS_ROOT_TREE_OBJECTID.into(), ..Self::of_subvolume(file) }
    }

    pub fn items(&self, keys: RangeInclusive<Key>) -> Items<'_> {
        self.items_from_transaction(keys, 0)
    }

    /// Only the items in leaves written in `transaction` or later. Older subtrees are not read.
    pub fn items_from_transaction(&self, keys: RangeInclusive<Key>, transaction: u64) -> Items<'_> {
        let (first, last) = keys.into_inner();
        Items {
            searcher: self,
            next: Some(first),
            last,
            transaction,
            batch: Vec::new().into_iter(),
        }
    }

    fn batch(&self, first: Key, last: Key, transaction: u64) -> io::Result<Vec<Item>> {
        let key = btrfs_ioctl_search_key {
            tree_id: self.tree,
            min_objectid: first.object,
            max_objectid: last.object,
            min_offset: first.offset,
            max_offset: last.offset,
            min_transid: transaction,
            max_transid: u64::MAX,
            min_type: first.kind,
            max_type: last.kind,
            nr_items: u32::MAX,
            unused: 0,
            unused1: 0,
            unused2: 0,
            unused3: 0,
            unused4: 0,
        };
        let mut buffer = self.buffer.borrow_mut();
        let (count, found) = buffer.search(self.file, key)?;
        let mut found = Fields(found);
        (0..count)
            .map(|_| {
                found.bytes(8)?; // The leaf's transaction.
                let object = u64::from_ne_bytes(found.array()?);
                let offset = u64::from_ne_bytes(found.array()?);
                let kind = u32::from_ne_bytes(found.array()?);
                let length = u32::from_ne_bytes(found.array()?);
                let data = found.bytes(length as usize)?.to_vec();
                Ok(Item { key: Key { object, kind, offset }, data })
            })
            .collect()
    }
}

pub struct Items<'a> {
    searcher: &'a Searcher<'a>,
    next: Option<Key>,
    last: Key,
    transaction: u64,
    batch: vec::IntoIter<Item>,
}

impl Items<'_> {
    pub fn try_next(&mut self) -> io::Result<Option<Item>> {
        if self.batch.as_slice().is_empty()
            && let Some(first) = self.next.take().filter(|first| *first <= self.last)
        {
            let batch = self.searcher.batch(first, self.last, self.transaction)?;
            self.next = batch.last().and_then(|item| item.key.successor());
            self.batch = batch.into_iter();
        }
        Ok(self.batch.next())
    }
}

impl Iterator for Items<'_> {
    type Item = io::Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        self.try_next().transpose()
    }
}

/// Takes fields off the front of a packed structure.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> io::Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| corrupt("an item is cut short"))
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(self.bytes(N)?.try_into().expect("N bytes were taken"))
    }
}

pub fn corrupt(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{what}; check the pool with `btrfs check`"))
}
