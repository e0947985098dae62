use anyhow::Result;
use serde_json::json;
use turnpoint_proto::v1::RemoveRequest;

use super::{Context, RequestId};
use crate::progress::spin;

/// Remove a sandbox and its checkpoints
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint rm box")]
pub struct Rm {
    /// The sandbox
    name: String,
    #[command(flatten)]
    request: RequestId,
}

impl Rm {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        let name = self.name;
        let request = RemoveRequest { sandbox: name.clone(), request_id: self.request.id() };
        spin(&format!("removing {name}"), client.remove(request)).await?;
        context.print(&json!({"removed": name}), &format!("removed {name}"))
    }
}
