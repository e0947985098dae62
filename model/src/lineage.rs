//! Which entries of the journal a sandbox's state descends from, once restores have branched it.

use std::ops::Range;

use crate::JournalPosition;

/// A restore: its own entry, and the last entry before the cut that it went to.
#[derive(Clone, Copy, Debug)]
pub struct Jump {
    pub position: JournalPosition,
    pub cut: JournalPosition,
}

/// The positions that counted just before any of the jumps after `told`, and do not after the last.
/// `jumps` are all of the sandbox's up to that one. Both lists are in order.
pub fn undone(jumps: &[Jump], told: JournalPosition) -> Vec<Range<u64>> {
    // Each stretch between two jumps counts from its start up to some position.
    let reach = |mut end: u64, ends: &mut [u64]| loop {
        let stretch = jumps.partition_point(|jump| jump.position.0 <= end);
        ends[stretch] = ends[stretch].max(end);
        let Some(jump) = stretch.checked_sub(1).map(|index| jumps[index]) else { break };
        end = jump.cut.0.min(jump.position.0 - 1);
    };
    let mut kept: Vec<_> =
        [0].into_iter().chain(jumps.iter().map(|jump| jump.position.0)).collect();
    let mut known = kept.clone();
    for jump in jumps.iter().filter(|jump| jump.position > told) {
        reach(jump.position.0 - 1, &mut known);
    }
    reach(jumps.last().map_or(0, |last| last.position.0), &mut kept);
    let ranges = kept.into_iter().zip(known).map(|(kept, known)| kept + 1..known + 1);
    ranges.filter(|range| !range.is_empty()).collect()
}

/// Whether the state at a cut came by way of the entry at `position`.
pub fn descends(jumps: &[Jump], mut cut: JournalPosition, position: JournalPosition) -> bool {
    while let Some(jump) = jumps[..jumps.partition_point(|jump| jump.position <= cut)].last()
        && position < jump.position
    {
        cut = jump.cut.min(JournalPosition(jump.position.0 - 1));
    }
    position <= cut
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_descends_from_its_own_branch_alone() {
        let jumps = [(5, 2), (8, 4), (10, 7)].map(|(position, cut)| Jump {
            position: JournalPosition(position),
            cut: JournalPosition(cut),
        });
        for (cut, expected) in
            [(4, &[1, 2, 3, 4][..]), (9, &[1, 2, 3, 4, 8, 9]), (11, &[1, 2, 5, 6, 7, 10, 11])]
        {
            let is_kept = |&it: &u64| descends(&jumps, JournalPosition(cut), JournalPosition(it));
            assert_eq!(Vec::from_iter((1..13).filter(is_kept)), expected, "{cut}");
        }
    }

    #[test]
    fn only_what_was_known_and_is_gone_is_undone() {
        for (what, jumps, told, expected) in [
            ("no restore", &[][..], 0, &[][..]),
            ("a crash", &[(10, 7)], 0, &[8, 9]),
            ("one that is known", &[(10, 7)], 10, &[]),
            ("a second, to the same turn", &[(10, 7), (13, 7)], 10, &[11, 12]),
            ("both at once", &[(10, 7), (13, 7)], 0, &[8, 9, 11, 12]),
            ("further back", &[(10, 7), (12, 5)], 10, &[6, 7, 11]),
            ("away and back again", &[(10, 7), (11, 9)], 0, &[]),
            ("to another branch", &[(5, 2), (8, 4), (10, 7)], 8, &[3, 4, 9]),
        ] {
            let jump = |&(position, cut)| Jump {
                position: JournalPosition(position),
                cut: JournalPosition(cut),
            };
            let jumps: Vec<_> = jumps.iter().map(jump).collect();
            let positions: Vec<_> =
                undone(&jumps, JournalPosition(told)).into_iter().flatten().collect();
            assert_eq!(positions, expected, "{what}");
        }
    }
}
