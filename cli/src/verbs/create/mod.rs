mod oversight;
mod values;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use turnpoint_proto::v1::{
    Copy, CreateRequest, GetSandboxRequest, Limits, Mount, Network, Policy, Port, Sandbox,
};

use super::{Context, RequestId, Runtime, gc::Retention};
use crate::{progress::Spinner, units, view};

/// Start a sandbox from an OCI image or a root tree; this is turn 0
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint create box --image python:3.13 --network --copy .:/app --publish 8000
  turnpoint create box --image ./saved.tar --mount ~/data:/data:ro --label team=ml --expire 2h
  turnpoint create box --image node --network --allow registry.npmjs.org --allow '*.github.com'
  turnpoint create box --image my-app --network --guard https://api.stripe.com/v1
  turnpoint create box --rootfs debian.tar.zst --cpus 2 --memory 512M --pids 256
  turnpoint create box --image debian --runtime microvm --cpus 2 --memory 4G
  turnpoint create box --rootfs ./debian --ignore __pycache__ --ignore /root/.cache")]
#[command(group = clap::ArgGroup::new("origin").args(["image", "rootfs"]).required(true))]
pub struct Create {
    /// Up to 63 letters, digits, '.', '_' and '-', starting with a letter or digit
    name: String,
    #[command(flatten)]
    blueprint: Blueprint,
}

#[derive(clap::Args)]
pub struct Blueprint {
    /// An image in a registry; or the path of an OCI layout or `docker save` archive, with any :TAG
    #[arg(long, value_name = "REF", value_parser = values::image)]
    #[arg(conflicts_with = "rootfs")]
    image: Option<String>,
    /// A directory, or a tar archive (plain, gzip, xz or zstd)
    #[arg(long, value_name = "DIR|TAR", value_parser = units::absolute)]
    rootfs: Option<String>,
    /// What it runs in
    #[arg(long, value_enum, default_value = "container")]
    runtime: Runtime,
    /// Let it make TCP connections and DNS lookups; the host and private ranges stay closed
    #[arg(long)]
    network: bool,
    /// Open only these: a name, *.name, address, range or *, with any :port; may be repeated
    #[arg(long, value_name = "RULE", requires = "network", value_delimiter = ',')]
    allow: Vec<String>,
    /// Close these, whatever is allowed; may be repeated
    #[arg(long, value_name = "RULE", requires = "network", value_delimiter = ',')]
    deny: Vec<String>,
    /// Treat each request here that may change something as an effect, which no restore repeats; may be repeated
    #[arg(long, value_name = "URL", requires = "network")]
    guard: Vec<String>,
    /// Read HTTPS to these hosts, to record its requests one by one; may be repeated
    #[arg(long, value_name = "RULE", requires = "network", value_delimiter = ',')]
    intercept: Vec<String>,
    /// Allow its forks no new declared or guarded effect
    #[arg(long)]
    deny_fork_effects: bool,
    /// Reach its TCP port through one of the host's [default: a free one, on 127.0.0.1]; may be repeated
    #[arg(short, long, value_name = "[[ADDRESS:]HOST_PORT:]PORT", value_parser = values::port)]
    publish: Vec<Port>,
    /// Copy a file or folder into its checkpointed tree; may be repeated
    #[arg(long, value_name = "HOST:PATH", value_parser = values::copy)]
    copy: Vec<Copy>,
    /// Share a folder, which no restore rewinds; may be repeated
    #[arg(long, value_name = "HOST:PATH[:ro]", value_parser = values::mount)]
    mount: Vec<Mount>,
    /// A label to find it by; may be repeated
    #[arg(short, long, value_name = "KEY[=VALUE]", value_parser = values::label)]
    label: Vec<(String, String)>,
    /// Remove it, with its checkpoints, this long after it is made, such as 30m or 7d
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
    expire: Option<u64>,
    /// Put it to sleep once it has been idle for this long, such as 5m; the next command wakes it
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
    sleep_after: Option<u64>,
    #[command(flatten)]
    retention: Retention,
    /// The most processor time it may use, in cores [default: no limit]
    #[arg(long, value_name = "N", value_parser = units::cpus)]
    cpus: Option<f64>,
    /// The most memory it may use, such as 512M or 2G [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    memory: Option<u64>,
    /// The most that it may write to its files, with what its checkpoints keep [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    disk: Option<u64>,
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
    /// Keep the gate shut until each checkpoint is in the remote store too
    #[arg(long)]
    wait_for_remote: bool,
    /// Have this host of the fleet keep its last remote checkpoint at hand, and be the first to take it over
    #[arg(long, value_name = "HOST")]
    standby_host: Option<String>,
    /// Changes here need no checkpoint of their own: a name at any depth, or an absolute path; may
    /// have wildcards, and be repeated
    #[arg(long, value_name = "GLOB")]
    ignore: Vec<String>,
    /// Keep uploads and commands' input in its journal, so that the run can be replayed whole
    #[arg(long)]
    record_input: bool,
    #[command(flatten)]
    oversight: oversight::Oversight,
    #[command(flatten)]
    request: RequestId,
}

impl Create {
    pub async fn run(self, context: &Context) -> Result<()> {
        let sandbox = self.blueprint.create(&self.name, context).await?;
        context.print(
            &view::sandbox_json(&sandbox),
            &format!("created {}{}", self.name, view::ports_note(&sandbox)),
        )
    }
}

impl Blueprint {
    pub fn has_origin(&self) -> bool {
        self.image.is_some() || self.rootfs.is_some()
    }

    pub async fn create(self, name: &str, context: &Context) -> Result<Sandbox> {
        let mut client = context.connect().await?;
        let mut watcher = client.clone();
        let (authority, watches) = self.oversight.given();
        let request = CreateRequest {
            berth: String::new(),
            name: name.into(),
            authority: Some(authority),
            watches,
            runtime: self.runtime.in_api().into(),
            rootfs: self.rootfs.unwrap_or_default(),
            docker_config: self
                .image
                .as_ref()
                .filter(|_| context.address.token.is_none())
                .and_then(|_| values::docker_config())
                .unwrap_or_default(),
            image: self.image.unwrap_or_default(),
            network: Some(Network {
                outbound: self.network,
                allow: self.allow,
                deny: self.deny,
                ports: self.publish,
                guard: self.guard,
                intercept: self.intercept,
            }),
            copies: self.copy,
            mounts: self.mount,
            labels: self.label.into_iter().collect(),
            lifetime_ms: self.expire,
            sleep_after_ms: self.sleep_after,
            retention: self.retention.given(),
            limits: Some(Limits {
                cpus: self.cpus,
                memory_bytes: self.memory,
                pids: self.pids,
                disk_bytes: self.disk,
            }),
            policy: Some(Policy {
                manual_recovery: self.manual_recovery,
                accept_files_only: self.accept_files_only,
                gate_deadline_ms: self.gate_deadline,
                fail_open: self.fail_open,
                accept_inexact: false,
                deny_fork_effects: self.deny_fork_effects,
                wait_for_remote: self.wait_for_remote,
            }),
            standby_host: self.standby_host.unwrap_or_default(),
            ignored: self.ignore,
            record_input: self.record_input,
            request_id: self.request.id(),
        };
        let progress = async || {
            let sandbox = watcher.get_sandbox(GetSandboxRequest { sandbox: name.into() }).await;
            let sandbox = sandbox.map(|answer| answer.into_inner()).unwrap_or_default();
            Some(match (sandbox.imported_files, sandbox.imported_bytes, sandbox.fetched_bytes) {
                (0, _, fetched @ 1..) => {
                    format!("creating {name}: fetched {}", HumanBytes(fetched))
                }
                (files @ 1.., bytes, _) => {
                    let (files, bytes) = (HumanCount(files), HumanBytes(bytes));
                    format!("creating {name}: copied {files} files, {bytes}")
                }
                _ => format!("creating {name}"),
            })
        };
        Ok(Spinner::new().during(client.create(request), progress).await?.into_inner())
    }
}
