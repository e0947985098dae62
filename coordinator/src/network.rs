//! Published ports. They belong to a sandbox, not to an instance, so a client that connects during a
//! restore waits for it, and reaches the new one. One that connects to a sleeping sandbox wakes it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    net::TcpListener,
    sync::{Mutex, Semaphore},
    task::JoinSet,
};
use tokio::{sync::watch, time::Instant};
use turnpoint_model::{Port, Spec};
use turnpoint_wire::shim::{Reply, Request};

use crate::{Coordinator, Error, Result, sandbox::Sandbox};

/// For each port. More stay in the kernel's queue.
const MAX_WAITING: usize = 64;
/// After a failure to wake, connections are closed for this long.
const WAKE_PERIOD: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Ports(Mutex<JoinSet<()>>);

/// Binds each of a spec's ports, and writes down the numbers that were picked.
pub async fn bind(spec: &mut Spec) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for Port { host, .. } in spec.network.iter_mut().flat_map(|network| &mut network.ports) {
        let bound = TcpListener::bind(*host).await.and_then(|it| Ok((it.local_addr()?, it)));
        let listener;
        (*host, listener) = bound.map_err(|cause| {
            Error::Refused(format!("cannot publish a port at {host}: {cause}; choose another"))
        })?;
        listeners.push(listener);
    }
    Ok(listeners)
}

/// The same for a sandbox that had them on another host. One that is taken here gets a new number, and one at
/// an address that this host lacks goes to loopback.
pub async fn bind_anew(spec: &mut Spec) -> Result<Vec<TcpListener>> {
    for Port { host, .. } in spec.network.iter_mut().flat_map(|network| &mut network.ports) {
        let (address, loopback) = (host.ip(), Ipv4Addr::LOCALHOST.into());
        let choices = [
            *host,
            (address, 0).into(),
            SocketAddr::new(loopback, host.port()),
            SocketAddr::new(loopback, 0),
        ];
        *host =
            TcpListener::bind(&choices[..]).await.and_then(|it| it.local_addr()).unwrap_or(*host);
    }
    bind(spec).await
}

impl Coordinator {
    /// Ports that have no listener yet are bound as soon as they are free.
    pub(crate) async fn open_ports(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        listeners: Vec<TcpListener>,
    ) {
        let (mut tasks, mut listeners) = (sandbox.ports.0.lock().await, listeners.into_iter());
        for &port in sandbox.spec.network.iter().flat_map(|network| &network.ports) {
            let listener = match listeners.next() {
                Some(listener) => Ok(listener),
                None => TcpListener::bind(port.host).await,
            };
            let listener = listener.inspect_err(|error| {
                tracing::warn!(sandbox = %sandbox.name, address = %port.host, %error, "a published port is taken");
            });
            tasks.spawn(serve(self.clone(), Arc::downgrade(sandbox), port, listener.ok()));
        }
    }
}

impl Sandbox {
    pub async fn close_ports(&self) {
        self.ports.0.lock().await.shutdown().await;
    }

    /// When, what, and why.
    pub async fn network_failures(&self) -> Result<Vec<(u64, String, String)>> {
        let run = self.recovered().await;
        if run.is_asleep() {
            return Ok(Vec::new());
        }
        let instance = run.running()?;
        match instance.shim().request(&Request::NetworkFailures).await?.next().await? {
            Reply::NetworkFailures(failures) => Ok(failures),
            other => Err(turnpoint_engine::Error::unexpected(&other).into()),
        }
    }
}

async fn serve(
    coordinator: Arc<Coordinator>,
    sandbox: Weak<Sandbox>,
    port: Port,
    listener: Option<TcpListener>,
) {
    let listener = match listener {
        Some(listener) => listener,
        None => bind_once_free(port.host).await,
    };
    let room = Arc::new(Semaphore::new(MAX_WAITING));
    let failed_at = Arc::new(watch::Sender::new(None::<Instant>));
    while let Ok(room) = room.clone().acquire_owned().await {
        let Ok((outside, _)) = listener.accept().await else {
            tokio::time::sleep(RETRY_PERIOD).await;
            continue;
        };
        let Some(sandbox) = sandbox.upgrade() else { return };
        let has_just_failed = failed_at.borrow().is_some_and(|at| at.elapsed() < WAKE_PERIOD);
        if has_just_failed && sandbox.run().is_asleep() {
            continue;
        }
        let (coordinator, failed_at) = (coordinator.clone(), failed_at.clone());
        tokio::spawn(async move {
            let _room = room;
            let _visit = match coordinator.visit(&sandbox).await {
                Ok(visit) => visit,
                Err(Error::Drained | Error::Moved) => return,
                Err(error) => {
                    failed_at.send_replace(Some(Instant::now()));
                    tracing::warn!(sandbox = %sandbox.name, %error, "a connection was turned away");
                    return;
                }
            };
            while let run = sandbox.recovered().await
                && let Ok(instance) = run.running()
                && let Err(turnpoint_engine::Error::Gone) =
                    instance.shim().let_in(&outside, port.sandbox).await
            {
                run.stopped().await;
            }
        });
    }
}

async fn bind_once_free(address: SocketAddr) -> TcpListener {
    loop {
        tokio::time::sleep(RETRY_PERIOD).await;
        if let Ok(listener) = TcpListener::bind(address).await {
            return listener;
        }
    }
}
