//! Files with several names. They are sent last, once all of each one's names are known.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::node::Node;

#[derive(Default)]
pub struct Links {
    /// Of each new inode, its place in `families`.
    places: HashMap<u64, usize>,
    families: Vec<Family>,
    /// Old inodes with several names that have become some new file. Each can become only one.
    claimed: HashSet<u64>,
}

pub struct Family {
    count: u32,
    /// By directory and name: any old inode there that could be made into this file.
    pub names: BTreeMap<(usize, Vec<u8>), Option<u64>>,
}

impl Links {
    pub fn add(&mut self, new: &Node, name: (usize, Vec<u8>), old: Option<&Node>) {
        let next = self.families.len();
        let place = *self.places.entry(new.stat.stx_ino).or_insert(next);
        self.families.extend(
            (place == next).then(|| Family { count: new.stat.stx_nlink, names: BTreeMap::new() }),
        );
        self.families[place].names.insert(name, old.map(|it| it.stat.stx_ino));
    }

    pub fn has(&self, new: &Node) -> bool {
        self.places.contains_key(&new.stat.stx_ino)
    }

    pub fn lack_names(&self) -> bool {
        self.families.iter().any(|it| it.names.len() < it.count as usize)
    }

    /// Returns whether it was free.
    pub fn claim(&mut self, old: u64) -> bool {
        self.claimed.insert(old)
    }

    pub fn take(&mut self) -> Vec<Family> {
        std::mem::take(&mut self.families)
    }
}
