use anyhow::Result;
use turnpoint_proto::v1::{Host, ListHostsRequest};

use super::Context;
use crate::output;

/// List the hosts of the fleet
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint hosts
  turnpoint hosts --json

One whose lease has lapsed is listed for as long as it has sandboxes.")]
pub struct Hosts {}

impl Hosts {
    pub async fn run(self, context: &Context) -> Result<()> {
        let hosts = context
            .address
            .mover()
            .await?
            .list_hosts(ListHostsRequest {})
            .await?
            .into_inner()
            .hosts;
        if context.json {
            return output::json(&hosts);
        }
        let row = |host: Host| {
            let state = match host.drained {
                _ if host.lease_left_ms <= 0 => {
                    format!("lapsed {}s ago", -host.lease_left_ms / 1000)
                }
                true => "drained".into(),
                false => "ready".into(),
            };
            let Host {
                name, url, sandboxes, processor, kernel, criu, firecracker, filesystem, ..
            } = host;
            let row = [
                name,
                state,
                sandboxes.to_string(),
                url,
                processor,
                kernel,
                criu,
                firecracker,
                filesystem,
            ];
            row.map(|cell| if cell.is_empty() { "-".into() } else { cell })
        };
        let titles = [
            "NAME",
            "STATE",
            "SANDBOXES",
            "URL",
            "PROCESSOR",
            "KERNEL",
            "CRIU",
            "FIRECRACKER",
            "FILESYSTEM",
        ];
        output::table(titles, hosts.into_iter().map(row))
    }
}
