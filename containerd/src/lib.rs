//! The runtime `io.containerd.turnpoint.v1`: one process for each container, which is a client of the
//! daemon's API. The container's entry point is a background job of its sandbox.
//!
//! It touches the container's bundle and its sandbox's berth. A pod's other containers go to runc's shim.

/// Makes one of the API's calls, by way of [`Daemon::insist`].
macro_rules! call {
    ($daemon:expr, $method:ident, $request:expr) => {{
        let request = $request;
        $daemon
            .insist(|mut client| {
                let request = request.clone();
                async move { client.$method(request).await }
            })
            .await
    }};
}

mod berth;
mod bundle;
mod container;
mod daemon;
mod process;
mod service;

use std::{
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
    sync::Arc,
};

use containerd_shim::{
    Config, DeleteResponse, ExitSignal, Flags, Result, Shim, StartOpts, publisher::RemotePublisher,
    util::timestamp,
};

use crate::{bundle::Bundle, daemon::Daemon, process::KILLED, service::Service};

const RUNTIME: &str = "io.containerd.turnpoint.v1";
const PROGRAM: &str = "containerd-shim-turnpoint-v1";
const STOCK_PROGRAM: &str = "containerd-shim-runc-v2";

/// containerd calls it by a link's name, and it then starts itself by its own.
pub fn is_called() -> bool {
    let mut words = std::env::args_os();
    words.next().is_some_and(|it| Path::new(&it).ends_with(PROGRAM))
        || words.next().is_some_and(|it| it == "-namespace" || it == berth::HOLDER_VERB)
}

pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|it| it == berth::HOLDER_VERB) {
        return berth::hold();
    }
    if Bundle::read().is_ok_and(|it| it.is_for_runc()) {
        let cause = Command::new(STOCK_PROGRAM).args(std::env::args_os().skip(1)).exec();
        eprintln!("cannot run {STOCK_PROGRAM}: {cause}");
        return ExitCode::FAILURE;
    }
    let config = Config { no_reaper: true, no_sub_reaper: true, ..Config::default() };
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            runtime.block_on(containerd_shim::run::<Runtime>(RUNTIME, Some(config)));
            runtime.shutdown_background();
            ExitCode::SUCCESS
        }
        Err(cause) => {
            eprintln!("cannot start: {cause}");
            ExitCode::FAILURE
        }
    }
}

struct Runtime {
    namespace: String,
    id: String,
    exit: Arc<ExitSignal>,
}

#[async_trait::async_trait]
impl Shim for Runtime {
    type T = Service;

    async fn new(_: &str, flags: &Flags, _: &mut Config) -> Self {
        Self { namespace: flags.namespace.clone(), id: flags.id.clone(), exit: Arc::default() }
    }

    async fn start_shim(&mut self, options: StartOpts) -> Result<String> {
        let address = containerd_shim::spawn(options, &self.id, Vec::new()).await?;
        // A restarted containerd finds the shim by this.
        containerd_shim::util::write_str_to_file("address", &address).await?;
        Ok(address)
    }

    /// After the shim's own death. The sandbox may belong to another container by now.
    async fn delete_shim(&mut self) -> Result<DeleteResponse> {
        let stopped = async {
            let daemon = Daemon::of(&Bundle::read()?, &self.id).await?;
            if daemon.find().await?.is_some_and(|it| daemon.is_berthed(&it)) {
                let _vacant = berth::reserve(&daemon.berth).await?;
                daemon.stop().await?;
            }
            anyhow::Ok(())
        };
        // A daemon that is down stops it when it starts.
        let _ = stopped.await;
        Ok(DeleteResponse {
            exit_status: KILLED,
            exited_at: Some(timestamp()?).into(),
            ..Default::default()
        })
    }

    async fn wait(&mut self) {
        self.exit.wait().await;
    }

    async fn create_task_service(&self, publisher: RemotePublisher) -> Service {
        Service::new(&self.namespace, &self.id, publisher, self.exit.clone())
    }
}
