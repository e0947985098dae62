use anyhow::Result;
use serde_json::json;
use turnpoint_proto::v1::TakeOverRequest;

use super::{Agent, Context};

/// Fence an agent's client, and print the id under which another goes on with its state and gate
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint takeover box --agent coder")]
pub struct Takeover {
    /// The sandbox
    name: String,
    #[command(flatten)]
    agent: Agent,
}

impl Takeover {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request = TakeOverRequest { sandbox: self.name, agent: self.agent.id() };
        let agent = context.oversee().await?.take_over(request).await?.into_inner().agent;
        context.print(&json!({"agent": agent}), &agent)
    }
}
