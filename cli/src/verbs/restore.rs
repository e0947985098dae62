use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use turnpoint_proto::{
    Client,
    v1::{EffectsRequest, LostCommand, ReadAgentStateRequest, RestoreRequest, RestoreResponse},
};

use super::{
    Agent, Context, RequestId, TurnName,
    effects::{self, Route},
};
use crate::{local_file::LocalFile, output, progress::spin, view};

/// Bring a sandbox back at its head or an earlier turn, or acknowledge that it is back
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint restore box
  turnpoint restore box --to 3 --state-out conversation.json
  turnpoint restore box --to 3 --effects compensate
  turnpoint restore box --undo")]
pub struct Restore {
    /// The sandbox
    name: String,
    /// The turn to go back to, by number or label [default: the head]
    #[arg(long, value_name = "TURN")]
    to: Option<TurnName>,
    /// Go to where it was just before the last restore, unsaved work included
    #[arg(long, conflicts_with = "to")]
    undo: bool,
    /// Start with the files alone; needed for a turn whose processes could not be saved
    #[arg(long)]
    files_only: bool,
    /// What to do about the declared and guarded effects that this goes back past
    #[arg(long, value_enum, value_name = "ROUTE")]
    effects: Option<Route>,
    #[command(flatten)]
    state: StateOut,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
}

impl Restore {
    pub async fn run(self, context: &Context) -> Result<()> {
        self.state.check()?;
        let mut client = context.connect().await?;
        let (name, TurnName { turn, label }) = (self.name, self.to.unwrap_or_default());
        let request = RestoreRequest {
            sandbox: name.clone(),
            turn,
            label,
            undo: self.undo,
            effects: Route::in_api(self.effects),
            agent: self.agent.id(),
            request_id: self.request.id(),
            files_only: self.files_only,
        };
        let restored = spin(&format!("restoring {name}"), client.restore(request)).await?;
        let restored = restored.get_ref();
        self.state.save(&mut client, restored, self.agent.id()).await?;
        warn_if_inexact(restored);

        let turn = restored.turn.clone().unwrap_or_default();
        let mut line = match restored.already_restored {
            true => format!("{name} had already gone back to turn {}", turn.turn),
            false => format!("restored {name} to turn {}", turn.turn),
        };
        line += files_only_note(restored);
        if let Some(left_behind) = restored.left_behind {
            line += &format!("; its unsaved work is kept as turn {left_behind}");
        }
        context.print(&restored_json(restored), &line)?;
        let lost = restored.lost.iter().map(|lost| {
            let part = if lost.partly { "part of " } else { "" };
            format!("  undone: {part}command {}: {}", lost.command, lost.summary)
        });
        let more = restored.more_lost.then(|| "  and more, which `turnpoint journal` shows".into());
        let resumed = restored
            .resumed
            .iter()
            .map(|command| format!("  running on from that turn: command {command}"));
        let kept = restored.not_undone.iter().map(|change| {
            format!(
                "  not undone, in a mount: {} {}",
                view::kind(change.kind().as_str_name()),
                change.path
            )
        });
        let more_kept = restored.more_not_undone.then(|| "  and perhaps more in its mounts".into());
        lost.chain(more)
            .chain(resumed)
            .chain(kept)
            .chain(more_kept)
            .chain(
                restored
                    .effects
                    .iter()
                    .map(effects::line)
                    .chain(restored.sent.clone())
                    .map(|it| format!("  not undone: {it}")),
            )
            .chain(
                restored.stale.iter().map(|(name, now)| format!("  stale: {name} is now at {now}")),
            )
            .filter(|_| !context.json)
            .try_for_each(|line| output::line(&line))?;
        if self.effects == Some(Route::Compensate) {
            let request =
                EffectsRequest { sandbox: name, agent: self.agent.id(), effects: Vec::new() };
            effects::compensate(context, request).await?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct StateOut {
    /// Write the agent's state as of that turn to this file, which is left empty if it has none
    #[arg(long, value_name = "FILE")]
    state_out: Option<PathBuf>,
}

impl StateOut {
    /// Fails on a path that cannot be written, while the sandbox is still untouched.
    pub fn check(&self) -> Result<()> {
        match &self.state_out {
            // Opening a pipe twice would end its reader's input.
            Some(path) if !path.exists() || path.is_file() || path.is_dir() => {
                LocalFile::create(path).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub async fn save(
        &self,
        client: &mut Client,
        restored: &RestoreResponse,
        agent: String,
    ) -> Result<()> {
        let Some(path) = &self.state_out else { return Ok(()) };
        let mut file = LocalFile::create(path)?;
        file.write(restored.agent_state())?;
        if let RestoreResponse {
            agent_state: None,
            agent_state_bytes: Some(_),
            sandbox: Some(sandbox),
            turn: Some(turn),
            ..
        } = restored
        {
            let request =
                ReadAgentStateRequest { sandbox: sandbox.name.clone(), agent, turn: turn.turn };
            let mut pieces = client.read_agent_state(request).await?.into_inner();
            while let Some(piece) = pieces.message().await? {
                file.write(&piece.data)?;
            }
        }
        file.finish()
    }
}

pub fn warn_if_inexact(restored: &RestoreResponse) {
    let comparison = restored.sandbox.iter().flat_map(|sandbox| &sandbox.comparison);
    for difference in comparison.flat_map(|comparison| &comparison.differences) {
        eprintln!("warning: not as at the cut: {difference}");
    }
}

pub fn files_only_note(restored: &RestoreResponse) -> &'static str {
    if restored.files_only { ", with its files but no processes" } else { "" }
}

pub fn restored_json(restored: &RestoreResponse) -> Value {
    json!({
        "sandbox": restored.sandbox.as_ref().map(view::sandbox_json),
        "turn": restored.turn.as_ref().map(view::turn_json),
        "agent_state_bytes": restored.agent_state_bytes,
        "layers": restored.layers.as_ref().map(|it| {
            let schemas = BTreeMap::from_iter(it.blobs.iter().map(|(name, blob)| (name, blob.schema)));
            json!({"schemas": schemas, "references": it.references})
        }),
        "stale": restored.stale,
        "effects": Vec::from_iter(restored.effects.iter().map(effects::as_json)),
        "sent": restored.sent,
        "left_behind": restored.left_behind,
        "already_restored": restored.already_restored,
        "lost": Vec::from_iter(restored.lost.iter().map(|lost| {
            let LostCommand { command, agent, summary, partly } = lost;
            json!({"command": command, "agent": agent, "summary": summary, "partly": partly})
        })),
        "files_only": restored.files_only,
        "more_lost": restored.more_lost,
        "resumed": restored.resumed,
        "not_undone": Vec::from_iter(restored.not_undone.iter().map(|change| {
            json!({"kind": view::kind(change.kind().as_str_name()), "path": change.path})
        })),
        "more_not_undone": restored.more_not_undone,
    })
}
