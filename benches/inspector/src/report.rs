//! The figures of a run, and whether each meets its target. `--json` prints these types.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{parts::Part, samples::Summary};

#[derive(Default, Serialize)]
pub struct Report {
    pub figures: Vec<Figure>,
    pub breakdowns: Vec<Breakdown>,
    /// Why a part did not finish.
    pub failures: Vec<String>,
}

#[derive(Serialize)]
pub struct Figure {
    pub part: Part,
    pub case: String,
    pub measured: Summary,
    pub baseline: Summary,
    /// Of the medians.
    pub ratio: f64,
    /// The highest ratio that meets it.
    pub target: Option<f64>,
    pub met: Option<bool>,
}

/// Where the probes' time went in one case, costliest program first.
#[derive(Serialize)]
pub struct Breakdown {
    pub case: String,
    pub programs: Vec<ProgramCost>,
}

/// `runs` and `total_ms` are the means of a round.
#[derive(Serialize)]
pub struct ProgramCost {
    pub name: String,
    pub hooks: BTreeSet<String>,
    pub runs: f64,
    pub ns_per_run: f64,
    pub total_ms: f64,
}

impl Report {
    pub fn add(
        &mut self,
        part: Part,
        case: &str,
        measured_ms: &[f64],
        baseline_ms: &[f64],
        target: Option<f64>,
    ) {
        let (measured, baseline) = (Summary::of(measured_ms), Summary::of(baseline_ms));
        let ratio = measured.median_ms / baseline.median_ms;
        let met = target.map(|target| ratio <= target);
        self.figures.push(Figure {
            part,
            case: case.to_owned(),
            measured,
            baseline,
            ratio,
            target,
            met,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_bounds_the_ratio_of_the_medians() {
        for (baseline_ms, target, met) in [
            (300.0, Some(1.0 / 300.0), Some(true)),
            (299.0, Some(1.0 / 300.0), Some(false)),
            (0.0, Some(1.0), Some(false)),
            (1.0, None, None),
        ] {
            let mut report = Report::default();
            report.add(Part::Verdict, "", &[1.0, 900.0, 0.5], &[baseline_ms], target);
            assert_eq!(report.figures[0].met, met, "against {baseline_ms} ms");
        }
    }
}
