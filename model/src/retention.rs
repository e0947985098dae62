//! Which checkpoints may be removed.

use serde::{Deserialize, Serialize};

use crate::TurnNumber;

/// A checkpoint goes once it is past any of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    pub max_checkpoints: Option<u64>,
    pub max_age_ms: Option<u64>,
    /// Of what the checkpoints after it added to the store.
    pub max_bytes: Option<u64>,
}

/// What the rules know of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kept {
    pub turn: TurnNumber,
    pub ended_unix_ms: u64,
    /// What it added to the store.
    pub bytes: u64,
    /// It is the head or the head's nearest exact ancestor, is pinned, is where an undo would go, or
    /// is where a restore went that some agent has yet to hear of.
    pub is_needed: bool,
}

impl Retention {
    pub fn keeps_all(&self) -> bool {
        *self == Self::default()
    }

    /// Both lists are oldest first.
    pub fn surplus(&self, kept: &[Kept], now_unix_ms: u64) -> Vec<TurnNumber> {
        let is_past = |limit: Option<u64>, amount| limit.is_some_and(|limit| amount > limit);
        let (mut surplus, mut added_since) = (Vec::new(), 0u64);
        for (checkpoint, place) in kept.iter().rev().zip(1..) {
            let is_surplus = is_past(self.max_checkpoints, place)
                || is_past(self.max_age_ms, now_unix_ms.saturating_sub(checkpoint.ended_unix_ms))
                || is_past(self.max_bytes, added_since);
            if is_surplus && !checkpoint.is_needed {
                surplus.push(checkpoint.turn);
            }
            added_since = added_since.saturating_add(checkpoint.bytes);
        }
        surplus.reverse();
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_goes_when_it_is_past_any_limit_and_nothing_needs_it() {
        // One letter for each turn: `n` is needed. Each added 10 bytes, and
        // ended 100 ms after the last.
        for (turns, [max_checkpoints, max_age_ms, max_bytes], now, expected) in [
            ("....n", [None, None, None], 9999, &[][..]),
            ("....n", [Some(2), None, None], 400, &[0, 1, 2]),
            ("n.n..", [Some(1), None, None], 400, &[1, 3]),
            ("....n", [None, Some(200), None], 400, &[0, 1]),
            ("....n", [None, Some(200), None], 0, &[]),
            ("....n", [None, Some(1), None], 9999, &[0, 1, 2, 3]),
            ("....n", [None, None, Some(30)], 400, &[0]),
            ("....n", [None, None, Some(0)], 400, &[0, 1, 2, 3]),
            ("....n", [Some(4), Some(9999), Some(19)], 400, &[0, 1, 2]),
        ] {
            let kept = turns.chars().zip(0..).map(|(letter, turn)| Kept {
                turn: TurnNumber(turn),
                ended_unix_ms: turn * 100,
                bytes: 10,
                is_needed: letter == 'n',
            });
            let rules = Retention { max_checkpoints, max_age_ms, max_bytes };
            let surplus = rules.surplus(&Vec::from_iter(kept), now);
            assert_eq!(
                Vec::from_iter(surplus.iter().map(|it| it.0)),
                expected,
                "{turns} {rules:?}"
            );
        }
    }
}
