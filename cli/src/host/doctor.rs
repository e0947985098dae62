use std::path::Path;

use anyhow::{Result, ensure};
use turnpoint_engine::Health;

use super::{CriuChoice, MicroVmChoice, ZfsChoice};
use crate::output;

/// Check the kernel, CRIU and the filesystem, and say how to mend each lack
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint doctor
  turnpoint doctor --zfs tank/agents
  turnpoint doctor --microvm
  turnpoint doctor --criu /usr/sbin/criu --json")]
pub struct Doctor {
    #[command(flatten)]
    criu: CriuChoice,
    #[command(flatten)]
    zfs: ZfsChoice,
    /// Also check what microVMs need
    #[arg(long)]
    microvm: bool,
    #[command(flatten)]
    microvms: MicroVmChoice,
}

impl Doctor {
    pub fn run(self, state_dir: &Path, json: bool) -> Result<()> {
        let microvms = self.microvm.then(|| self.microvms.options(Default::default()));
        let findings = turnpoint_engine::examine(
            state_dir,
            self.criu.criu.as_deref(),
            self.zfs.zfs,
            microvms.as_ref(),
        );
        if json {
            output::json(&findings)?;
        } else {
            let rows = findings.iter().map(|finding| {
                [
                    finding.check.into(),
                    format!("{:?}", finding.health).to_lowercase(),
                    finding.detail.clone(),
                ]
            });
            output::table(["CHECK", "HEALTH", "DETAIL"], rows)?;
        }
        let failed: Vec<_> =
            findings.iter().filter(|it| it.health == Health::Failed).map(|it| it.check).collect();
        ensure!(failed.is_empty(), "this host cannot run the daemon; see: {}", failed.join(", "));
        Ok(())
    }
}
