use anyhow::{Context as _, Result};
use serde_json::json;
use turnpoint_proto::v1::{GetSandboxRequest, ListNetworkFailuresRequest};

use super::Context;
use crate::{output, units, view};

/// Show a sandbox's network, and the latest connections and lookups that did not get through
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint network box")]
pub struct Network {
    /// The sandbox
    name: String,
}

impl Network {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, name) = (context.connect().await?, self.name);
        let sandbox =
            client.get_sandbox(GetSandboxRequest { sandbox: name.clone() }).await?.into_inner();
        let network = sandbox.network.as_ref();
        let network = network
            .with_context(|| format!("{name} has only loopback; `create --network` gives more"))?;
        let failures =
            client.list_network_failures(ListNetworkFailuresRequest { sandbox: name }).await?;
        let failures = failures.into_inner().failures.into_iter();
        if context.json {
            let mut shown = view::network_json(network);
            let failures = failures
                .map(|it| json!({"unix_ms": it.unix_ms, "target": it.target, "why": it.why}));
            shown["failures"] = failures.collect();
            return output::json(&shown);
        }
        let open = match (network.outbound, &network.allow[..]) {
            (false, _) => vec!["nothing".into()],
            (true, []) => vec!["every public address".into()],
            (true, rules) => rules.into(),
        };
        for (title, items) in [
            ("allowed", open),
            ("denied", network.deny.clone()),
            ("guarded", network.guard.clone()),
            ("intercepted", network.intercept.clone()),
            ("ports", view::ports(&sandbox)),
        ] {
            if !items.is_empty() {
                output::line(&format!("{title}: {}", items.join(", ")))?;
            }
        }
        output::table(
            ["TIME", "FAILED", "WHY"],
            failures.map(|it| [units::show_time(it.unix_ms), it.target, it.why]),
        )
    }
}
