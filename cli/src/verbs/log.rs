use anyhow::Result;
use turnpoint_proto::v1::ListTurnsRequest;

use super::Context;
use crate::{
    output,
    units::{show_ms, show_time},
    view,
};

/// List a sandbox's turns, oldest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint log box
  turnpoint log box --all --json")]
pub struct Log {
    /// The sandbox
    name: String,
    /// Include unsaved work that a restore left behind
    #[arg(short, long)]
    all: bool,
}

impl Log {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request = ListTurnsRequest { sandbox: self.name, include_left_behind: self.all };
        let turns = context.connect().await?.list_turns(request).await?.into_inner().turns;
        if context.json {
            return view::print_log_json(&turns);
        }
        let rows = turns.iter().map(|turn| {
            let agent =
                if turn.agent.is_empty() { String::new() } else { format!("[{}] ", turn.agent) };
            [
                turn.turn.to_string(),
                turn.parent.map_or("-".to_owned(), |parent| parent.to_string()),
                show_time(turn.ended_unix_ms),
                view::outcome(turn).to_owned(),
                view::stored(turn).unwrap_or("-").to_owned(),
                show_ms(turn.checkpoint_ms),
                show_ms(turn.exposed_ms),
                agent + &view::reason(turn),
            ]
        });
        let header =
            ["TURN", "PARENT", "ENDED", "VERDICT", "STORED", "CHECKPOINT", "EXPOSED", "REASON"];
        output::table(header, rows)
    }
}
