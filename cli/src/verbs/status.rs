use anyhow::Result;
use serde_json::json;
use turnpoint_proto::v1::StatusRequest;

use super::Context;
use crate::output;

/// Say whether the daemon is ready; exits 0 once it is
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint status
  until turnpoint status; do sleep 0.1; done")]
pub struct Status {}

impl Status {
    pub async fn run(self, context: &Context) -> Result<()> {
        let status = context.connect().await?.status(StatusRequest {}).await?.into_inner();
        if context.json {
            return output::json(&json!({
                "version": status.version,
                "pid": status.pid,
                "sandboxes": status.sandboxes,
                "running": status.running,
                "hooks": status.hooks,
                "missing_hooks": status.missing_hooks,
            }));
        }
        output::line(&format!("turnpoint {} is ready (pid {})", status.version, status.pid))?;
        output::line(&format!("sandboxes: {}, {} running", status.sandboxes, status.running))?;
        output::line(&format!("kernel hooks: {} in use", status.hooks.len()))?;
        if !status.missing_hooks.is_empty() {
            let missing = status.missing_hooks.join(", ");
            output::line(&format!("missing hooks: {missing} (checkpoints will save more)"))?;
        }
        Ok(())
    }
}
