//! The running totals, and the lines that close a run.

use std::fmt;

use anyhow::{Error, Result, anyhow};

use super::libtest::{Counts, Outcome};

#[derive(Default)]
pub struct Tally {
    counts: Counts,
    /// Every failure and skip, to be repeated at the end where it cannot be missed.
    remarks: Vec<String>,
}

impl Tally {
    /// Counts something that is one test.
    pub fn check(&mut self, title: &str, result: Result<()>) {
        match result {
            Ok(()) => {
                println!("{title} ... ok");
                self.counts.passed += 1;
            }
            Err(error) => self.fail(title, &error),
        }
    }

    pub fn fail(&mut self, title: &str, error: &Error) {
        self.counts.failed += 1;
        self.remark(format!("FAILED  {title}: {error:#}"));
    }

    pub fn skip(&mut self, title: &str, reason: &str) {
        self.counts.skipped += 1;
        self.remark(format!("SKIPPED {title}: {reason}"));
    }

    /// Counts a test program. One that ends badly is a failure, whatever it reported.
    pub fn add(&mut self, title: &str, outcome: Result<Outcome>) {
        let (status, counts) = match outcome {
            Ok(Outcome { status, counts: Some(counts) }) => (status, counts),
            Ok(Outcome { status, counts: None }) => {
                return self.fail(title, &anyhow!("it ended without a result ({status})"));
            }
            Err(error) => return self.fail(title, &error),
        };
        self.counts += counts;
        if counts.skipped > 0 {
            self.remark(format!("SKIPPED {title}: {} of its tests did not run", counts.skipped));
        }
        if counts.failed > 0 {
            self.remark(format!("FAILED  {title}: {} of its tests", counts.failed));
        } else if !status.success() {
            self.fail(title, &anyhow!("it reported no failure, but ended with {status}"));
        }
    }

    /// Counts one part of a run, and names it in that part's closing remarks.
    pub fn within(&mut self, part: &str, work: impl FnOnce(&mut Self)) {
        let mut inner = Self::default();
        work(&mut inner);
        self.counts += inner.counts;
        self.remarks.extend(inner.remarks.iter().map(|remark| format!("{part}: {remark}")));
    }

    pub fn is_empty(&self) -> bool {
        self.counts == Counts::default()
    }

    pub fn has_failures(&self) -> bool {
        self.counts.failed > 0
    }

    fn remark(&mut self, remark: String) {
        println!("{remark}");
        self.remarks.push(remark);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.remarks.iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
        let Counts { passed, failed, skipped } = self.counts;
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    #[test]
    fn no_bad_ending_counts_as_a_pass() {
        let counts = |passed, failed, skipped| Some(Counts { passed, failed, skipped });
        for (exit_code, counts, expected) in [
            (0, counts(2, 0, 1), "2 passed, 0 failed, 1 skipped"),
            (101, counts(2, 3, 0), "2 passed, 3 failed, 0 skipped"),
            (1, counts(2, 0, 0), "2 passed, 1 failed, 0 skipped"),
            (0, None, "0 passed, 1 failed, 0 skipped"),
        ] {
            let mut tally = Tally::default();
            let status = ExitStatus::from_raw(exit_code << 8);
            tally.add("an example", Ok(Outcome { status, counts }));
            assert_eq!(tally.to_string().lines().last(), Some(expected));
            assert_eq!(tally.has_failures(), !expected.contains(" 0 failed"));
        }
    }
}
