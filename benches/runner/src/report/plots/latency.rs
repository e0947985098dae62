use anyhow::Result;
use plotters::prelude::*;

use super::{FONT, GRID, Plot, Section, colour, picture};
use crate::report::summary::Samples;

/// Where a time of zero is drawn, in milliseconds.
const FLOOR: f64 = 0.1;
const MAX_STEPS: usize = 200;

type Panel = (&'static str, fn(&Samples) -> &[f64]);
const PANELS: [Panel; 4] = [
    ("frozen, ms", |it| &it.frozen),
    ("checkpoint, ms", |it| &it.checkpoint),
    ("exposed, ms", |it| &it.exposed),
    ("restore, ms", |it| &it.restore),
];

pub fn draw(section: &Section) -> Result<Option<Plot>> {
    let groups = section
        .groups
        .iter()
        .enumerate()
        .map(|(place, group)| (group, colour(group.policy, place)));
    let groups =
        Vec::from_iter(groups.filter(|(group, _)| {
            PANELS.iter().any(|(_, times)| !times(&group.samples).is_empty())
        }));
    if groups.is_empty() {
        return Ok(None);
    }
    let key =
        Vec::from_iter(groups.iter().map(|(group, colour)| (group.policy.name.clone(), *colour)));
    let caption = "The share of checkpoints or restores that took no longer than each time. Zero is drawn at 0.1 ms.";
    picture("latency", caption, 520, &key, |area| {
        for (area, (title, times)) in area.split_evenly((2, 2)).iter().zip(PANELS) {
            let longest = groups
                .iter()
                .filter_map(|(group, _)| times(&group.samples).last())
                .fold(10.0, |a, &b| b.max(a))
                * 1.5;
            let mut chart = ChartBuilder::on(area)
                .margin(14)
                .x_label_area_size(42)
                .y_label_area_size(50)
                .build_cartesian_2d((FLOOR..longest).log_scale(), 0.0..100.0)?;
            chart
                .configure_mesh()
                .bold_line_style(GRID)
                .max_light_lines(0)
                .label_style(FONT)
                .x_desc(title)
                .x_labels(7)
                .y_labels(5)
                .x_label_formatter(&|x| format!("{}", *x as f32))
                .y_label_formatter(&|y| format!("{y}%"))
                .draw()?;
            for (group, colour) in &groups {
                chart.draw_series(LineSeries::new(
                    steps(times(&group.samples), longest),
                    colour.stroke_width(2),
                ))?;
            }
        }
        Ok(())
    })
}

fn steps(sorted: &[f64], right: f64) -> Vec<(f64, f64)> {
    let (count, mut points, mut below) = (sorted.len().min(MAX_STEPS), Vec::new(), 0.0);
    for step in 1..=count {
        let rank = step * sorted.len() / count;
        let (time, share) =
            (sorted[rank - 1].max(FLOOR), 100.0 * rank as f64 / sorted.len() as f64);
        points.extend([(time, below), (time, share)]);
        below = share;
    }
    points.extend((count > 0).then_some((right, 100.0)));
    points
}
