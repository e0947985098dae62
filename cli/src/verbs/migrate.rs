use anyhow::Result;
use turnpoint_proto::v1::MigrateRequest;

use super::Context;
use crate::{progress::spin, view};

/// Move a sandbox to another host of the fleet, with its processes alive and nothing undone
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint migrate box
  turnpoint migrate box --to node-2

One whose host's lease has lapsed is taken over at its last remote checkpoint.")]
pub struct Migrate {
    /// The sandbox
    name: String,
    /// The host [default: its standby, or else any that fits]
    #[arg(long, value_name = "HOST")]
    to: Option<String>,
}

impl Migrate {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut mover, name) = (context.address.mover().await?, self.name);
        let request = MigrateRequest {
            sandbox: name.clone(),
            to: self.to.unwrap_or_default(),
            for_container: false,
        };
        let sandbox = spin(&format!("moving {name}"), mover.migrate(request)).await?.into_inner();
        context.print(
            &view::sandbox_json(&sandbox),
            &format!("{name} is on {}{}", sandbox.host, view::ports_note(&sandbox)),
        )
    }
}
