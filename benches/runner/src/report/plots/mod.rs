//! The plots, as SVG.

mod latency;
mod overhead;
mod timeline;
mod verdicts;

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};
use turnpoint_harness::trace::excerpt;

use super::Section;
use crate::workload::Policy;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: u32 = 960;
const FONT: (&str, u32) = ("sans-serif", 16);
const GRID: RGBColor = RGBColor(232, 232, 232);
/// By a policy's rank; users' own share the rest. Mostly Okabe and Ito's, for the colour-blind.
const POLICY_COLOURS: [RGBColor; 13] = [
    RGBColor(130, 130, 130),
    RGBColor(185, 185, 185),
    RGBColor(120, 80, 40),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(86, 180, 233),
    RGBColor(0, 82, 178),
    RGBColor(0, 0, 0),
    RGBColor(120, 60, 190),
    RGBColor(150, 160, 0),
    RGBColor(0, 110, 110),
];
const VERDICT_COLOURS: [(&str, RGBColor); 4] = [
    ("none", RGBColor(0, 158, 115)),
    ("filesystem", RGBColor(86, 180, 233)),
    ("process", RGBColor(230, 159, 0)),
    ("full", RGBColor(213, 94, 0)),
];

pub struct Plot {
    /// Of its file, without the extension.
    pub name: String,
    pub caption: String,
    pub svg: String,
}

/// Those of one point. `suffix` tells its files from other points'.
pub fn of_section(section: &Section, suffix: &str) -> Result<Vec<Plot>> {
    let plots = [verdicts::draw(section)?, latency::draw(section)?, timeline::draw(section)?];
    Ok(plots.into_iter().flatten().map(|plot| Plot { name: plot.name + suffix, ..plot }).collect())
}

pub use overhead::draw as overhead;

/// Gives `draw` all of the picture but a key at its top.
fn picture(
    name: &str,
    caption: &str,
    height: u32,
    key: &[(String, RGBColor)],
    draw: impl FnOnce(&Area) -> Result<()>,
) -> Result<Option<Plot>> {
    const LINE: i32 = 22;
    let (mut at, mut places) = ((20, LINE / 2 + 4), Vec::new());
    for (label, colour) in key {
        let label = excerpt(label, 60);
        let width = 40 + 7 * label.chars().count() as i32;
        at = if at.0 + width > WIDTH as i32 { (20, at.1 + LINE) } else { at };
        places.push((at, label, colour));
        at.0 += width;
    }
    let (mut svg, top) = (String::new(), (at.1 + LINE / 2) as u32);
    {
        let whole = SVGBackend::with_string(&mut svg, (WIDTH, top + height)).into_drawing_area();
        whole.fill(&WHITE)?;
        for ((x, y), label, colour) in places {
            whole.draw(&Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled()))?;
            whole.draw(&Text::new(label, (x + 18, y), text(HPos::Left)))?;
        }
        draw(&whole.split_vertically(top).1)?;
        whole.present()?;
    }
    Ok(Some(Plot { name: name.into(), caption: caption.into(), svg }))
}

fn text(side: HPos) -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(side, VPos::Center))
}

/// `place` is the policy's among those of its point.
fn colour(policy: &Policy, place: usize) -> RGBColor {
    let (rank, own) = (Policy::rank(&policy.name), Policy::rank(""));
    POLICY_COLOURS[if rank < own { rank } else { own + place % (POLICY_COLOURS.len() - own) }]
}

fn verdict_key() -> Vec<(String, RGBColor)> {
    VERDICT_COLOURS.map(|(name, colour)| (name.into(), colour)).into()
}

/// Names the lanes of a chart, from the top down. `middle` gives the point at the left of each.
fn name_lanes<'a>(
    area: &Area,
    names: impl Iterator<Item = &'a str>,
    middle: impl Fn(usize) -> (i32, i32),
) -> Result<()> {
    let (left, top) = area.get_base_pixel();
    for (lane, name) in names.enumerate() {
        let (x, y) = middle(lane);
        area.draw(&Text::new(excerpt(name, 14), (x - left - 8, y - top), text(HPos::Right)))?;
    }
    Ok(())
}
