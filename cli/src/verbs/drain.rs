use anyhow::{Result, ensure};
use serde_json::json;
use turnpoint_proto::v1::{DrainRequest, Drained};

use super::Context;
use crate::{output, progress::spin};

/// Before a shutdown: put every sandbox to sleep, and keep them so until the daemon next starts; in a fleet, move them to other hosts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint drain && reboot
  turnpoint drain --cancel

It exits 1 if a sandbox could not be saved, and so is still running; or if one stays on a host of a
fleet, and is not all in the remote store.")]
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
        let listed = drained.iter().map(|it| {
            let [failure, moved_to, not_moved] = [&it.failure, &it.moved_to, &it.not_moved].map(|it| Some(it).filter(|it| !it.is_empty()));
            json!({"sandbox": it.sandbox, "failure": failure, "moved_to": moved_to, "not_moved": not_moved, "local_only": it.local_only})
        });
        let line = match self.cancel {
            true => "sandboxes may wake again".into(),
            false => format!("sandboxes drained: {}", drained.len() - failed.len()),
        };
        context.print(&Vec::from_iter(listed), &line)?;
        for Drained { sandbox, failure, moved_to, not_moved, .. } in
            drained.iter().filter(|_| !context.json)
        {
            for (verb, rest) in
                [("is still running:", failure), ("went to", moved_to), ("stays:", not_moved)]
            {
                if !rest.is_empty() {
                    output::line(&format!("  {sandbox} {verb} {rest}"))?;
                }
            }
        }
        ensure!(failed.is_empty(), "sandboxes that could not be saved: {}", failed.len());
        let local = drained.iter().filter(|it| it.local_only).count();
        ensure!(local == 0, "sandboxes that are saved on this host alone: {local}");
        Ok(())
    }
}
