use anyhow::Result;
use serde_json::json;
use tonic::Code;
use turnpoint_proto::v1::{self, CollectRequest, CollectResponse};

use super::{Context, named_or_all};
use crate::{output, output::count, progress::spin, units};

/// Remove the checkpoints that are past some limits; their turns stay in the log
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint gc box --max-checkpoints 20 --dry-run
  turnpoint gc --max-age 7d

With no limit given, each sandbox's own apply. The head and pinned checkpoints always stay, and
sandboxes may be working meanwhile.")]
pub struct Gc {
    /// The sandboxes [default: all]
    names: Vec<String>,
    #[command(flatten)]
    retention: Retention,
    /// Say what would go, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct Retention {
    /// Keep only this many of the newest checkpoints
    #[arg(long, value_name = "N")]
    max_checkpoints: Option<u64>,
    /// Keep a checkpoint only this long, such as 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
    max_age: Option<u64>,
    /// Keep a checkpoint only until those after it have added this much, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    max_history: Option<u64>,
}

impl Retention {
    pub fn given(&self) -> Option<v1::Retention> {
        let rules = v1::Retention {
            max_checkpoints: self.max_checkpoints,
            max_age_ms: self.max_age,
            max_bytes: self.max_history,
        };
        Some(rules).filter(|rules| *rules != v1::Retention::default())
    }
}

impl Gc {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, is_all) = (context.connect().await?, self.names.is_empty());
        let (retention, dry_run) = (self.retention.given(), self.dry_run);
        let mut reports = Vec::new();
        for name in named_or_all(&mut client, self.names).await? {
            let request = CollectRequest { sandbox: name.clone(), retention, dry_run };
            let CollectResponse { removed, kept } =
                match spin(&format!("collecting {name}"), client.collect(request)).await {
                    Err(gone) if is_all && gone.code() == Code::NotFound => continue,
                    other => other?.into_inner(),
                };
            if !context.json {
                let verb = if dry_run { "would remove" } else { "removed" };
                let removed = count(removed.len(), "checkpoint");
                output::line(&format!("{name}: {verb} {removed}, leaving {kept}"))?;
            }
            reports.push(json!({"sandbox": name, "removed": removed, "kept": kept}));
        }
        if context.json { output::json(&reports) } else { Ok(()) }
    }
}
