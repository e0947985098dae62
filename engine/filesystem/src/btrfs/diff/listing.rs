//! Lists a comparison's changes by path.

use std::{collections::BTreeSet, io};

use turnpoint_model::{Inode, PathChangeKind};

use super::{Change, Comparison, paths::Locator};
use crate::{
    Diff,
    btrfs::subvolume::ROOT_INODE,
    listing::{Listing, ROOT},
};

pub fn list(comparison: &Comparison) -> io::Result<Diff> {
    let (mut old, mut new) = (Locator::new(&comparison.old), Locator::new(&comparison.new));
    let (mut listing, mut files, mut new_bytes) = (Listing::default(), BTreeSet::new(), 0);
    let mut changes = comparison.changes();
    while let Some(Change { pair, modified }) = changes.try_next()? {
        if pair.nodes().any(|node| !node.is_directory() && !node.is_socket()) {
            files.insert(Inode(pair.inode));
        }
        new_bytes += comparison.new_bytes(&pair)?;
        if pair.inode == ROOT_INODE {
            listing.note(ROOT, PathChangeKind::Modified);
        }
        let survivor = pair.survivor();
        for link in pair.old.iter().flat_map(|old| &old.links) {
            if !survivor.is_some_and(|(_, new)| new.links.contains(link)) {
                let path = old.locate(link, &mut listing.paths)?;
                listing.note(path, PathChangeKind::Removed);
            }
        }
        for link in pair.new.iter().flat_map(|new| &new.links) {
            let kept = survivor.is_some_and(|(old, _)| old.links.contains(link));
            if !kept || modified {
                let path = new.locate(link, &mut listing.paths)?;
                listing.note(
                    path,
                    if kept { PathChangeKind::Modified } else { PathChangeKind::Added },
                );
            }
        }
    }
    Ok(listing.finish(files, new_bytes))
}
