use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use turnpoint_proto::{
    MAX_AGENT_STATE_BYTES,
    v1::{EndTurnRequest, GetTurnRequest, TurnState},
};

use super::{Agent, Context, RequestId};
use crate::{output, progress::spin, view};

/// End the turn, and start its checkpoint
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint turn box
  turnpoint turn box --wait --json
  turnpoint turn box --state conversation.json")]
pub struct Turn {
    /// The sandbox
    name: String,
    /// Return only once the turn is durable; fail if its checkpoint does
    #[arg(long)]
    wait: bool,
    /// Return only once it is in the remote store too
    #[arg(long)]
    remote: bool,
    /// Save this file (up to 64 MiB; - for stdin) as the agent's state, for a restore to hand back
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
}

impl Turn {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request = EndTurnRequest {
            sandbox: self.name.clone(),
            agent: self.agent.id(),
            agent_state: self.state.as_deref().map(read_state).transpose()?,
            request_id: self.request.id(),
            ..EndTurnRequest::default()
        };
        let mut client = context.connect().await?;
        let mut turn = client.end_turn(request).await?.into_inner();
        let (wait, remote) = (self.wait || self.remote, self.remote);
        if remote || wait && turn.state() == TurnState::Pending {
            let request = GetTurnRequest {
                sandbox: self.name,
                turn: turn.turn,
                wait,
                patient: false,
                remote,
            };
            let saving = format!("saving turn {}", turn.turn);
            turn = spin(&saving, client.get_turn(request)).await?.into_inner();
        }
        if wait && turn.state() != TurnState::Durable {
            if context.json {
                output::json(&view::turn_json(&turn))?;
            }
            bail!("turn {} was not saved: {}", turn.turn, turn.reason);
        }
        ensure!(
            !remote || turn.remote || turn.collected && !turn.lost,
            "turn {} was lost with its host",
            turn.turn
        );
        context.print(&view::turn_json(&turn), &view::turn_line(&turn))
    }
}

fn read_state(path: &Path) -> Result<Vec<u8>> {
    let limit = MAX_AGENT_STATE_BYTES as u64 + 1;
    let mut state = Vec::new();
    let read = match path == Path::new("-") {
        true => io::stdin().take(limit).read_to_end(&mut state),
        false => File::open(path).and_then(|file| file.take(limit).read_to_end(&mut state)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        state.len() <= MAX_AGENT_STATE_BYTES,
        "{} is too large: an agent's state may be up to {} MiB",
        path.display(),
        MAX_AGENT_STATE_BYTES >> 20
    );
    Ok(state)
}
