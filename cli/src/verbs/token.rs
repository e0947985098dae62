use anyhow::Result;
use serde_json::{Value, json};
use turnpoint_proto::v1::{
    self, CreateTokenRequest, Limits, ListTokensRequest, Quota, RevokeTokenRequest,
};

use super::Context;
use crate::{output, units};

/// Make, list or revoke the tokens that let others call the daemon
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint token create --tenant acme --sandboxes 20 --memory 4G --expire 90d
  turnpoint token create --sandbox box --sandboxes 4
  turnpoint token create --metrics
  turnpoint token ls")]
pub struct Token {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a new one for the tenant; it cannot be shown again
    Create(Create),
    /// List those of every tenant
    Ls,
    /// Take one back
    Revoke {
        /// As it is listed
        id: String,
    },
}

#[derive(clap::Args)]
struct Create {
    /// It reaches only this sandbox, and the forks that it makes
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    /// It reads the metrics, and nothing else
    #[arg(long, conflicts_with = "sandbox")]
    metrics: bool,
    /// It makes no sandbox while it can reach this many [default: no limit; 1 with --sandbox]
    #[arg(long, value_name = "N")]
    sandboxes: Option<u32>,
    /// The most cores for each that it makes
    #[arg(long, value_name = "N", value_parser = units::cpus)]
    cpus: Option<f64>,
    /// The most memory for each
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    memory: Option<u64>,
    /// The most disk for each
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    disk: Option<u64>,
    /// The most processes and threads for each
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// It lasts only this long
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
    expire: Option<u64>,
    /// For whoever lists it
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

impl Token {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.address.doorkeeper().await?;
        match self.action {
            Action::Create(Create {
                sandbox,
                metrics,
                sandboxes,
                cpus,
                memory,
                disk,
                pids,
                expire,
                note,
            }) => {
                let each = Some(Limits { cpus, memory_bytes: memory, pids, disk_bytes: disk });
                let (sandbox, note, quota) = (
                    sandbox.unwrap_or_default(),
                    note.unwrap_or_default(),
                    Some(Quota { sandboxes, each }),
                );
                let made = client
                    .create_token(CreateTokenRequest {
                        sandbox,
                        metrics,
                        quota,
                        lifetime_ms: expire,
                        note,
                    })
                    .await?
                    .into_inner();
                let mut shown = as_json(&made.token.unwrap_or_default());
                shown["secret"] = json!(made.secret);
                context.print(&shown, &made.secret)
            }
            Action::Revoke { id } => {
                client.revoke_token(RevokeTokenRequest { id: id.clone() }).await?;
                context.print(&json!({"id": id}), &format!("revoked {id}"))
            }
            Action::Ls => {
                let all = client.list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
                if context.json {
                    return output::json(&Vec::from_iter(all.iter().map(as_json)));
                }
                let row = |it: v1::Token| {
                    let reach = match (it.metrics, &*it.sandbox) {
                        (true, _) => "the metrics".into(),
                        (_, "") => it.tenant,
                        (_, sandbox) => format!("{}/{sandbox}", it.tenant),
                    };
                    [it.id, reach, it.expires_unix_ms.map_or("-".into(), units::show_time), it.note]
                };
                output::table(["ID", "REACHES", "EXPIRES", "NOTE"], all.into_iter().map(row))
            }
        }
    }
}

fn as_json(
    v1::Token { id, tenant, sandbox, metrics, quota, expires_unix_ms, note }: &v1::Token,
) -> Value {
    let sandbox = Some(sandbox).filter(|it| !it.is_empty());
    json!({"id": id, "tenant": tenant, "sandbox": sandbox, "metrics": metrics, "quota": quota, "expires_unix_ms": expires_unix_ms, "note": note})
}
