//! The whole report as one HTML file, which loads nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    Report, Section, Table,
    plots::Plot,
    summary::{jobs, later_calls},
    tables,
};

const MAX_LISTED: usize = 200;
const TERMS: [(&str, &str); 7] = [
    (
        "none",
        "The policy with no checkpoints and no faults, which the others are compared with. As a verdict: nothing new was saved.",
    ),
    (
        "restores exact",
        "The oracle found the restored sandbox equal to the end of its turn. For stock, only files and the list of processes are compared.",
    ),
    ("later exits same", "After a fault, a rewind or a fork, calls exit as they do under none."),
    ("calls as recorded", "Calls that succeed or fail as they did in the recording."),
    ("diff same", "The job's last command prints the same submission as under none."),
    ("frozen", "How long the sandbox stood still, for checkpoints that needed that."),
    ("exposed", "How much of a checkpoint the wait for the model did not hide."),
];

/// `plots` has those of each section.
pub fn render(report: &Report, overall: &[Plot], plots: &[Vec<Plot>]) -> String {
    let machine = &report.results.machine;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Turnpoint benchmark: " (report.workload.name) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Turnpoint benchmark: " (report.workload.name) }
                p.aside {
                    (machine.cores) " cores of " (machine.cpu) ", " (machine.memory_bytes >> 30) " GiB, Linux "
                    (machine.kernel) ", Turnpoint " (machine.turnpoint) "."
                }
                @for line in report.warnings().iter().chain(&report.workload.unplayable()) { p.alarm { (line) } }
                @for plot in overall { (figure(plot)) }
                @for (part, plots) in report.sections.iter().zip(plots) { (section(part, plots)) }
                h2 { "Terms" }
                dl { @for (term, meaning) in TERMS { dt { (term) } dd { (meaning) } } }
            }
        }
    };
    page.into_string()
}

fn section(section: &Section, plots: &[Plot]) -> Markup {
    let (settings, differences) = (&section.point.settings, differences(section));
    let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let faults = Vec::from_iter(settings.faults.iter().map(|kind| word(serde_json::json!(kind))));
    html! {
        h2 { @if section.point.swept.is_empty() { "Results" } @else { (section.point.label()) } }
        p.aside {
            "Traces: " (section.point.tasks.len()) ". At once: " (settings.sandboxes) ". Shape: " (word(serde_json::json!(settings.shape)))
            ". Speed: " (settings.speed) ". Faults: " @if faults.is_empty() { "none" } @else { (faults.join(", ")) }
            ". Repeats: " (settings.repeats) ". Seed: " (settings.seed) "."
        }
        @for one in tables::of(section) { (table(&one)) }
        @for plot in plots { (figure(plot)) }
        @if !differences.is_empty() {
            details {
                summary { "What differed (" (differences.len()) ")" }
                ul { @for line in differences.iter().take(MAX_LISTED) { li { (line) } } }
                @if differences.len() > MAX_LISTED { p { "The rest is in waves.jsonl." } }
            }
        }
    }
}

fn table(Table { title, rows }: &Table) -> Markup {
    html! {
        h3 { (title) }
        div.scrolls {
            table {
                tr { @for cell in &rows[0] { th scope="col" { (cell) } } }
                @for row in &rows[1..] {
                    tr { th scope="row" { (row[0]) } @for cell in &row[1..] { td { (cell) } } }
                }
            }
        }
    }
}

fn figure(plot: &Plot) -> Markup {
    html! { figure { (PreEscaped(&plot.svg)) figcaption { (plot.caption) } } }
}

/// The first of each job's, from the last policy up, since that is where one would be news.
fn differences(section: &Section) -> Vec<String> {
    let mut lines = Vec::new();
    for group in section.groups.iter().rev() {
        for (job, baseline) in jobs(&group.pairs) {
            let who = format!("{}, {}", group.policy.name, job.trace);
            let state =
                job.judgements.iter().find_map(|it| Some((it.turn, it.differences.first()?)));
            lines.extend(state.map(|(turn, what)| format!("{who}, back at turn {turn}: {what}")));
            let exit =
                baseline.and_then(|baseline| later_calls(job, baseline).find(|it| it.1 != it.2));
            lines.extend(exit.map(|(turn, code, expected)| {
                format!("{who}, turn {turn}: a call exits {code}, not {expected}")
            }));
        }
    }
    lines
}
