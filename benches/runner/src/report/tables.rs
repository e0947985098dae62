//! The summaries as text, for a terminal and for the page.

use super::{
    Group, Section,
    summary::{Quantiles, Share, Spread, Summary},
};

const NOTHING: &str = "-";

pub struct Table {
    pub title: String,
    /// The first is the header.
    pub rows: Vec<Vec<String>>,
}

type Column = (&'static str, fn(&Summary) -> String);

const CORRECTNESS: [Column; 8] = [
    ("jobs done", |it| count(it.jobs_finished)),
    ("restores exact", |it| share(it.restores_exact)),
    ("later exits same: jobs", |it| share(it.later_jobs_as_baseline)),
    ("calls", |it| count(it.later_calls_as_baseline)),
    ("calls as recorded", |it| count(it.calls_as_recorded)),
    ("not replayable", |it| {
        Some(it.calls_unplayable)
            .filter(|&calls| calls > 0)
            .map_or(NOTHING.into(), |calls| calls.to_string())
    }),
    ("diff same", |it| count(it.submissions_as_baseline)),
    ("diff as recorded", |it| count(it.submissions_as_recorded)),
];
const SAVED: [Column; 8] = [
    ("none", |it| verdict(it, "none")),
    ("filesystem", |it| verdict(it, "filesystem")),
    ("process", |it| verdict(it, "process")),
    ("full", |it| verdict(it, "full")),
    ("none, without to-do turns", |it| percent(it.none_without_todo)),
    ("files a job", |it| bytes(it.file_bytes_per_job)),
    ("processes a job", |it| bytes(it.process_bytes_per_job)),
    ("below full snapshots", |it| {
        it.percent_below_full_snapshots.map_or(NOTHING.into(), |less| format!("{less:.1}%"))
    }),
];
const LATENCY: [Column; 4] = [
    ("frozen", |it| quantiles(it.frozen_ms)),
    ("checkpoint", |it| quantiles(it.checkpoint_ms)),
    ("exposed", |it| quantiles(it.exposed_ms)),
    ("restore", |it| quantiles(it.restore_ms)),
];
const COST: [Column; 7] = [
    ("job, s", |it| spread(it.job_seconds, 1)),
    ("against none", |it| spread(it.job_time_ratio, 3)),
    ("stalled, %", |it| spread(it.stalled_percent, 2)),
    ("host's busy cores", |it| spread(it.host_cpu, 2)),
    ("at most", |it| spread(it.host_peak_cpu, 2)),
    ("daemon's", |it| spread(it.daemon_cpu, 3)),
    ("daemon's memory", |it| bytes(it.daemon_peak_bytes as f64)),
];

pub fn of(section: &Section) -> Vec<Table> {
    let tables: [(&str, &[Column]); 4] = [
        ("Correctness", &CORRECTNESS),
        ("What was saved", &SAVED),
        ("Milliseconds: p50 / p95 / p99", &LATENCY),
        ("Time and load: median of repeats (range)", &COST),
    ];
    tables
        .into_iter()
        .filter_map(|(title, columns)| table(title, columns, &section.groups))
        .collect()
}

/// Without the rows and columns that would be empty.
fn table(title: &str, columns: &[Column], groups: &[Group]) -> Option<Table> {
    let columns = Vec::from_iter(
        columns.iter().filter(|(_, cell)| groups.iter().any(|it| cell(&it.summary) != NOTHING)),
    );
    let row = |first: &str, rest: Vec<String>| [vec![first.into()], rest].concat();
    let mut rows = vec![row("policy", columns.iter().map(|column| column.0.into()).collect())];
    for group in groups {
        let cells = Vec::from_iter(columns.iter().map(|(_, cell)| cell(&group.summary)));
        rows.extend(
            cells.iter().any(|cell| cell != NOTHING).then(|| row(&group.policy.name, cells)),
        );
    }
    (rows.len() > 1).then(|| Table { title: title.into(), rows })
}

fn count(Share { count, of }: Share) -> String {
    if of == 0 { NOTHING.into() } else { format!("{count}/{of}") }
}

/// Only all is 100%, and only none is 0%.
fn percent(Share { count, of }: Share) -> String {
    match count {
        _ if of == 0 => NOTHING.into(),
        0 => "0%".into(),
        _ if count == of => "100%".into(),
        _ => format!("{:.0}%", (100.0 * count as f64 / of as f64).clamp(1.0, 99.0)),
    }
}

fn share(share: Share) -> String {
    if share.of == 0 { NOTHING.into() } else { format!("{} ({})", percent(share), count(share)) }
}

fn verdict(summary: &Summary, name: &str) -> String {
    percent(Share {
        count: summary.verdicts.get(name).copied().unwrap_or(0),
        of: summary.verdicts.values().sum(),
    })
}

fn bytes(bytes: f64) -> String {
    let mut units = [("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1e-9)].into_iter();
    units
        .find(|unit| bytes >= unit.1)
        .map_or(NOTHING.into(), |(unit, size)| format!("{} {unit}", short(bytes / size.max(1.0))))
}

/// With a decimal only where there is one digit before it.
pub fn short(number: f64) -> String {
    format!("{number:.*}", usize::from(number > 0.0 && number < 9.95))
}

pub fn quantiles(times: Option<Quantiles>) -> String {
    times.map_or(NOTHING.into(), |it| [it.p50, it.p95, it.p99].map(short).join(" / "))
}

fn spread(spread: Option<Spread>, digits: usize) -> String {
    match spread {
        None => NOTHING.into(),
        Some(Spread { repeats: 1, median, .. }) => format!("{median:.digits$}"),
        Some(Spread { median, min, max, .. }) => {
            format!("{median:.digits$} ({min:.digits$}–{max:.digits$})")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_hides_a_failure() {
        assert_eq!(
            [0, 1, 500, 999, 1000].map(|count| percent(Share { count, of: 1000 })),
            ["0%", "1%", "50%", "99%", "100%"]
        );
        assert_eq!([0.0, 12.0, 1500.0, 25e6].map(bytes), ["-", "12 B", "1.5 kB", "25 MB"]);
    }
}
