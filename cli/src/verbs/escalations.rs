use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use turnpoint_proto::v1::{
    Decision, Escalation, ListEscalationsRequest, ListEvidenceRequest, ResolveRequest,
};

use super::{Context, evidence};
use crate::{output, progress::spin, units::show_time};

/// List, show or resolve the questions that sandboxes and their effects are waiting on
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Examples:
  turnpoint escalations
  turnpoint escalations show box/1
  turnpoint escalations resolve box/1 --note 'Another budget is fine'
  turnpoint escalations resolve box/2 --to 7
  turnpoint escalations resolve box/3 done --result ch_123"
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
    /// Give a decision on effects; or let a run go on, from where it was parked or its evidence now allows
    Resolve {
        #[arg(value_name = "SANDBOX/ID", value_parser = name)]
        which: (String, u64),
        /// For one about effects: done or not-done; same, send or refuse; retry, done or accept
        #[arg(value_parser = decision, conflicts_with = "to")]
        decision: Option<Decision>,
        /// With done, for an effect in doubt: what a repeat of it is given
        #[arg(long, value_name = "TEXT", requires = "decision")]
        result: Option<String>,
        /// With same: the effect that the held request is a retry of [default: the oldest]
        #[arg(long, value_name = "ID", requires = "decision")]
        effect: Option<u64>,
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
                if !one.choices.is_empty() {
                    output::line(&format!(
                        "choices: {}",
                        choices(one).join(", ").replace('_', "-")
                    ))?;
                }
                one.resolution.iter().try_for_each(|it| output::line(&format!("answer: {it}")))?;
                if evidence.is_empty() { Ok(()) } else { evidence::table(&evidence) }
            }
            Some(Action::Resolve {
                which: (sandbox, id),
                to: turn,
                files_only,
                note,
                decision,
                result,
                effect,
            }) => {
                let request = ResolveRequest {
                    sandbox,
                    id,
                    turn,
                    files_only,
                    decision: decision.unwrap_or_default().into(),
                    result: result.unwrap_or_default().into(),
                    effect,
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

fn decision(text: &str) -> Result<Decision> {
    let named =
        Decision::from_str_name(&format!("DECISION_{}", text.replace('-', "_").to_uppercase()));
    named.context("use one of the choices that `turnpoint escalations show` lists")
}

fn choices(escalation: &Escalation) -> Vec<String> {
    escalation
        .choices()
        .map(|it| it.as_str_name().trim_start_matches("DECISION_").to_lowercase())
        .collect()
}

fn as_json(escalation: &Escalation) -> Value {
    let Escalation { sandbox, id, unix_ms, why, head, findings, resolution, effects, .. } =
        escalation;
    json!({"sandbox": sandbox, "id": id, "unix_ms": unix_ms, "why": why, "head": head, "findings": findings, "resolution": resolution, "choices": choices(escalation), "effects": effects})
}
