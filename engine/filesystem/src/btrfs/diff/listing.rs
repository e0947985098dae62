//! Lists a comparison's changes by path.
//!
//! A moved directory is listed under its two names; what moved along with it is not listed. A path
//! that now names another file is `Modified`.

use std::{collections::BTreeMap, io};

use turnpoint_model::{Inode, MAX_LISTED_PATHS, PathChange, PathChangeKind};

use super::{
    Change, Comparison,
    paths::{self, Locator, PathId, Paths},
};
use crate::{Diff, btrfs::subvolume::ROOT_INODE};

/// A sandbox can make paths of any length, so their number alone does not bound the list. This
/// leaves room for the rest of a gRPC message, whose default limit is 4 MiB.
const MAX_LISTED_BYTES: usize = 3 << 20;

struct Listing<'a> {
    paths: Paths,
    old: Locator<'a>,
    new: Locator<'a>,
    kinds: BTreeMap<PathId, PathChangeKind>,
}

pub fn list(comparison: &Comparison) -> io::Result<Diff> {
    let mut listing = Listing {
        paths: Paths::default(),
        old: Locator::new(&comparison.old),
        new: Locator::new(&comparison.new),
        kinds: BTreeMap::new(),
    };
    let mut diff = Diff::default();
    let mut changes = comparison.changes();
    while let Some(change) = changes.try_next()? {
        if change.pair.nodes().any(|node| !node.is_directory() && !node.is_socket()) {
            diff.files.insert(Inode(change.pair.inode));
        }
        diff.new_bytes += comparison.new_bytes(&change.pair)?;
        listing.add(&change)?;
    }

    let mut listed_bytes = 0;
    for (path, kind) in listing.kinds.iter().take(MAX_LISTED_PATHS) {
        let path = listing.paths.spell(*path);
        listed_bytes += path.len();
        if listed_bytes > MAX_LISTED_BYTES {
            break;
        }
        diff.paths.push(PathChange { path, kind: *kind });
    }
    diff.paths.sort();
    diff.paths_omitted = (listing.kinds.len() - diff.paths.len()) as u64;
    Ok(diff)
}

impl Listing<'_> {
    fn add(&mut self, Change { pair, modified }: &Change) -> io::Result<()> {
        if pair.inode == ROOT_INODE {
            self.note(paths::ROOT, PathChangeKind::Modified);
        }
        let survivor = pair.survivor();
        for link in pair.old.iter().flat_map(|old| &old.links) {
            if !survivor.is_some_and(|(_, new)| new.links.contains(link)) {
                let path = self.old.locate(link, &mut self.paths)?;
                self.note(path, PathChangeKind::Removed);
            }
        }
        for link in pair.new.iter().flat_map(|new| &new.links) {
            let kept = survivor.is_some_and(|(old, _)| old.links.contains(link));
            if !kept || *modified {
                let path = self.new.locate(link, &mut self.paths)?;
                self.note(
                    path,
                    if kept { PathChangeKind::Modified } else { PathChangeKind::Added },
                );
            }
        }
        Ok(())
    }

    fn note(&mut self, path: PathId, kind: PathChangeKind) {
        self.kinds.entry(path).and_modify(|kind| *kind = PathChangeKind::Modified).or_insert(kind);
    }
}
