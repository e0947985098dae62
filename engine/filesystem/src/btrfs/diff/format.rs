//! Decodes the items that describe a file, as `linux/btrfs_tree.h` lays them out. All integers are
//! little-endian, and an item may hold several records of one kind:
//!
//! ```text
//! (inode, INODE_ITEM, 0)          btrfs_inode_item
//! (inode, INODE_REF, parent)      [index u64, length u16, name]…
//! (inode, INODE_EXTREF, hash)     [parent u64, index u64, length u16, name]…
//! (inode, XATTR_ITEM, hash)       [btrfs_dir_item, name, value]…
//! (inode, DIR_INDEX, index)       btrfs_dir_item, name
//! (inode, EXTENT_DATA, offset)    btrfs_file_extent_item, or its head and the data itself
//! ```

use std::{io, mem::offset_of};

use linux_raw_sys::btrfs::{BTRFS_INODE_EXTREF_KEY, BTRFS_INODE_ITEM_KEY, btrfs_inode_item};
use rustix::fs::FileType;

use crate::btrfs::search::{Fields, Item};

/// What a checkpoint keeps of an inode item. The rest is left out, so `==` means "the same".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attributes {
    /// The transaction that made the file. A clone may give a removed file's number to another.
    pub generation: u64,
    pub file_type: FileType,
    pub link_count: u32,
    mode: u32,
    owner: (u32, u32),
    device: u64,
    /// As `chattr` sets them.
    flags: u64,
    size_bytes: Option<u64>,
    mtime: Option<[u8; 12]>,
}

/// With its change time.
pub fn attributes(item: &Item) -> io::Result<(Attributes, [u8; 12])> {
    macro_rules! field {
        ($name:ident) => {{
            let mut fields = Fields(&item.data);
            fields.bytes(offset_of!(btrfs_inode_item, $name))?;
            fields.array()?
        }};
    }

    let mode = u32::from_le_bytes(field!(mode));
    let file_type = FileType::from_raw_mode(mode);
    let attributes = Attributes {
        generation: u64::from_le_bytes(field!(generation)),
        file_type,
        link_count: u32::from_le_bytes(field!(nlink)),
        mode,
        owner: (u32::from_le_bytes(field!(uid)), u32::from_le_bytes(field!(gid))),
        device: u64::from_le_bytes(field!(rdev)),
        flags: u64::from_le_bytes(field!(flags)),
        size_bytes: (file_type != FileType::Directory).then_some(u64::from_le_bytes(field!(size))),
        mtime: crate::keeps_mtime(file_type).then_some(field!(mtime)),
    };
    Ok((attributes, field!(ctime)))
}

/// The transaction that wrote an extent, and how many bytes of data it has.
pub fn extent(item: &Item) -> io::Result<(u64, u64)> {
    const INLINE: u8 = 0;
    const REGULAR: u8 = 1;

    let mut fields = Fields(&item.data);
    let generation = u64::from_le_bytes(fields.array()?);
    let inline_bytes = u64::from_le_bytes(fields.array()?);
    let [.., kind] = fields.array::<5>()?;
    if kind == INLINE {
        return Ok((generation, inline_bytes));
    }
    let is_hole = u64::from_le_bytes(fields.array()?) == 0;
    fields.bytes(16)?; // Its length on disk, and where in that it starts.
    let bytes = u64::from_le_bytes(fields.array()?);
    Ok((generation, if kind == REGULAR && !is_hole { bytes } else { 0 }))
}

/// The parent directories and names in an `INODE_REF` or `INODE_EXTREF` item.
pub fn references(item: &Item) -> io::Result<Vec<(u64, Vec<u8>)>> {
    let mut fields = Fields(&item.data);
    let mut references = Vec::new();
    while !fields.0.is_empty() {
        let parent = match item.key.kind {
            BTRFS_INODE_EXTREF_KEY => u64::from_le_bytes(fields.array()?),
            _ => item.key.offset,
        };
        fields.bytes(8)?; // Its place in the directory, which a rename there and back changes.
        let length = u16::from_le_bytes(fields.array()?);
        references.push((parent, fields.bytes(length.into())?.to_vec()));
    }
    Ok(references)
}

/// A directory entry or an extended attribute, less the transaction that wrote it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    name: Vec<u8>,
    value: Vec<u8>,
    target: u64,
    target_kind: u8,
}

impl Record {
    /// The file that a directory entry names. `None` if it names a nested subvolume.
    pub fn inode(&self) -> Option<u64> {
        (u32::from(self.target_kind) == BTRFS_INODE_ITEM_KEY).then_some(self.target)
    }
}

pub fn records(item: &Item) -> io::Result<Vec<Record>> {
    let mut fields = Fields(&item.data);
    let mut records = Vec::new();
    while !fields.0.is_empty() {
        let target = u64::from_le_bytes(fields.array()?);
        let [target_kind] = fields.array()?;
        fields.bytes(16)?; // The target's key offset, and the transaction.
        let value_length = u16::from_le_bytes(fields.array()?);
        let name_length = u16::from_le_bytes(fields.array()?);
        fields.bytes(1)?; // The target's file type.
        let name = fields.bytes(name_length.into())?.to_vec();
        let value = fields.bytes(value_length.into())?.to_vec();
        records.push(Record { name, value, target, target_kind });
    }
    Ok(records)
}
