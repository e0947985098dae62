use anyhow::Result;
use serde_json::json;
use turnpoint_proto::v1::BeginTurnRequest;

use super::{Agent, Context};
use crate::{progress::spin, units::show_ms, view};

/// Begin a turn: wait until the agent's last one is durable
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint gate box
  turnpoint gate box --waive")]
pub struct Gate {
    /// The sandbox
    name: String,
    /// Go on even if the last checkpoint failed; the next one that succeeds saves its changes
    #[arg(long)]
    waive: bool,
    #[command(flatten)]
    agent: Agent,
}

impl Gate {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        let request =
            BeginTurnRequest { sandbox: self.name, agent: self.agent.id(), waive: self.waive };
        let gate = spin("waiting at the gate", client.begin_turn(request)).await?.into_inner();

        let mut line = match gate.held {
            true => format!("the gate opened after {}", show_ms(gate.exposed_ms)),
            false => "the gate is open".to_owned(),
        };
        if let Some(last) = &gate.last {
            line = format!("{line}; {}", view::turn_line(last));
        }
        let last = gate.last.as_ref().map(view::turn_json);
        context
            .print(&json!({"held": gate.held, "exposed_ms": gate.exposed_ms, "last": last}), &line)
    }
}
