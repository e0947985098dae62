//! A row for each turn that was played.

use anyhow::Result;
use serde::Serialize;

use super::Section;
use crate::workload::FaultKind;

#[derive(Serialize)]
struct Row<'a> {
    point: String,
    sandboxes: usize,
    policy: String,
    repeat: usize,
    job: usize,
    trace: String,
    turn: usize,
    branch: usize,
    fault: Option<FaultKind>,
    later: bool,
    lost: bool,
    wait_ms: f64,
    start_ms: f64,
    calls_ms: f64,
    exit_codes: String,
    calls_compared: usize,
    calls_as_recorded: usize,
    calls_unplayable: usize,
    verdict: Option<&'a str>,
    checkpoint_ms: Option<f64>,
    queued_ms: Option<f64>,
    frozen_ms: Option<f64>,
    exposed_ms: Option<f64>,
    file_bytes: Option<u64>,
    process_bytes: Option<u64>,
}

pub fn render(sections: &[Section]) -> Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for Section { point, groups } in sections {
        let sandboxes = point.settings.sandboxes;
        for wave in groups.iter().flat_map(|group| &group.pairs).map(|pair| pair.wave) {
            for (place, job) in wave.jobs.iter().enumerate() {
                let mut fault = job.fault;
                for turn in &job.turns {
                    let saved = turn.checkpoint.as_ref();
                    csv.serialize(Row {
                        point: as_text(&point.label()),
                        sandboxes,
                        policy: as_text(&wave.policy),
                        repeat: wave.repeat,
                        job: wave.number * sandboxes + place,
                        trace: as_text(&job.trace),
                        turn: turn.turn,
                        branch: turn.branch,
                        fault: fault
                            .take_if(|fault| fault.turn == turn.turn)
                            .map(|fault| fault.kind),
                        later: turn.is_later,
                        lost: turn.is_lost,
                        wait_ms: turn.wait_ms,
                        start_ms: turn.calls_from_ms,
                        calls_ms: turn.calls_ms,
                        exit_codes: Vec::from_iter(turn.codes.iter().map(i32::to_string)).join(" "),
                        calls_compared: turn.compared,
                        calls_as_recorded: turn.agreed,
                        calls_unplayable: turn.unplayable,
                        verdict: saved.map(|it| &*it.verdict),
                        checkpoint_ms: saved.map(|it| it.checkpoint_ms),
                        queued_ms: saved.map(|it| it.queued_ms),
                        frozen_ms: saved.map(|it| it.frozen_ms),
                        exposed_ms: saved.and_then(|it| it.exposed_ms),
                        file_bytes: saved.map(|it| it.file_bytes),
                        process_bytes: saved.map(|it| it.process_bytes),
                    })?;
                }
            }
        }
    }
    Ok(csv.into_inner()?)
}

/// A spreadsheet would take some names for formulas.
fn as_text(name: &str) -> String {
    if name.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{name}")
    } else {
        name.into()
    }
}
