use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tonic::Code;
use turnpoint_proto::v1::{CheckRequest, CheckResponse};

use super::{Context, named_or_all};
use crate::{output, output::count, progress::spin};

/// Read back stored checkpoints, and name those that are damaged
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint fsck
  turnpoint fsck box --json

It changes nothing, and sandboxes may be working meanwhile. It exits 1 if it finds damage.")]
pub struct Fsck {
    /// The sandboxes [default: all]
    names: Vec<String>,
}

impl Fsck {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, is_all) = (context.connect().await?, self.names.is_empty());
        let (mut reports, mut damaged) = (Vec::new(), 0);
        for name in named_or_all(&mut client, self.names).await? {
            let request = CheckRequest { sandbox: name.clone() };
            let health = match spin(&format!("checking {name}"), client.check(request)).await {
                Err(removed) if is_all && removed.code() == Code::NotFound => continue,
                other => other?.into_inner(),
            };
            damaged += health.damaged;
            match context.json {
                true => reports.push(as_json(&name, &health)),
                false => print(&name, &health)?,
            }
        }
        if context.json {
            output::json(&reports)?;
        }
        ensure!(damaged == 0, "found damage in {}", count(damaged, "checkpoint"));
        Ok(())
    }
}

fn as_json(name: &str, health: &CheckResponse) -> Value {
    let damage = health.damage.iter().map(|it| json!({"turn": it.turn, "reason": it.reason}));
    json!({
        "sandbox": name,
        "checkpoints": health.checkpoints,
        "damaged": health.damaged,
        "damage": Vec::from_iter(damage),
        "newest_sound_turn": health.newest_sound_turn,
    })
}

fn print(name: &str, health: &CheckResponse) -> Result<()> {
    let CheckResponse { checkpoints, damaged, damage, newest_sound_turn } = health;
    let way_back = match newest_sound_turn {
        _ if *damaged == 0 => String::new(),
        Some(turn) => format!("; the newest sound one is turn {turn}"),
        None => "; neither the head nor any before it is sound".into(),
    };
    output::line(&format!(
        "{name}: {}, {damaged} damaged{way_back}",
        count(checkpoints, "checkpoint")
    ))?;
    damage.iter().try_for_each(|it| output::line(&format!("  turn {}: {}", it.turn, it.reason)))
}
