use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    os::{linux::net::SocketAddrExt, unix::net},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use turnpoint_coordinator::{Coordinator, Doors, Options, Tls};
use turnpoint_engine::{Config, Engine, PoolOptions};
use turnpoint_llm::Url;
use turnpoint_scheduler::{Deadlines, Limits};

use super::{
    CriuChoice, MicroVmChoice, ZfsChoice,
    access::AccessChoice,
    fleet::FleetChoice,
    proxy::{ProxyChoice, web_address},
    require_root,
};
use crate::{logs, output, units};

/// Run the daemon in the foreground; sandboxes keep running when it stops
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint serve
  turnpoint serve --config /etc/turnpoint/turnpoint.toml --check
  turnpoint serve --zfs tank/agents
  turnpoint serve --catalog postgres://turnpoint@db.internal/turnpoint --store s3://checkpoints
  turnpoint serve --proxy 127.0.0.1:7878 --anthropic-key-file /etc/turnpoint/anthropic.key
  turnpoint serve --state-dir /srv/turnpoint --pool-size 20G --pool-max 200G")]
pub struct Serve {
    /// A TOML file whose keys are these options, and `state-dir`; what is given here outranks it
    #[arg(long, value_name = "FILE", env = "TURNPOINT_CONFIG")]
    config: Option<PathBuf>,
    /// Only check the options and that file
    #[arg(long)]
    check: bool,
    /// Of the logs on stderr
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: logs::Format,
    /// Send traces to this OpenTelemetry collector, by OTLP over gRPC
    #[arg(long, value_name = "URL", value_parser = web_address)]
    otlp_endpoint: Option<Url>,
    #[command(flatten)]
    criu: CriuChoice,
    #[command(flatten)]
    zfs: ZfsChoice,
    #[command(flatten)]
    microvms: MicroVmChoice,
    /// How long a microVM's guest may take to say what has changed, before all of it is saved
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::duration_ms)]
    guest_deadline: u64,
    /// How many checkpoints may be taken at once [default: two for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    checkpoint_workers: Option<u16>,
    /// How much they may be expected to write between them; a larger one runs alone [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    checkpoint_bytes: Option<u64>,
    /// Keep sandboxes that are likely to be restored, forked or created ready, in this much memory
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    standby_memory: Option<u64>,
    /// Dump only the pages that the kernel has marked as written; wrong for a program that clears
    /// those marks itself
    #[arg(long)]
    soft_dirty: bool,
    /// Bring all memory back before a restored sandbox runs, however large it is
    #[arg(long)]
    eager_restore: bool,
    /// The first size of the btrfs image, if the state directory is not on btrfs [default: 4G]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes, conflicts_with = "zfs")]
    pool_size: Option<u64>,
    /// The size at which that image stops growing [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes, conflicts_with = "zfs")]
    pool_max: Option<u64>,
    /// Have the oracle check this share of verdicts, from 0 to 1, and the restores of those turns;
    /// each check reads the whole sandbox while it is frozen
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = units::share)]
    audit: f64,
    /// Do without a kernel hook, as on a kernel that lacks it; may be repeated
    #[arg(long, value_name = "HOOK")]
    without_hook: Vec<String>,
    /// A name server for sandboxes' lookups; may be repeated [default: those in /etc/resolv.conf]
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = units::name_server)]
    dns: Vec<SocketAddr>,
    /// A registry that may be reached without TLS, as those on loopback may; may be repeated
    #[arg(long, value_name = "HOST[:PORT]")]
    insecure_registry: Vec<String>,
    /// How much of the layers that registries have sent is kept
    #[arg(long, value_name = "SIZE", default_value = "10G", value_parser = units::bytes)]
    layer_cache: u64,
    /// Post each escalation here, as JSON
    #[arg(long, value_name = "URL", value_parser = web_address)]
    escalation_webhook: Option<Url>,
    #[command(flatten)]
    access: AccessChoice,
    #[command(flatten)]
    proxy: ProxyChoice,
    #[command(flatten)]
    fleet: FleetChoice,
}

impl Serve {
    pub fn run(self, state_dir: &Path) -> Result<()> {
        let (doors, offers) = self.access.options()?;
        let (proxy, standby_bytes) =
            (self.proxy.options(doors.tls.clone())?, self.standby_memory.unwrap_or(0));
        doors
            .listen
            .iter()
            .chain(&proxy.address)
            .try_for_each(|it| Tls::required_at(doors.tls.as_ref(), *it))?;
        let options = Options {
            offers,
            standby_bytes,
            proxy,
            webhook: self.escalation_webhook,
            fleet: self.fleet.options()?,
        };
        if self.check {
            return output::line("the settings are sound");
        }
        require_root("serve")?;
        // Each running command takes a few descriptors.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let runtime = tokio::runtime::Runtime::new().context("cannot start")?;
        let traces = runtime.block_on(async {
            logs::start_for_the_daemon(self.log_format, self.otlp_endpoint.as_ref())
        })?;
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let usual_bytes =
            PoolOptions::default().initial_bytes.min(self.pool_max.unwrap_or(u64::MAX));
        let config = Config {
            criu: self.criu.criu,
            microvm: self.microvms.options(Duration::from_millis(self.guest_deadline)),
            pool: PoolOptions {
                initial_bytes: self.pool_size.unwrap_or(usual_bytes),
                max_bytes: self.pool_max,
            },
            zfs: self.zfs.zfs,
            scheduler: Box::new(Deadlines::new(Limits {
                workers: self.checkpoint_workers.map_or(Limits::usual_workers(cores), usize::from),
                bytes: self.checkpoint_bytes.unwrap_or(Limits::USUAL_BYTES),
            })),
            without_hooks: self.without_hook,
            audit_share: self.audit,
            resolvers: self.dns,
            soft_dirty: self.soft_dirty,
            eager_restore: self.eager_restore,
            insecure_registries: self.insecure_registry,
            layer_cache_bytes: self.layer_cache,
        };
        let engine = Engine::open(state_dir, config)?;
        let served = runtime.block_on(serve(engine, options, doors));
        let _ = traces.map(|it| it.shutdown());
        // The next start finishes or undoes whatever this cuts short.
        runtime.shutdown_background();
        served
    }
}

async fn serve(engine: Engine, options: Options, doors: Doors) -> Result<()> {
    let coordinator = Coordinator::start(engine, options).await?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = async {
        if let Err(error) = tell_systemd() {
            tracing::warn!(%error, "systemd has not been told that the daemon is ready");
        }
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let served = turnpoint_coordinator::serve(coordinator.clone(), doors, stop).await;
    if let Some(why) = coordinator.why_ousted() {
        return Err(crate::failure::Final(why).into());
    }
    served?;
    tracing::info!("stopped; sandboxes keep running, and `turnpoint purge --yes` removes them");
    Ok(())
}

fn tell_systemd() -> std::io::Result<()> {
    let Some(place) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match place.as_encoded_bytes() {
        [b'@', name @ ..] => net::SocketAddr::from_abstract_name(name)?,
        _ => net::SocketAddr::from_pathname(&place)?,
    };
    net::UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
