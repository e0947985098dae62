use anyhow::Result;
use serde_json::{Value, json};
use turnpoint_proto::v1::{self, GiveEvidenceRequest, ListEvidenceRequest, RevokeEvidenceRequest};

use super::Context;
use crate::{output, units};

/// List, give or revoke the evidence that lets a recovery use a checkpoint
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint evidence box
  turnpoint evidence box give tests --turn 7 --files
  turnpoint evidence box give approved --turn 7 --reference mailbox=41 --expire 1h
  turnpoint evidence box revoke 2")]
pub struct Evidence {
    /// The sandbox
    name: String,
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Record a finding about the very state that a turn saved
    Give {
        /// Such as tests, scan or approved
        kind: String,
        /// The turn that was looked at
        #[arg(long)]
        turn: u64,
        /// The check did not pass
        #[arg(long)]
        failed: bool,
        /// It is about the files alone, and holds for any turn that has the same
        #[arg(long)]
        files: bool,
        /// It holds only while this outside thing is at this version; may be repeated
        #[arg(long, value_name = "NAME=VERSION", value_parser = units::pair)]
        reference: Vec<(String, String)>,
        /// It holds only for this long
        #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
        expire: Option<u64>,
        /// For whoever reads it, such as who gave it
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Take one back
    Revoke {
        /// As it is listed
        id: u64,
    },
}

impl Evidence {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, sandbox) = (context.oversee().await?, self.name);
        let one = match self.change {
            Some(Change::Give {
                kind,
                turn,
                failed,
                files,
                reference,
                expire: lifetime_ms,
                note,
            }) => {
                let (references, note) =
                    (reference.into_iter().collect(), note.unwrap_or_default());
                let request = GiveEvidenceRequest {
                    sandbox,
                    turn,
                    kind,
                    failed,
                    files,
                    references,
                    lifetime_ms,
                    note,
                };
                client.give_evidence(request).await?.into_inner()
            }
            Some(Change::Revoke { id }) => {
                client.revoke_evidence(RevokeEvidenceRequest { sandbox, id }).await?.into_inner()
            }
            None => {
                let all = client
                    .list_evidence(ListEvidenceRequest { sandbox })
                    .await?
                    .into_inner()
                    .evidence;
                return if context.json {
                    output::json(&Vec::from_iter(all.iter().map(as_json)))
                } else {
                    table(&all)
                };
            }
        };
        context.print(
            &as_json(&one),
            &format!("evidence {}, of {} at turn {}: {}", one.id, one.kind, one.turn, one.standing),
        )
    }
}

pub fn as_json(evidence: &v1::Evidence) -> Value {
    let v1::Evidence {
        id,
        turn,
        kind,
        files,
        references,
        expires_unix_ms,
        note,
        standing,
        about_head,
    } = evidence;
    json!({
        "id": id, "turn": turn, "kind": kind, "files": files, "references": references,
        "expires_unix_ms": expires_unix_ms, "note": note, "standing": standing, "about_head": about_head,
    })
}

pub fn table(all: &[v1::Evidence]) -> Result<()> {
    let row = |it: &v1::Evidence| {
        let about = if it.files { "files" } else { "all" };
        let head = if it.about_head { "yes" } else { "no" };
        [
            it.id.to_string(),
            it.kind.clone(),
            it.turn.to_string(),
            about.into(),
            head.into(),
            it.standing.clone(),
            it.note.clone(),
        ]
    };
    output::table(
        ["ID", "KIND", "TURN", "ABOUT", "AS THE HEAD", "STANDING", "NOTE"],
        all.iter().map(row),
    )
}
