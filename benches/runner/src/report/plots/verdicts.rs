use anyhow::Result;
use plotters::{prelude::*, style::text_anchor::HPos};

use super::{FONT, Plot, Section, VERDICT_COLOURS, name_lanes, picture, text, verdict_key};

pub fn draw(section: &Section) -> Result<Option<Plot>> {
    let groups =
        Vec::from_iter(section.groups.iter().filter(|group| !group.summary.verdicts.is_empty()));
    if groups.is_empty() {
        return Ok(None);
    }
    let lanes = groups.len() as f64;
    picture(
        "verdicts",
        "What each policy saved.",
        70 + 32 * groups.len() as u32,
        &verdict_key(),
        |area| {
            let mut chart = ChartBuilder::on(area)
                .margin(10)
                .margin_left(130)
                .margin_right(30)
                .x_label_area_size(45)
                .build_cartesian_2d(0.0..100.0, -lanes..0.0)?;
            chart
                .configure_mesh()
                .disable_mesh()
                .label_style(FONT)
                .x_desc("share of turns")
                .x_label_formatter(&|x| format!("{x}%"))
                .draw()?;
            for (lane, group) in groups.iter().enumerate() {
                let (verdicts, top, mut left) = (&group.summary.verdicts, -(lane as f64), 0.0);
                for (name, colour) in VERDICT_COLOURS {
                    let Some(&turns) = verdicts.get(name) else { continue };
                    let share = 100.0 * turns as f64 / verdicts.values().sum::<usize>() as f64;
                    chart.draw_series([Rectangle::new(
                        [(left, top - 0.1), (left + share, top - 0.9)],
                        colour.filled(),
                    )])?;
                    let label = Text::new(
                        format!("{share:.0}%"),
                        (left + share / 2.0, top - 0.5),
                        text(HPos::Center),
                    );
                    chart.draw_series((share >= 4.0).then_some(label))?;
                    left += share;
                }
            }
            name_lanes(area, groups.iter().map(|group| &*group.policy.name), |lane| {
                chart.backend_coord(&(0.0, -0.5 - lane as f64))
            })
        },
    )
}
