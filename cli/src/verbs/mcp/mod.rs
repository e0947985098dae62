mod tools;

use anyhow::Result;
use rmcp::ServiceExt;
use turnpoint_proto::v1::GetSandboxRequest;

use super::{Agent, Context};

/// Serve one sandbox to an agent as MCP tools, on stdin and stdout
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint mcp box
  turnpoint mcp box --forks 0 --token-file box.token")]
pub struct Mcp {
    /// The sandbox
    name: String,
    /// How many forks the agent may have at once, called NAME.fork-1 and so on
    #[arg(long, value_name = "N", default_value = "4")]
    forks: u32,
    #[command(flatten)]
    agent: Agent,
}

impl Mcp {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        client.get_sandbox(GetSandboxRequest { sandbox: self.name.clone() }).await?;
        let tools =
            tools::Tools { client, name: self.name, forks: self.forks, agent: self.agent.id() };
        tools.serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    }
}
