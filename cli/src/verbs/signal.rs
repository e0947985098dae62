use anyhow::Result;
use serde_json::json;
use turnpoint_proto::v1::SignalRequest;

use super::{Agent, Context, RequestId};
use crate::units;

/// Pass the gate and signal a command's process group
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint signal box 4
  turnpoint signal box 4 KILL")]
pub struct Signal {
    /// The sandbox
    name: String,
    /// The number that `exec --detach` or `jobs` printed
    job: u64,
    /// A name or a number
    #[arg(default_value = "TERM", value_parser = units::signal)]
    signal: i32,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
}

impl Signal {
    pub async fn run(self, context: &Context) -> Result<()> {
        let Self { job, signal, .. } = self;
        let request = SignalRequest {
            sandbox: self.name,
            agent: self.agent.id(),
            command: job,
            signal,
            request_id: self.request.id(),
        };
        context.connect().await?.signal(request).await?;
        let line = format!("sent signal {signal} to job {job}");
        context.print(&json!({"command": job, "signal": signal}), &line)
    }
}
