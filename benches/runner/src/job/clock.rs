//! A job's own time, which stands still while the oracle works.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Clock {
    zero: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { zero: Instant::now() }
    }

    pub fn now(&self) -> Duration {
        self.zero.elapsed()
    }

    /// Takes time that has passed off the clock.
    pub fn excuse(&mut self, time: Duration) {
        self.zero += time;
    }

    /// Takes off all that has passed since it showed `time`.
    pub fn set_back(&mut self, time: Duration) {
        self.excuse(self.now().saturating_sub(time));
    }

    pub async fn reach(&self, time: Duration) {
        if time > self.now() {
            tokio::time::sleep_until((self.zero + time).into()).await;
        }
    }
}

pub fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
