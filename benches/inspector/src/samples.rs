//! What a list of times comes to.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub samples: usize,
    pub median_ms: f64,
    pub p10_ms: f64,
    pub p90_ms: f64,
}

impl Summary {
    /// There must be at least one time.
    pub fn of(times_ms: &[f64]) -> Self {
        let mut sorted = times_ms.to_vec();
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let rank = share * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        Self {
            samples: sorted.len(),
            median_ms: quantile(0.5),
            p10_ms: quantile(0.1),
            p90_ms: quantile(0.9),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interpolates_between_ranks() {
        for (times_ms, expected) in [
            (&[7.0][..], [7.0, 7.0, 7.0]),
            (&[10.0, 0.0], [1.0, 5.0, 9.0]),
            (&[90.0, 0.0, 10.0, 20.0, 30.0, 40.0], [5.0, 25.0, 65.0]),
        ] {
            let Summary { p10_ms, median_ms, p90_ms, .. } = Summary::of(times_ms);
            assert_eq!([p10_ms, median_ms, p90_ms], expected);
        }
    }
}
