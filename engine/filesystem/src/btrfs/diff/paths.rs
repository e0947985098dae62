//! Turns links into paths. A path is kept as its parent and last name until it is asked for, since
//! spelling out all those of a deep tree takes space quadratic in its depth.

use std::{
    collections::{HashMap, HashSet},
    io,
    rc::Rc,
};

use super::side::{Link, Side};
use crate::btrfs::{search::corrupt, subvolume::ROOT_INODE};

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
    fn child(&mut self, parent: PathId, name: &[u8]) -> PathId {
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

/// Finds paths in one snapshot.
pub struct Locator<'a> {
    side: &'a Side<'a>,
    directories: HashMap<u64, PathId>,
}

impl<'a> Locator<'a> {
    pub fn new(side: &'a Side<'a>) -> Self {
        Self { side, directories: HashMap::from([(ROOT_INODE, ROOT)]) }
    }

    pub fn locate(&mut self, link: &Link, paths: &mut Paths) -> io::Result<PathId> {
        let mut unknown = Vec::new();
        let mut visited = HashSet::new();
        let mut directory = link.parent;
        let mut path = loop {
            if let Some(path) = self.directories.get(&directory) {
                break *path;
            }
            if !visited.insert(directory) {
                return Err(corrupt("a directory contains itself"));
            }
            let above = self.side.link_to(directory)?;
            unknown.push((directory, above.name));
            directory = above.parent;
        };
        for (directory, name) in unknown.into_iter().rev() {
            path = paths.child(path, &name);
            self.directories.insert(directory, path);
        }
        Ok(paths.child(path, &link.name))
    }
}
