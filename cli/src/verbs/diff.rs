use anyhow::Result;
use serde_json::{Value, json};
use turnpoint_proto::v1::{DiffRequest, DiffResponse};

use super::Context;
use crate::{
    output::{self, count},
    progress::spin,
    view,
};

/// Show the paths and processes that a turn changed, and the rule that decided
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint diff box 3
  turnpoint diff box 3 --json")]
pub struct Diff {
    /// The sandbox
    name: String,
    /// The turn's number
    turn: u64,
}

impl Diff {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        let request = DiffRequest { sandbox: self.name, turn: self.turn };
        let diff = spin("comparing", client.diff(request)).await?.into_inner();
        if context.json {
            return output::json(&diff_json(&diff));
        }
        if let Some(turn) = &diff.turn {
            output::line(&view::turn_line(turn))?;
            if !turn.rule.is_empty() {
                output::line(&format!("rule: {}", turn.rule))?;
            }
        }
        for change in &diff.paths {
            let kind = view::kind(change.kind().as_str_name());
            output::line(&format!("  {kind:<8}  {}", change.path))?;
        }
        if diff.paths_omitted > 0 {
            output::line(&format!("  and {}", count(diff.paths_omitted, "more path")))?;
        }
        for change in &diff.processes {
            let kind = view::kind(change.kind().as_str_name());
            output::line(&format!("  {kind:<8}  {} (pid {})", change.name, change.pid))?;
        }
        if diff.missed_by_probes > 0 {
            let missed = count(diff.missed_by_probes, "changed file");
            output::line(&format!("the probes missed {missed}, which the filesystem showed"))?;
        }
        if let Some(audit) = &diff.audit {
            let [given, needed] =
                [audit.given(), audit.needed()].map(|it| view::verdict(it).unwrap_or_default());
            output::line(&format!("audit: the inspector said {given}, and the oracle {needed}"))?;
            for difference in audit.differences.iter().filter(|_| audit.missed) {
                output::line(&format!("  {difference}"))?;
            }
        }
        Ok(())
    }
}

fn diff_json(diff: &DiffResponse) -> Value {
    let paths = diff.paths.iter().map(
        |change| json!({"kind": view::kind(change.kind().as_str_name()), "path": change.path}),
    );
    let processes = diff.processes.iter().map(|change| {
        let kind = view::kind(change.kind().as_str_name());
        json!({"kind": kind, "pid": change.pid, "name": change.name})
    });
    json!({
        "turn": diff.turn.as_ref().map(view::turn_json),
        "paths": paths.collect::<Vec<_>>(),
        "paths_omitted": diff.paths_omitted,
        "processes": processes.collect::<Vec<_>>(),
        "missed_by_probes": diff.missed_by_probes,
        "audit": diff.audit.as_ref().map(|audit| json!({
            "given": view::verdict(audit.given()),
            "needed": view::verdict(audit.needed()),
            "missed": audit.missed,
            "needless": audit.needless,
            "differences": audit.differences,
        })),
    })
}
