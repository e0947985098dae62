//! When a compensation that has failed may run again.

use std::time::{Duration, Instant};

use super::Compensation;

const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Failures in a row that open a breaker.
const THRESHOLD: u32 = 5;
const COOLING: Duration = Duration::from_secs(30);

impl Compensation {
    /// From half of the doubled wait to all of it, as `jitter` has it.
    pub fn wait(&self, failures: u32, jitter: u8) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
        let doubled = Duration::from_millis(self.backoff_ms).saturating_mul(1 << doublings.min(30));
        doubled.min(LONGEST_WAIT) * (255 + u32::from(jitter)) / 510
    }
}

/// Shared by all the compensations that reach one service, so that they do not hammer it together.
#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    open_until: Option<Instant>,
}

impl Breaker {
    /// While it is open, it lets one attempt through after each cooling.
    pub fn admits(&mut self, now: Instant) -> bool {
        let admits = self.open_until.is_none_or(|until| until <= now);
        if admits && self.open_until.is_some() {
            self.open_until = Some(now + COOLING);
        }
        admits
    }

    /// Returns whether that opened it.
    pub fn failed(&mut self, now: Instant) -> bool {
        self.failures = self.failures.saturating_add(1);
        self.open_until = (self.failures >= THRESHOLD).then(|| now + COOLING);
        self.failures == THRESHOLD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_within_their_jitter_up_to_a_cap() {
        let plan =
            Compensation { script: String::new(), attempts: 99, backoff_ms: 1000, timeout_ms: 1 };
        let waits =
            |jitter| [0, 1, 2, 6, 7, 99].map(|failures| plan.wait(failures, jitter).as_millis());
        assert_eq!(waits(0), [0, 500, 1000, 16_000, 30_000, 30_000]);
        assert_eq!(waits(255), [0, 1000, 2000, 32_000, 60_000, 60_000]);
    }

    #[test]
    fn an_open_breaker_lets_one_trial_through_after_each_cooling() {
        let (mut breaker, start) = (Breaker::default(), Instant::now());
        let opened = [(); 5].map(|()| breaker.admits(start) && breaker.failed(start));
        assert_eq!(opened, [false, false, false, false, true]);
        let admitted =
            [29, 30, 31, 59, 60].map(|it| breaker.admits(start + Duration::from_secs(it)));
        assert_eq!(admitted, [false, true, false, false, true]);
    }
}
