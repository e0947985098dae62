use anyhow::{Result, ensure};
use serde_json::json;
use turnpoint_proto::v1::VerifyRequest;

use super::Context;
use crate::{output, output::count, progress::spin, view};

/// Restore a checkpoint on the side, and check that it equals the sandbox at its cut
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint verify box
  turnpoint verify box --turn 3")]
pub struct Verify {
    /// The sandbox
    name: String,
    /// A turn that `serve --audit` fingerprinted [default: a checkpoint taken now, and not kept]
    #[arg(long, value_name = "TURN")]
    turn: Option<u64>,
}

impl Verify {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, name) = (context.connect().await?, self.name);
        let request = VerifyRequest { sandbox: name.clone(), turn: self.turn, running: false };
        let answer = spin(&format!("verifying {name}"), client.verify(request)).await?.into_inner();
        let comparison = answer.comparison.clone().unwrap_or_default();
        let verdict = view::verdict(answer.verdict()).unwrap_or_default();
        if context.json {
            output::json(&json!({
                "verdict": verdict,
                "reason": answer.reason,
                "files_only": answer.files_only,
                "comparison": view::comparison_json(&comparison),
            }))?;
        } else {
            let which = self.turn.map_or("a checkpoint now".into(), |turn| format!("turn {turn}"));
            output::line(&format!("{which} is {verdict}: {}", answer.reason))?;
            let (facts, unchecked) =
                (comparison.facts - comparison.unchecked, comparison.unchecked);
            output::line(&format!(
                "compared {}; {} differ",
                count(facts, "fact"),
                comparison.differing
            ))?;
            if unchecked > 0 {
                let left = count(unchecked, "fact");
                output::line(&format!("left out {left} that a freeze alters in a sleeper"))?;
            }
            comparison.differences.iter().try_for_each(|one| output::line(&format!("  {one}")))?;
        }
        ensure!(comparison.differing == 0, "the restored copy of {name} differs from its cut");
        ensure!(!answer.files_only, "only the files of {name} can be restored");
        Ok(())
    }
}
