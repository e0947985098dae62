use anyhow::Result;
use turnpoint_proto::v1::PinRequest;

use super::{Context, TurnName};
use crate::view;

/// Keep a checkpoint from being collected, and give it a label to restore or fork it by
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint pin box --label tests-pass
  turnpoint pin box 3")]
pub struct Pin {
    /// The sandbox
    name: String,
    /// The turn's number [default: the head]
    turn: Option<u64>,
    /// Up to 63 letters, digits, '.', '_' and '-', and not all digits
    #[arg(short, long)]
    label: Option<String>,
}

/// Take a checkpoint's pin and label off
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint unpin box tests-pass")]
pub struct Unpin {
    /// The sandbox
    name: String,
    /// The turn's number or label
    turn: TurnName,
}

impl Pin {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (Self { name: sandbox, turn, label }, remove) = (self, false);
        let request = PinRequest { sandbox, turn, label: label.unwrap_or_default(), remove };
        let turn = context.connect().await?.pin(request).await?.into_inner();
        let label =
            if turn.label.is_empty() { String::new() } else { format!(" as {}", turn.label) };
        context.print(&view::turn_json(&turn), &format!("pinned turn {}{label}", turn.turn))
    }
}

impl Unpin {
    pub async fn run(self, context: &Context) -> Result<()> {
        let TurnName { turn, label } = self.turn;
        let request = PinRequest { sandbox: self.name, turn, label, remove: true };
        let turn = context.connect().await?.pin(request).await?.into_inner();
        context.print(&view::turn_json(&turn), &format!("unpinned turn {}", turn.turn))
    }
}
