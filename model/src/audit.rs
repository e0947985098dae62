//! What the oracle found.

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// How many differences a report spells out.
pub const MAX_LISTED_DIFFERENCES: usize = 20;

/// A verdict, beside what two fingerprints show that it should have been.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audit {
    pub given: Verdict,
    pub needed: Verdict,
    /// Printable, with those that were missed first.
    pub differences: Vec<String>,
}

impl Audit {
    pub fn is_miss(&self) -> bool {
        !self.given.covers(self.needed)
    }

    pub fn is_needless(&self) -> bool {
        !self.needed.covers(self.given)
    }
}

/// A restored instance, beside the fingerprint of its cut.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    pub facts: u64,
    /// Facts about sleepers that a freeze alters, for which there was nothing to compare with.
    pub unchecked: u64,
    pub differing: u64,
    /// How long the oracle took to read the instance, and to compare.
    pub oracle_ms: f64,
    /// Printable.
    pub differences: Vec<String>,
}

#[cfg(test)]
mod tests {
    use Verdict::*;

    use super::*;

    #[test]
    fn a_verdict_can_be_a_miss_and_needless_at_once() {
        for (given, needed, miss, needless) in [
            (None, None, false, false),
            (None, Process, true, false),
            (Filesystem, Full, true, false),
            (Full, Process, false, true),
            (Filesystem, Process, true, true),
        ] {
            let audit = Audit { given, needed, differences: Vec::new() };
            assert_eq!((audit.is_miss(), audit.is_needless()), (miss, needless), "{audit:?}");
        }
    }
}
