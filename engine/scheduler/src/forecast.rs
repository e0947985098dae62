//! Guesses a sandbox's next checkpoint from its last ones.

use std::{collections::VecDeque, time::Duration};

use crate::{Cost, Job};

const REMEMBERED: usize = 6;
/// About that of a snapshot.
const FIRST_GUESS: Duration = Duration::from_millis(30);

/// It errs towards urgency: it expects the shortest wait and the most bytes that it remembers.
#[derive(Default)]
pub struct Forecast {
    costs: VecDeque<Cost>,
    waits: VecDeque<Duration>,
}

impl Forecast {
    pub fn saw_cost(&mut self, cost: Cost) {
        remember(&mut self.costs, cost);
    }

    /// From the end of a turn until its agent was back.
    pub fn saw_wait(&mut self, wait: Duration) {
        remember(&mut self.waits, wait);
    }

    /// For a turn that ended so long ago.
    pub fn job(&self, elapsed: Duration) -> Job {
        let total: Duration = self.costs.iter().map(|cost| cost.time).sum();
        let cost = Cost {
            time: total.checked_div(self.costs.len() as u32).unwrap_or(FIRST_GUESS),
            bytes: self.costs.iter().map(|cost| cost.bytes).max().unwrap_or(0),
        };
        let wait = self.waits.iter().min().copied().unwrap_or_default();
        Job { cost, wait: wait.saturating_sub(elapsed) }
    }
}

fn remember<T>(recent: &mut VecDeque<T>, value: T) {
    recent.truncate(REMEMBERED - 1);
    recent.push_front(value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_expects_the_worst_of_what_is_recent() {
        let (mut forecast, ms) = (Forecast::default(), Duration::from_millis);
        assert_eq!(forecast.job(ms(0)).wait, ms(0), "an unknown agent may be back at once");
        for (time, bytes) in [(100, 7), (300, 2)] {
            forecast.saw_cost(Cost { time: ms(time), bytes });
        }
        [5000, 2000, 9000].into_iter().for_each(|wait| forecast.saw_wait(ms(wait)));
        let cost = Cost { time: ms(200), bytes: 7 };
        assert_eq!(forecast.job(ms(500)), Job { cost, wait: ms(1500) });
        (0..REMEMBERED).for_each(|_| forecast.saw_wait(ms(4000)));
        assert_eq!(forecast.job(ms(0)).wait, ms(4000));
    }
}
