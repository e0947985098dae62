use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use turnpoint_proto::v1::{CreateRequest, GetSandboxRequest, Limits, Policy};

use super::{Context, RequestId};
use crate::{progress::Spinner, units, view};

/// Start a sandbox from a copy of a root tree; this is turn 0
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint create box --rootfs ./debian
  turnpoint create box --rootfs debian.tar.zst --cpus 2 --memory 512M --pids 256
  turnpoint create box --rootfs ./debian --ignore __pycache__ --ignore /root/.cache")]
pub struct Create {
    /// Up to 63 letters, digits, '.', '_' and '-', starting with a letter or digit
    name: String,
    /// A directory, or a tar archive (plain, gzip, xz or zstd)
    #[arg(long, value_name = "DIR|TAR", value_parser = units::absolute)]
    rootfs: String,
    /// The most processor time it may use, in cores [default: no limit]
    #[arg(long, value_name = "N", value_parser = units::cpus)]
    cpus: Option<f64>,
    /// The most memory it may use, such as 512M or 2G [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    memory: Option<u64>,
    /// The most processes and threads it may have [default: 4096]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Option<u32>,
    /// After a crash, wait for `restore` and do not recover
    #[arg(long)]
    manual_recovery: bool,
    /// Consent now to restoring checkpoints whose processes could not be saved
    #[arg(long)]
    accept_files_only: bool,
    /// How long a call may wait at the gate [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
    gate_deadline: Option<u64>,
    /// Open the gate when a checkpoint fails or misses that deadline
    #[arg(long)]
    fail_open: bool,
    /// Changes here need no checkpoint of their own: a name at any depth, or an absolute path; may
    /// have wildcards, and be repeated
    #[arg(long, value_name = "GLOB")]
    ignore: Vec<String>,
    #[command(flatten)]
    request: RequestId,
}

impl Create {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut client = context.connect().await?;
        let mut watcher = client.clone();
        let name = &self.name;
        let request = CreateRequest {
            name: name.clone(),
            rootfs: self.rootfs,
            limits: Some(Limits { cpus: self.cpus, memory_bytes: self.memory, pids: self.pids }),
            policy: Some(Policy {
                manual_recovery: self.manual_recovery,
                accept_files_only: self.accept_files_only,
                gate_deadline_ms: self.gate_deadline,
                fail_open: self.fail_open,
            }),
            ignored: self.ignore,
            request_id: self.request.id(),
        };
        let progress = async || {
            let sandbox = watcher.get_sandbox(GetSandboxRequest { sandbox: name.clone() }).await;
            Some(match sandbox.map(|s| (s.get_ref().imported_files, s.get_ref().imported_bytes)) {
                Ok((files @ 1.., bytes)) => {
                    let (files, bytes) = (HumanCount(files), HumanBytes(bytes));
                    format!("creating {name}: copied {files} files, {bytes}")
                }
                _ => format!("creating {name}"),
            })
        };
        let sandbox = Spinner::new().during(client.create(request), progress).await?.into_inner();
        context.print(&view::sandbox_json(&sandbox), &format!("created {name}"))
    }
}
