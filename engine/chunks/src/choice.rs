//! Which older packs a new image takes chunks from.
//!
//! An image keeps all of each pack that it uses on disk, and a restore opens every one. So it uses
//! only a few, and only those of which it needs a fair part. What it passes over is stored again.

use std::{cmp::Reverse, collections::HashSet};

use crate::Hash;

/// An image needs at least one in this many of a pack's chunks.
const LEAST_SHARE: usize = 8;
const PACKS: usize = 24;
const CHUNKS_FOR_ONE_MORE_PACK: usize = 1024;

/// The places in `offers` of the packs to use, best first.
pub fn choose(wanted: &HashSet<Hash>, offers: &[&[Hash]]) -> Vec<usize> {
    let most = PACKS + wanted.len() / CHUNKS_FOR_ONE_MORE_PACK;
    let useful = |pack: &[Hash]| Vec::from_iter(pack.iter().filter_map(|hash| wanted.get(hash)));
    let mut ranked = Vec::from_iter(offers.iter().map(|pack| useful(pack)).enumerate());
    ranked.sort_by_key(|(_, useful)| Reverse(useful.len()));
    let (mut covered, mut chosen) = (HashSet::<&Hash>::new(), Vec::new());
    for (offer, useful) in ranked {
        let new = useful.iter().filter(|&&hash| !covered.contains(hash)).count();
        if new > 0 && new * LEAST_SHARE >= offers[offer].len() && chosen.len() < most {
            covered.extend(useful);
            chosen.push(offer);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn chosen(wanted: Range<u8>, offers: impl IntoIterator<Item = Range<u8>>) -> Vec<usize> {
        let hashes = |range: Range<u8>| range.map(|byte| [byte; 32]);
        let offers = Vec::from_iter(offers.into_iter().map(|it| Vec::from_iter(hashes(it))));
        choose(&hashes(wanted).collect(), &Vec::from_iter(offers.iter().map(Vec::as_slice)))
    }

    #[test]
    fn a_pack_is_used_if_an_eighth_of_it_is_needed_and_not_had_elsewhere() {
        assert_eq!(chosen(0..10, [8..25, 7..31]), [1]);
        assert_eq!(chosen(0..10, [0..3, 0..8, 6..10, 20..22]), [1, 2]);
        assert_eq!(chosen(0..10, [8..25, 20..21]), [0; 0]);
    }

    #[test]
    fn the_number_of_packs_is_bounded() {
        assert_eq!(chosen(0..100, (0..100).map(|first| first..first + 1)).len(), PACKS);
    }
}
