use anyhow::Result;
use turnpoint_proto::v1::ForkRequest;

use super::{
    Agent, Context, RequestId,
    restore::{StateOut, files_only_note, restored_json, warn_if_inexact},
};
use crate::{progress::spin, view};

/// Make a second, independent sandbox from a checkpoint
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint fork box copy
  turnpoint fork box second-try --from 3")]
pub struct Fork {
    /// The sandbox
    name: String,
    /// The new sandbox's name
    new: String,
    /// The turn that becomes the new sandbox's turn 0 [default: the head]
    #[arg(long, value_name = "TURN")]
    from: Option<u64>,
    /// Start with the files alone; needed for a turn whose processes could not be saved
    #[arg(long)]
    files_only: bool,
    #[command(flatten)]
    state: StateOut,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
}

impl Fork {
    pub async fn run(self, context: &Context) -> Result<()> {
        self.state.check()?;
        let mut client = context.connect().await?;
        let (name, new) = (self.name, self.new);
        let request = ForkRequest {
            sandbox: name.clone(),
            name: new.clone(),
            turn: self.from,
            agent: self.agent.id(),
            request_id: self.request.id(),
            files_only: self.files_only,
        };
        let forked = spin(&format!("forking {name}"), client.fork(request)).await?.into_inner();
        self.state.save(&mut client, &forked, self.agent.id()).await?;
        warn_if_inexact(&forked);
        let from = self.from.map_or("the head".to_owned(), |turn| format!("turn {turn}"));
        let ports = forked.sandbox.as_ref().map(view::ports_note).unwrap_or_default();
        let line = format!("forked {new} from {from} of {name}{}{ports}", files_only_note(&forked));
        context.print(&restored_json(&forked), &line)
    }
}
