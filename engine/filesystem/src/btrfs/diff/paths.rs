//! Turns links into paths.

use std::{
    collections::{HashMap, HashSet},
    io,
};

use super::side::{Link, Side};
use crate::{
    btrfs::{search::corrupt, subvolume::ROOT_INODE},
    listing::{PathId, Paths, ROOT},
};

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
