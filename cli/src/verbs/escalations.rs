use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use turnpoint_proto::v1::{
    Escalation, ListEscalationsRequest, ListEvidenceRequest, ResolveRequest,
};

use super::{Context, evidence};
use crate::{output, progress::spin, units::show_time};

/// List, show or resolve the questions that parked sandboxes are waiting on
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Examples:
  turnpoint escalations
  turnpoint escalations show box/1
  turnpoint escalations resolve box/1 --note 'Another budget is fine'
  turnpoint escalations resolve box/2 --to 7"
)]
pub struct Escalations {
    /// List those that are resolved too
    #[arg(short, long)]
    all: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print one, with the sandbox's evidence
    Show {
        #[arg(value_name = "SANDBOX/ID", value_parser = name)]
        which: (String, u64),
    },
    /// Let the run go on: from where it was parked, or after a crash from where its evidence now allows
    Resolve {
        #[arg(value_name = "SANDBOX/ID", value_parser = name)]
        which: (String, u64),
        /// Go on from this turn, whatever its evidence
        #[arg(long, value_name = "TURN")]
        to: Option<u64>,
        /// Start with that turn's files alone
        #[arg(long, requires = "to")]
        files_only: bool,
        /// For the journal
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
}

impl Escalations {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.oversee().await?;
        match self.action {
            None => {
                let request =
                    ListEscalationsRequest { sandbox: String::new(), include_resolved: self.all };
                let all = client.list_escalations(request).await?.into_inner().escalations;
                if context.json {
                    return output::json(&Vec::from_iter(all.iter().map(as_json)));
                }
                let row = |it: Escalation| {
                    [
                        format!("{}/{}", it.sandbox, it.id),
                        show_time(it.unix_ms),
                        it.why,
                        it.resolution.unwrap_or("-".into()),
                    ]
                };
                output::table(["ID", "RAISED", "WHY", "ANSWER"], all.into_iter().map(row))
            }
            Some(Action::Show { which: (sandbox, id) }) => {
                let request =
                    ListEscalationsRequest { sandbox: sandbox.clone(), include_resolved: true };
                let all = client.list_escalations(request).await?.into_inner().escalations;
                let one = all
                    .iter()
                    .find(|it| it.id == id)
                    .with_context(|| format!("{sandbox} has no escalation {id}"))?;
                let evidence = client
                    .list_evidence(ListEvidenceRequest { sandbox })
                    .await?
                    .into_inner()
                    .evidence;
                if context.json {
                    let mut shown = as_json(one);
                    shown["evidence"] = evidence.iter().map(evidence::as_json).collect();
                    return output::json(&shown);
                }
                output::line(&format!(
                    "{}, at turn {}: {}",
                    show_time(one.unix_ms),
                    one.head,
                    one.why
                ))?;
                one.findings.iter().try_for_each(|it| output::line(&format!("  {it}")))?;
                one.resolution.iter().try_for_each(|it| output::line(&format!("answer: {it}")))?;
                if evidence.is_empty() { Ok(()) } else { evidence::table(&evidence) }
            }
            Some(Action::Resolve { which: (sandbox, id), to: turn, files_only, note }) => {
                let request = ResolveRequest {
                    sandbox,
                    id,
                    turn,
                    files_only,
                    note: note.unwrap_or_default(),
                };
                let one = spin("resuming", client.resolve(request)).await?.into_inner();
                context.print(
                    &as_json(&one),
                    &format!("resolved {}/{id}: {}", one.sandbox, one.resolution()),
                )
            }
        }
    }
}

fn name(text: &str) -> Result<(String, u64)> {
    let parts =
        text.split_once('/').and_then(|(sandbox, id)| Some((sandbox.into(), id.parse().ok()?)));
    parts.context("use an id that `turnpoint escalations` lists, such as box/1")
}

fn as_json(
    Escalation { sandbox, id, unix_ms, why, head, findings, resolution }: &Escalation,
) -> Value {
    json!({"sandbox": sandbox, "id": id, "unix_ms": unix_ms, "why": why, "head": head, "findings": findings, "resolution": resolution})
}
