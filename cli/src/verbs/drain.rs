use anyhow::{Result, ensure};
use serde_json::json;
use turnpoint_proto::v1::{DrainRequest, Drained};

use super::Context;
use crate::{output, progress::spin};

/// Before a shutdown: put every sandbox to sleep, and keep them so until the daemon next starts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint drain && reboot
  turnpoint drain --cancel

It exits 1 if a sandbox could not be saved, and so is still running.")]
pub struct Drain {
    /// Let sandboxes wake again
    #[arg(long)]
    cancel: bool,
}

impl Drain {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, request) =
            (context.connect().await?, DrainRequest { cancel: self.cancel });
        let drained = spin("draining", client.drain(request)).await?.into_inner().sandboxes;
        let failed = Vec::from_iter(drained.iter().filter(|it| !it.failure.is_empty()));
        let listed = drained.iter().map(|Drained { sandbox, failure }| {
            json!({"sandbox": sandbox, "failure": Some(failure).filter(|it| !it.is_empty())})
        });
        let line = match self.cancel {
            true => "sandboxes may wake again".into(),
            false => format!("sandboxes drained: {}", drained.len() - failed.len()),
        };
        context.print(&Vec::from_iter(listed), &line)?;
        for Drained { sandbox, failure } in failed.iter().filter(|_| !context.json) {
            output::line(&format!("  {sandbox} is still running: {failure}"))?;
        }
        ensure!(failed.is_empty(), "sandboxes that could not be saved: {}", failed.len());
        Ok(())
    }
}
