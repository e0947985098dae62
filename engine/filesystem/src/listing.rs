//! Lists changes by path. A path is kept as its parent and last name until it is asked for, since
//! spelling out all those of a deep tree takes space quadratic in its depth.
//!
//! A moved directory is listed under its two names; what moved along with it is not listed. A path
//! that now names another file is `Modified`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use turnpoint_model::{Inode, MAX_LISTED_PATHS, PathChange, PathChangeKind};

use crate::Diff;

/// A sandbox can make paths of any length, so their number alone does not bound the list. This
/// leaves room for the rest of a gRPC message, whose default limit is 4 MiB.
const MAX_LISTED_BYTES: usize = 3 << 20;

/// Equal paths get equal ids, whichever snapshot they came from. A parent's is below its children's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(usize);

pub const ROOT: PathId = PathId(0);

#[derive(Default)]
pub struct Paths {
    /// Of each id from 1.
    steps: Vec<(PathId, Rc<[u8]>)>,
    ids: HashMap<(PathId, Rc<[u8]>), PathId>,
}

impl Paths {
    pub fn child(&mut self, parent: PathId, name: &[u8]) -> PathId {
        *self.ids.entry((parent, name.into())).or_insert_with_key(|step| {
            self.steps.push(step.clone());
            PathId(self.steps.len())
        })
    }

    pub fn spell(&self, mut path: PathId) -> Vec<u8> {
        let mut names = Vec::new();
        while path != ROOT {
            let (parent, name) = &self.steps[path.0 - 1];
            names.push(&**name);
            path = *parent;
        }
        names.reverse();
        [b"/".to_vec(), names.join(&b'/')].concat()
    }
}

#[derive(Default)]
pub struct Listing {
    pub paths: Paths,
    kinds: BTreeMap<PathId, PathChangeKind>,
}

impl Listing {
    pub fn note(&mut self, path: PathId, kind: PathChangeKind) {
        self.kinds.entry(path).and_modify(|kind| *kind = PathChangeKind::Modified).or_insert(kind);
    }

    pub fn finish(self, files: BTreeSet<Inode>, new_bytes: u64) -> Diff {
        let (mut paths, mut listed_bytes) = (Vec::new(), 0);
        for (path, kind) in self.kinds.iter().take(MAX_LISTED_PATHS) {
            let path = self.paths.spell(*path);
            listed_bytes += path.len();
            if listed_bytes > MAX_LISTED_BYTES {
                break;
            }
            paths.push(PathChange { path, kind: *kind });
        }
        paths.sort();
        Diff { paths_omitted: (self.kinds.len() - paths.len()) as u64, paths, files, new_bytes }
    }
}
