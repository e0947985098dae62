//! Tells whether a process image that was taken with the old snapshot still fits the new one.

use std::{collections::HashSet, io};

use rustix::fs::FileType;
use turnpoint_model::HeldFile;

use super::{Comparison, paths::Locator, side::Link};
use crate::{
    btrfs::subvolume::ROOT_INODE,
    listing::{Paths, ROOT},
};

pub fn touched(comparison: &Comparison, held: &[HeldFile]) -> io::Result<bool> {
    for file in held {
        if let Some((old, new)) = comparison.pair(file.inode.0)?.survivor()
            && matches!(old.attributes.file_type, FileType::RegularFile | FileType::Symlink)
            && old.ctime != new.ctime
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn disturbed(comparison: &Comparison, held: &[HeldFile]) -> io::Result<Option<Vec<u8>>> {
    first_disturbed(comparison, held)?.map(|inode| path(comparison, inode)).transpose()
}

fn first_disturbed(comparison: &Comparison, held: &[HeldFile]) -> io::Result<Option<u64>> {
    let mut unmoved = HashSet::from([ROOT_INODE]);
    let mut watched = HashSet::new();
    for file in held {
        let pair = comparison.pair(file.inode.0)?;
        if let Some(old) = &pair.old {
            if file.watched && old.is_directory() {
                watched.insert(pair.inode);
            }
            for link in &old.links {
                if moved_above(comparison, link, &mut unmoved)? {
                    return Ok(Some(pair.inode));
                }
            }
        }
        if comparison.change(pair)?.is_some() {
            return Ok(Some(file.inode.0));
        }
    }
    if watched.is_empty() {
        return Ok(None);
    }
    // Going through the changes costs less than going through the watched directories: a build
    // tool may watch a whole tree.
    let mut changes = comparison.changes();
    while let Some(change) = changes.try_next()? {
        let parents = change.pair.nodes().flat_map(|node| &node.links).map(|link| link.parent);
        if let Some(directory) =
            parents.chain([change.pair.inode]).find(|inode| watched.contains(inode))
        {
            return Ok(Some(directory));
        }
    }
    Ok(None)
}

/// Whether any directory above `link` has lost its name. Adds those that it visits to `unmoved`,
/// which is therefore of no use after a yes.
fn moved_above(
    comparison: &Comparison,
    link: &Link,
    unmoved: &mut HashSet<u64>,
) -> io::Result<bool> {
    let mut directory = link.parent;
    while unmoved.insert(directory) {
        let pair = comparison.pair(directory)?;
        let kept = pair.survivor().filter(|(old, new)| old.links == new.links);
        match kept.and_then(|(old, _)| old.links.first()) {
            Some(above) => directory = above.parent,
            None => return Ok(true),
        }
    }
    Ok(false)
}

/// The path that its holder knew, or its new one if it had none.
fn path(comparison: &Comparison, inode: u64) -> io::Result<Vec<u8>> {
    let mut paths = Paths::default();
    for side in [&comparison.old, &comparison.new] {
        if let Some(link) = side.node(inode)?.and_then(|mut node| node.links.pop_first()) {
            let path = Locator::new(side).locate(&link, &mut paths)?;
            return Ok(paths.spell(path));
        }
    }
    Ok(paths.spell(ROOT))
}
