use anyhow::Result;
use turnpoint_proto::v1::HeartbeatRequest;

use super::{Agent, Context};

/// Tell the watchdog that an agent is alive; from then on it expects more
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint heartbeat box
  turnpoint heartbeat box --last")]
pub struct Heartbeat {
    /// The sandbox
    name: String,
    /// The agent has finished, and will send no other
    #[arg(long)]
    last: bool,
    #[command(flatten)]
    agent: Agent,
}

impl Heartbeat {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request =
            HeartbeatRequest { sandbox: self.name, agent: self.agent.id(), last: self.last };
        Ok(context.oversee().await?.heartbeat(request).await.map(drop)?)
    }
}
