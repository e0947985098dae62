use anyhow::{Context as _, Result};
use serde_json::{Map, Value, json};
use turnpoint_proto::v1::ReadJournalRequest;

use super::Context;
use crate::{output, units::show_time};

/// Print all that happened to a sandbox: commands, turns, crashes and restores
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint journal box
  turnpoint journal box --after 120 --json")]
pub struct Journal {
    /// The sandbox
    name: String,
    /// Start after this position
    #[arg(long, value_name = "POSITION", default_value_t = 0)]
    after: u64,
}

impl Journal {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        let mut after = self.after;
        let mut gathered = Vec::new();
        loop {
            let request = ReadJournalRequest { sandbox: self.name.clone(), after };
            let page = client.read_journal(request).await?.into_inner().entries;
            let Some(last) = page.last() else { break };
            after = last.position;
            for entry in page {
                let mut detail: Map<String, Value> = serde_json::from_str(&entry.detail_json)
                    .with_context(|| format!("journal entry {} is damaged", entry.position))?;
                detail.remove("kind");
                if context.json {
                    gathered.push(json!({
                        "position": entry.position,
                        "unix_ms": entry.unix_ms,
                        "epoch": entry.epoch,
                        "kind": entry.kind,
                        "detail": detail,
                    }));
                } else {
                    let (position, time) = (entry.position, show_time(entry.unix_ms));
                    let (epoch, kind, fields) =
                        (entry.epoch, entry.kind, fields(&detail).join(" "));
                    output::line(&format!(
                        "{position:>5}  {time}  epoch {epoch}  {kind:<15}  {fields}"
                    ))?;
                }
            }
        }
        if context.json { output::json(&gathered) } else { Ok(()) }
    }
}

/// `name=value` for each field that is set.
fn fields(detail: &Map<String, Value>) -> Vec<String> {
    let field = |(name, value): (&String, &Value)| match value {
        Value::Null | Value::Bool(false) => None,
        Value::String(text) if text.is_empty() => None,
        Value::Object(inner) if inner.is_empty() => None,
        Value::Object(inner) => Some(format!("{name}({})", fields(inner).join(" "))),
        _ => Some(format!("{name}={value}")),
    };
    detail.iter().filter_map(field).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unset_fields_are_left_out() {
        let detail = json!({"agent": "", "command": 4, "result": {"code": 0, "signal": null}});
        assert_eq!(fields(detail.as_object().unwrap()), ["command=4", "result(code=0)"]);
    }
}
