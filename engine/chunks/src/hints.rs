//! Finds packs that may have a dump's chunks, from a sample of their hashes.
//!
//! It is only in memory, and forgets the oldest, so it may miss a pack or name one that is gone.
//! Either costs space and nothing else.

use std::{collections::HashMap, sync::Arc};

use turnpoint_model::{Digest, ImageId};

use crate::Hash;

const ONE_IN: u8 = 8;
/// Enough for 14 GB of distinct pages, in 9 MB. It is what a table of 2^19 slots holds.
const GENERATION: usize = 7 << 16;

/// A pack, and an image that has a link to it.
type Holder = Arc<(Digest, ImageId)>;

#[derive(Default)]
pub struct Hints {
    young: HashMap<u64, Holder>,
    old: HashMap<u64, Holder>,
}

impl Hints {
    pub fn packs_with<'a>(
        &self,
        hashes: impl Iterator<Item = &'a Hash>,
    ) -> HashMap<Digest, ImageId> {
        let found = |key| self.young.get(&key).or_else(|| self.old.get(&key));
        hashes.filter_map(key).filter_map(found).map(|holder| **holder).collect()
    }

    /// Call once the image is durable, with the pack of each of its chunks.
    pub fn learn(&mut self, image: ImageId, chunks: Vec<(Hash, Digest)>) {
        let mut holders = HashMap::new();
        for (hash, pack) in chunks {
            let Some(key) = key(&hash) else { continue };
            if self.young.len() == GENERATION {
                self.old = std::mem::take(&mut self.young);
            }
            let holder: &Holder = holders.entry(pack).or_insert_with(|| Arc::new((pack, image)));
            self.young.insert(key, holder.clone());
        }
    }
}

pub fn is_sampled(hash: &Hash) -> bool {
    hash[31].is_multiple_of(ONE_IN)
}

fn key(hash: &Hash) -> Option<u64> {
    is_sampled(hash).then(|| u64::from_le_bytes(hash.as_chunks().0[0]))
}
