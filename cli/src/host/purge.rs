use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use super::require_root;
use crate::output;

/// With the daemon stopped, remove every sandbox, cgroup, mount, loop device and dataset of the state directory
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint purge --yes
  turnpoint purge --yes --state-dir /srv/turnpoint")]
pub struct Purge {
    /// Confirm it; nothing can be restored afterwards
    #[arg(long)]
    yes: bool,
}

impl Purge {
    pub fn run(self, state_dir: &Path, json: bool) -> Result<()> {
        let shown = state_dir.display().to_string();
        ensure!(
            self.yes,
            "this removes every sandbox and checkpoint of {shown}; confirm it with --yes"
        );
        require_root("purge")?;
        if state_dir.exists() {
            turnpoint_engine::purge(state_dir)?;
        }
        if json {
            output::json(&json!({"purged": shown}))
        } else {
            output::line(&format!("purged {shown}"))
        }
    }
}
