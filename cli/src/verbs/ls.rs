use anyhow::Result;
use indicatif::HumanBytes;
use turnpoint_proto::v1::ListSandboxesRequest;

use super::Context;
use crate::{output, units, view};

/// List the sandboxes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint ls
  turnpoint ls --json")]
pub struct Ls {}

impl Ls {
    pub async fn run(self, context: &Context) -> Result<()> {
        let listed = context.connect().await?.list_sandboxes(ListSandboxesRequest {}).await?;
        let sandboxes = listed.get_ref().sandboxes.iter();
        if context.json {
            return output::json(&sandboxes.map(view::sandbox_json).collect::<Vec<_>>());
        }
        let rows = sandboxes.map(|sandbox| {
            let limits = sandbox.limits.unwrap_or_default();
            [
                sandbox.name.clone(),
                view::sandbox_state(sandbox.state()).to_owned(),
                sandbox.head.to_string(),
                sandbox.epoch.to_string(),
                limits.cpus.map_or("-".to_owned(), |cpus| cpus.to_string()),
                limits.memory_bytes.map_or("-".to_owned(), |bytes| HumanBytes(bytes).to_string()),
                units::show_time(sandbox.created_unix_ms),
            ]
        });
        output::table(["NAME", "STATE", "HEAD", "EPOCH", "CPUS", "MEMORY", "CREATED"], rows)
    }
}
