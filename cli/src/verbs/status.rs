use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;
use turnpoint_proto::v1::{StatusRequest, Uploads};

use super::Context;
use crate::{output, units::show_ms};

/// Say whether the daemon is ready; exits 0 once it is
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint status
  until turnpoint status; do sleep 0.1; done")]
pub struct Status {}

impl Status {
    pub async fn run(self, context: &Context) -> Result<()> {
        let status = context.connect().await?.status(StatusRequest {}).await?.into_inner();
        let counts = status.counters.unwrap_or_default();
        if context.json {
            return output::json(&json!({
                "version": status.version,
                "pid": status.pid,
                "url": Some(&status.url).filter(|it| !it.is_empty()),
                "sandboxes": status.sandboxes,
                "running": status.running,
                "asleep": status.asleep,
                "drained": status.drained,
                "host": Some(&status.host).filter(|it| !it.is_empty()),
                "leased": status.leased,
                "uploads": status.uploads,
                "standbys": status.standbys,
                "standby_bytes": status.standby_bytes,
                "standbys_used": status.standbys_used,
                "standbys_due": status.standbys_due,
                "hooks": status.hooks,
                "missing_hooks": status.missing_hooks,
                "counters": {
                    "events_lost": counts.events_lost,
                    "limits_reached": counts.limits_reached,
                    "missed_by_probes": counts.missed_by_probes,
                    "verdicts_audited": counts.verdicts_audited,
                    "verdicts_missed": counts.verdicts_missed,
                    "verdicts_needless": counts.verdicts_needless,
                    "restores_audited": counts.restores_audited,
                    "restores_inexact": counts.restores_inexact,
                    "audits_failed": counts.audits_failed,
                },
            }));
        }
        let pid = if status.pid == 0 { String::new() } else { format!(" (pid {})", status.pid) };
        output::line(&format!("turnpoint {} is ready{pid}", status.version))?;
        output::line(&format!(
            "sandboxes: {}, {} running, {} asleep",
            status.sandboxes, status.running, status.asleep
        ))?;
        if status.standbys > 0 || status.standbys_used > 0 {
            let (ready, bytes, used) =
                (status.standbys, HumanBytes(status.standby_bytes), status.standbys_used);
            output::line(&format!("standbys: {ready} ready in {bytes}, {used} used"))?;
        }
        if !status.host.is_empty() {
            let lease = if status.leased { "holds its lease" } else { "cannot renew its lease" };
            output::line(&format!("fleet: this is {}, and it {lease}", status.host))?;
        }
        if let Some(Uploads { backlog, lag_ms, failure, .. }) = &status.uploads {
            let (lag, colon) =
                (show_ms(*lag_ms as f64), if failure.is_empty() { "" } else { ": " });
            output::line(&format!("uploads: {backlog} waiting, {lag} behind{colon}{failure}"))?;
        }
        if status.drained {
            output::line("drained: none may start or wake until `turnpoint drain --cancel`")?;
        }
        if status.counters.is_none() {
            return Ok(());
        }
        output::line(&format!("kernel hooks: {} in use", status.hooks.len()))?;
        if !status.missing_hooks.is_empty() {
            let missing = status.missing_hooks.join(", ");
            output::line(&format!("missing hooks: {missing} (checkpoints will save more)"))?;
        }
        output::line(&format!(
            "events lost: {}; limits reached: {}; files that the probes missed: {}",
            counts.events_lost, counts.limits_reached, counts.missed_by_probes
        ))?;
        if counts.verdicts_audited + counts.restores_audited + counts.audits_failed > 0 {
            output::line(&format!(
                "audited verdicts: {}, {} missed, {} needless; restores: {}, {} inexact; skipped: {}",
                counts.verdicts_audited,
                counts.verdicts_missed,
                counts.verdicts_needless,
                counts.restores_audited,
                counts.restores_inexact,
                counts.audits_failed
            ))?;
        }
        Ok(())
    }
}
