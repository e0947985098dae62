use anyhow::Result;
use turnpoint_proto::v1::GetProxyRequest;

use super::{Agent, Context};
use crate::output;

/// Print the variables that point an agent on the host at the LLM proxy
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint proxy box
  turnpoint proxy box --agent reviewer --json

To use them: env $(turnpoint proxy box) python3 agent.py")]
pub struct Proxy {
    /// The sandbox whose turns its calls end
    name: String,
    #[command(flatten)]
    agent: Agent,
}

impl Proxy {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request = GetProxyRequest { sandbox: self.name, agent: self.agent.id() };
        let variables = context.oversee().await?.get_proxy(request).await?.into_inner().variables;
        if context.json {
            return output::json(&variables);
        }
        variables.iter().try_for_each(|(name, value)| output::line(&format!("{name}={value}")))
    }
}
