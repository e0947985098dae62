use anyhow::Result;
use serde_json::{Value, json};
use turnpoint_proto::v1::{Approval, ApproveRequest, ListApprovalsRequest};

use super::Context;
use crate::{output, units};

/// Give leave for one effect and print its id, or list the approvals
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  turnpoint approve box '{"amount": 500, "to": "acme"}' --group payments --expire 1h
  turnpoint approve box"#)]
pub struct Approve {
    /// The sandbox
    name: String,
    /// The effect's arguments, as they will be declared
    arguments: Option<String>,
    /// The effect's group
    #[arg(long, requires = "arguments")]
    group: Option<String>,
    /// It holds only for this long
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms, requires = "arguments")]
    expire: Option<u64>,
    /// For whoever reads it, such as who gave it
    #[arg(long, value_name = "TEXT", requires = "arguments")]
    note: Option<String>,
}

impl Approve {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, sandbox) = (context.keep_books().await?, self.name);
        if let Some(arguments) = self.arguments {
            let (group, note) = (self.group.unwrap_or_default(), self.note.unwrap_or_default());
            let request =
                ApproveRequest { sandbox, group, arguments, lifetime_ms: self.expire, note };
            let approval = client.approve(request).await?.into_inner();
            return context.print(&as_json(&approval), &approval.id);
        }
        let all =
            client.list_approvals(ListApprovalsRequest { sandbox }).await?.into_inner().approvals;
        if context.json {
            return output::json(&Vec::from_iter(all.iter().map(as_json)));
        }
        let row = |it: Approval| {
            let (spent, expiry) = (
                it.spent_on.map(|id| format!("effect {id}")),
                it.expires_unix_ms.map(units::show_time),
            );
            [
                it.id,
                spent.unwrap_or("-".into()),
                expiry.unwrap_or("-".into()),
                it.group,
                it.arguments,
                it.note,
            ]
        };
        output::table(
            ["ID", "SPENT ON", "EXPIRES", "GROUP", "ARGUMENTS", "NOTE"],
            all.into_iter().map(row),
        )
    }
}

fn as_json(Approval { id, group, arguments, expires_unix_ms, note, spent_on }: &Approval) -> Value {
    json!({"id": id, "group": group, "arguments": arguments, "expires_unix_ms": expires_unix_ms, "note": note, "spent_on": spent_on})
}
