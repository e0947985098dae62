use anyhow::Result;
use plotters::prelude::*;

use super::{FONT, Plot, Section, VERDICT_COLOURS, name_lanes, picture, verdict_key};
use crate::results::JobRecord;

const WAIT: RGBColor = RGBColor(226, 226, 226);
const CALLS: RGBColor = RGBColor(70, 70, 70);
const RESTORE: RGBColor = RGBColor(120, 60, 190);
/// In more, single checkpoints could not be made out.
const MAX_TURNS: usize = 16;

/// From, for how long, in which colour, and how much of its lane's height.
type Bar = (f64, f64, RGBColor, f64);

pub fn draw(section: &Section) -> Result<Option<Plot>> {
    let firsts = section.groups.iter().filter_map(|group| {
        Some((group, group.pairs.first().filter(|it| it.wave.number == 0)?.wave.jobs.first()?))
    });
    let lanes = Vec::from_iter(firsts.map(|(group, job)| (&*group.policy.name, job, bars(job))));
    let Some((_, first, _)) = lanes.first() else { return Ok(None) };
    let end_ms =
        lanes.iter().flat_map(|lane| &lane.2).fold(1.0, |end, bar| (bar.0 + bar.1).max(end));
    let mut key = vec![
        ("wait for the model".into(), WAIT),
        ("calls".into(), CALLS),
        ("restore".into(), RESTORE),
    ];
    key.extend(verdict_key());
    let caption = format!(
        "The first turns of {}. A checkpoint that ends inside its wait costs the job nothing; × is a fault.",
        first.trace
    );
    picture("timeline", &caption, 70 + 36 * lanes.len() as u32, &key, |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(10)
            .margin_left(130)
            .margin_right(30)
            .x_label_area_size(45)
            .build_cartesian_2d(0.0..end_ms / 1e3, -(lanes.len() as f64)..0.0)?;
        chart.configure_mesh().disable_mesh().label_style(FONT).x_desc("seconds").draw()?;
        let middle = |lane: usize| -0.5 - lane as f64;
        for (lane, (_, job, bars)) in lanes.iter().enumerate() {
            chart.draw_series(bars.iter().filter(|bar| bar.1 > 0.0).map(
                |&(from, length, colour, height)| {
                    let until = from + length.max(end_ms / 600.0);
                    Rectangle::new(
                        [
                            (from / 1e3, middle(lane) + height / 2.0),
                            (until / 1e3, middle(lane) - height / 2.0),
                        ],
                        colour.filled(),
                    )
                },
            ))?;
            let fault = job.fault.filter(|fault| fault.at_ms <= end_ms);
            chart.draw_series(fault.map(|fault| {
                Cross::new((fault.at_ms / 1e3, middle(lane)), 6, RED.stroke_width(2))
            }))?;
        }
        name_lanes(area, lanes.iter().map(|lane| lane.0), |lane| {
            chart.backend_coord(&(0.0, middle(lane)))
        })
    })
}

fn bars(job: &JobRecord) -> Vec<Bar> {
    let (mut bars, mut checkpoints, mut end_ms) = (Vec::new(), Vec::new(), 0.0);
    for turn in job.turns.iter().take_while(|turn| turn.turn <= MAX_TURNS).take(3 * MAX_TURNS) {
        bars.extend([
            (turn.wait_from_ms, turn.wait_ms, WAIT, 0.8),
            (turn.calls_from_ms, turn.calls_ms, CALLS, 0.8),
        ]);
        end_ms = turn.calls_from_ms + turn.calls_ms;
        checkpoints.extend(turn.checkpoint.iter().filter_map(|saved| {
            let (_, colour) = VERDICT_COLOURS.into_iter().find(|it| it.0 == saved.verdict)?;
            Some((end_ms, saved.checkpoint_ms, colour, 0.45))
        }));
    }
    let restores = job.restores.iter().filter(|it| it.from_ms < end_ms);
    bars.extend(
        checkpoints.into_iter().chain(restores.map(|it| (it.from_ms, it.restore_ms, RESTORE, 0.2))),
    );
    bars
}
