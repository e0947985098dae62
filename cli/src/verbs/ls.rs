use anyhow::Result;
use indicatif::HumanBytes;
use turnpoint_proto::v1::{ListSandboxesRequest, Sandbox, SandboxState};

use super::Context;
use crate::{output, units, view};

/// List the sandboxes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint ls
  turnpoint ls --label team=ml --state crashed --json
  turnpoint ls --label scratch --quiet")]
pub struct Ls {
    /// Only those with this label, or this value of it; if repeated, with all of them
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Only those in this state
    #[arg(long, value_parser = ["creating", "running", "asleep", "recovering", "crashed", "stranded"])]
    state: Option<String>,
    /// Those of every tenant, each as TENANT/NAME
    #[arg(long)]
    all_tenants: bool,
    /// Print only their names
    #[arg(short, long)]
    quiet: bool,
}

impl Ls {
    pub async fn run(self, context: &Context) -> Result<()> {
        let state = self.state.map(|state| format!("SANDBOX_STATE_{}", state.to_ascii_uppercase()));
        let state = state.and_then(|name| SandboxState::from_str_name(&name)).unwrap_or_default();
        let request = ListSandboxesRequest {
            labels: self.label,
            state: state.into(),
            all_tenants: self.all_tenants,
        };
        let listed = context.connect().await?.list_sandboxes(request).await?;
        let mut sandboxes = listed.get_ref().sandboxes.iter();
        if context.json {
            return output::json(&sandboxes.map(view::sandbox_json).collect::<Vec<_>>());
        }
        let name = |it: &Sandbox| {
            if self.all_tenants { format!("{}/{}", it.tenant, it.name) } else { it.name.clone() }
        };
        if self.quiet {
            return sandboxes.try_for_each(|sandbox| output::line(&name(sandbox)));
        }
        let rows = sandboxes.map(|sandbox| {
            let limits = sandbox.limits.unwrap_or_default();
            let labels = sandbox.labels.iter().map(|(key, value)| format!("{key}={value}"));
            let row = [
                name(sandbox),
                view::sandbox_state(sandbox.state()).to_owned(),
                sandbox.head.to_string(),
                sandbox.epoch.to_string(),
                limits.cpus.map(|cpus| cpus.to_string()).unwrap_or_default(),
                limits.memory_bytes.map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default(),
                units::show_time(sandbox.created_unix_ms),
                sandbox.expires_unix_ms.map(units::show_time).unwrap_or_default(),
                view::ports(sandbox).join(","),
                Vec::from_iter(labels).join(","),
                sandbox.host.clone(),
            ];
            row.map(|cell| if cell.is_empty() { "-".into() } else { cell })
        });
        let titles = [
            "NAME", "STATE", "HEAD", "EPOCH", "CPUS", "MEMORY", "CREATED", "EXPIRES", "PORTS",
            "LABELS", "HOST",
        ];
        let is_a_fleet = listed.get_ref().sandboxes.iter().any(|it| !it.host.is_empty());
        let columns = titles.len() - usize::from(!is_a_fleet);
        output::rows(
            [titles.map(String::from)].into_iter().chain(rows).map(|row| row[..columns].to_vec()),
        )
    }
}
