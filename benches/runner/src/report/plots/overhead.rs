use std::collections::BTreeSet;

use anyhow::Result;
use plotters::prelude::*;

use super::{FONT, GRID, Plot, Section, colour, picture};
use crate::{report::summary::Spread, workload::Policy};

struct Line {
    policy: String,
    colour: RGBColor,
    /// By its place on the axis.
    points: Vec<(usize, Spread)>,
}

/// One for each combination of what else is swept.
pub fn draw(sections: &[Section]) -> Result<Vec<Plot>> {
    let rest = |section: &Section| {
        let others = section.point.swept.iter().filter(|(key, _)| key != "sandboxes");
        Vec::from_iter(others.map(|(key, value)| format!("{key}={value}"))).join(" ")
    };
    let (kinds, mut plots) = (BTreeSet::from_iter(sections.iter().map(rest)), Vec::new());
    for (number, kind) in (1..).zip(&kinds) {
        let mut alike = Vec::from_iter(sections.iter().filter(|section| rest(section) == *kind));
        alike.sort_by_key(|section| section.point.settings.sandboxes);
        let name = if kinds.len() == 1 { "overhead".into() } else { format!("overhead-{number}") };
        plots.extend(against_density(&name, kind, &alike)?);
    }
    Ok(plots)
}

fn lines(sections: &[&Section]) -> Vec<Line> {
    let mut lines = Vec::<Line>::new();
    for (x, section) in sections.iter().enumerate() {
        for (place, group) in
            section.groups.iter().enumerate().filter(|(_, it)| it.policy.name != Policy::BASELINE)
        {
            let Some(ratio) = group.summary.job_time_ratio else { continue };
            match lines.iter_mut().find(|line| line.policy == group.policy.name) {
                Some(line) => line.points.push((x, ratio)),
                None => lines.push(Line {
                    policy: group.policy.name.clone(),
                    colour: colour(group.policy, place),
                    points: vec![(x, ratio)],
                }),
            }
        }
    }
    lines
}

fn against_density(name: &str, kind: &str, sections: &[&Section]) -> Result<Option<Plot>> {
    let lines = lines(sections);
    if lines.is_empty() {
        return Ok(None);
    }
    let over = |ratio: f64| 100.0 * (ratio - 1.0);
    let spreads = lines.iter().flat_map(|line| &line.points).map(|(_, ratio)| ratio);
    let (low, high) =
        spreads.fold((0.0, 1.0), |(low, high), it| (over(it.min).min(low), over(it.max).max(high)));
    let key = Vec::from_iter(lines.iter().map(|line| (line.policy.clone(), line.colour)));
    let caption = format!(
        "How much longer jobs took than with no checkpoints and no faults. Bars are the range of repeats. {kind}"
    );
    picture(name, caption.trim_end(), 380, &key, |area| {
        let (room, count) = ((high - low) / 20.0, sections.len());
        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .x_label_area_size(45)
            .y_label_area_size(75)
            .build_cartesian_2d(-0.5..count as f64 - 0.5, low - room..high + room)?;
        let density = |x: &f64| match sections.get(x.round() as usize) {
            Some(section) if (x - x.round()).abs() < 1e-6 => {
                section.point.settings.sandboxes.to_string()
            }
            _ => String::new(),
        };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .bold_line_style(GRID)
            .max_light_lines(0)
            .label_style(FONT)
            .x_desc("sandboxes at once")
            .y_desc("overhead")
            .x_labels(count + 1)
            .x_label_formatter(&density)
            .y_label_formatter(&|y| format!("{}%", *y as f32))
            .draw()?;
        for (place, Line { colour, points, .. }) in lines.iter().enumerate() {
            // Side by side, so that no bar hides another.
            let x = |x: usize| x as f64 + 0.3 * ((place as f64 + 0.5) / lines.len() as f64 - 0.5);
            let medians = Vec::from_iter(points.iter().map(|&(at, it)| (x(at), over(it.median))));
            chart.draw_series(LineSeries::new(medians.clone(), colour.stroke_width(2)))?;
            chart.draw_series(
                medians.into_iter().map(|point| Circle::new(point, 4, colour.filled())),
            )?;
            chart.draw_series(points.iter().map(|&(at, it)| {
                PathElement::new(
                    [(x(at), over(it.min)), (x(at), over(it.max))],
                    colour.stroke_width(2),
                )
            }))?;
        }
        Ok(())
    })
}
