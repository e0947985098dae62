//! The report, as text.

use crate::{
    parts::Part,
    report::{Breakdown, Figure, Report},
    samples::Summary,
};

pub fn render(report: &Report) -> String {
    let header =
        ["part", "case", "median ms (p10–p90)", "baseline ms (p10–p90)", "ratio", "target", ""];
    let mut text = align(header, report.figures.iter().map(row));
    for Breakdown { case, programs } in &report.breakdowns {
        let rows = programs.iter().map(|program| {
            [
                program.name.clone(),
                format!("{:.0}", program.runs),
                format!("{:.0}", program.ns_per_run),
                format!("{:.3}", program.total_ms),
                Vec::from_iter(program.hooks.iter().map(String::as_str)).join(" "),
            ]
        });
        text += &format!("\nprobes in one round of: {case}\n");
        text += &align(["program", "runs", "ns/run", "ms", "hooks"], rows);
    }
    text
}

fn row(figure: &Figure) -> [String; 7] {
    // Each in the form in which its target is stated.
    let ratio = |ratio: f64| match figure.part {
        Part::Verdict => format!("1/{:.0}", 1.0 / ratio),
        Part::Probes => format!("{:.2}%", ratio * 100.0),
        Part::Neighbours | Part::Tree => format!("{ratio:.2}"),
    };
    [
        figure.part.name().to_owned(),
        figure.case.clone(),
        times(figure.measured),
        times(figure.baseline),
        ratio(figure.ratio),
        figure.target.map_or_else(String::new, |target| format!("≤ {}", ratio(target))),
        figure.met.map_or("", |met| if met { "met" } else { "MISSED" }).to_owned(),
    ]
}

fn times(Summary { median_ms, p10_ms, p90_ms, .. }: Summary) -> String {
    let digits = [1.0, 10.0, 100.0].into_iter().filter(|&bound| median_ms < bound).count();
    format!("{median_ms:.digits$} ({p10_ms:.digits$}–{p90_ms:.digits$})")
}

fn align<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
