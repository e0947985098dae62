use anyhow::Result;
use turnpoint_proto::v1::{KillRequest, SandboxState};

use super::{Context, RequestId};
use crate::{progress::spin, view};

/// Destroy the running instance as a crash would; checkpoints stay
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint kill box")]
pub struct Kill {
    /// The sandbox
    name: String,
    #[command(flatten)]
    request: RequestId,
}

impl Kill {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        let name = self.name;
        let request = KillRequest { sandbox: name.clone(), request_id: self.request.id() };
        let sandbox = spin(&format!("killing {name}"), client.kill(request)).await?.into_inner();
        let line = match sandbox.state() {
            SandboxState::Asleep => format!("{name} is asleep, so it has nothing to kill"),
            _ => format!("killed {name}; its head is turn {}", sandbox.head),
        };
        context.print(&view::sandbox_json(&sandbox), &line)
    }
}
