//! A sandbox's way out, and the way in to its published ports.
//!
//! ```text
//! sandbox's namespace     the gateway's own namespace          host's namespace
//! eth0 192.0.0.2 ──────── 192.0.0.1, and every other address
//!                         one listener for every port ───────► rules ► a new connection
//!                         port 53 ───────────────────────────► rules ► the host's resolvers
//! ```
//!
//! No packet crosses to the host's namespace, which gets no link, route or firewall rule: only the
//! bytes of connections that the gateway has ended and begun again. All that it needs of a sandbox is
//! a link: a veth pair for a container, or a tap device for a microVM.
//!
//! What may change the world is logged before it leaves, and requests to guarded endpoints go by way
//! of the daemon.

mod carry;
mod dns;
mod guard;
mod http;
mod log;
mod mirror;
mod names;
mod netlink;
mod relay;
mod resolver;
mod rules;
mod tap;
mod tls;
mod wiring;

use std::{
    collections::{BTreeSet, VecDeque},
    io,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

pub use guard::{Failure as Unanswered, GUARD_SOCKET, Guards, Plea, Response, Verdict};
pub use log::{Logbook, Note, boot_clock};
pub use netlink::LINK_NAME;
pub use rules::{BadRule, Rules};
pub use tls::{new_signer, provider as crypto_provider};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
    runtime::Handle,
    sync::Semaphore,
    time::timeout,
};
use turnpoint_wire::shim::Network;
pub use wiring::{Wiring, hand_over_link, raise_loopback};

use crate::{log::Log, names::Names, resolver::Resolver, rules::Denial, tls::Forger};

/// From the range that RFC 7335 sets aside for links that end inside one machine.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// Every sandbox's link is alike, so that a process finds after a restore what it knew before.
pub const SANDBOX_HARDWARE: [u8; 6] = [2, 0, 192, 0, 0, 2];
const GATEWAY_HARDWARE: [u8; 6] = [2, 0, 192, 0, 0, 1];

const DNS_PORT: u16 = 53;
/// Each way.
const MAX_CONNECTIONS: usize = 1024;
const MAX_FAILURES: usize = 100;
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Gateway {
    rules: Rules,
    is_in_a_pod: bool,
    guards: Guards,
    forger: Option<Forger>,
    log: Log,
    /// The effects whose responses have gone to clients that are still connected.
    on_the_way: Mutex<BTreeSet<turnpoint_model::EffectId>>,
    /// Its instance's, where the daemon listens for guarded requests.
    directory: std::fs::File,
    resolver: Resolver,
    names: Mutex<Names>,
    /// When it last looked up the allowed names by itself.
    refreshed: tokio::sync::Mutex<Option<Instant>>,
    failures: Mutex<VecDeque<Failure>>,
    inbound: Semaphore,
    wiring: Wiring,
    runtime: Handle,
}

/// A connection or a lookup that did not get through. The sandbox sees only a reset, or no such name.
#[derive(Clone)]
pub struct Failure {
    pub unix_ms: u64,
    pub target: String,
    pub why: String,
}

impl Gateway {
    /// Serves on a thread of its own, until the process ends.
    pub fn start(wiring: Wiring, network: &Network, directory: &Path) -> io::Result<Arc<Self>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (listener, questions) = {
            let _context = runtime.enter();
            let listener = TcpListener::from_std(wiring.listener.try_clone()?)?;
            (listener, UdpSocket::from_std(wiring.questions.try_clone()?)?)
        };
        let gateway = Arc::new(Self {
            rules: Rules::new(network.outbound, &network.allow, &network.deny)
                .map_err(io::Error::other)?,
            is_in_a_pod: network.pod.is_some(),
            guards: Guards::new(&network.guard, &network.intercept).map_err(io::Error::other)?,
            forger: network.signer.as_ref().map(|(_, key)| Forger::new(key)).transpose()?,
            log: Log::create(directory)?,
            on_the_way: Mutex::default(),
            directory: std::fs::File::open(directory)?,
            resolver: Resolver(network.resolvers.clone()),
            names: Mutex::default(),
            refreshed: Default::default(),
            failures: Mutex::default(),
            inbound: Semaphore::new(MAX_CONNECTIONS),
            wiring,
            runtime: runtime.handle().clone(),
        });
        runtime.spawn(gateway.clone().answer_datagrams(questions));
        let accepting = gateway.clone().accept(listener);
        std::thread::Builder::new()
            .name("gateway".into())
            .spawn(move || runtime.block_on(accepting))?;
        Ok(gateway)
    }

    /// Carries a connection from outside to one of the sandbox's ports.
    pub fn let_in(self: &Arc<Self>, outside: std::net::TcpStream, port: u16) {
        let (this, to) = (self.clone(), SocketAddrV4::new(SANDBOX_ADDRESS, port));
        self.runtime.spawn(async move {
            let outside = outside.set_nonblocking(true).and_then(|()| TcpStream::from_std(outside));
            let Ok(outside) = outside else { return };
            let reached = async {
                let room = this.inbound.try_acquire().map_err(|_| too_many())?;
                let socket = TcpSocket::from_std_stream(this.wiring.socket()?.into());
                io::Result::Ok((timeout(CONNECT_PATIENCE, socket.connect(to.into())).await??, room))
            };
            match reached.await {
                Ok((inside, _room)) => relay::both_ways(outside, inside).await,
                Err(cause) => {
                    let why = format!("{cause}; a server must listen on 0.0.0.0, not 127.0.0.1");
                    this.note(format!("published port {port}"), why);
                    relay::reset(&outside);
                }
            }
        });
    }

    pub fn is_in_a_pod(&self) -> bool {
        self.is_in_a_pod
    }

    /// The latest, oldest first.
    pub fn failures(&self) -> Vec<Failure> {
        lock(&self.failures).iter().cloned().collect()
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let Ok((inside, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            let (this, room) = (self.clone(), room.clone().try_acquire_owned());
            tokio::spawn(async move {
                // The socket was accepted as the address that the sandbox asked for.
                let Ok(SocketAddr::V4(to)) = inside.local_addr() else { return };
                let outside = match &room {
                    Ok(_) if to.port() == DNS_PORT => return this.answer_stream(inside).await,
                    Ok(_) => this.let_out(to).await,
                    Err(_) => Err(too_many()),
                };
                match outside {
                    Ok(outside) => this.carry(inside, outside, to).await,
                    Err(why) => {
                        this.note(this.name_of(to), why);
                        relay::reset(&inside);
                    }
                }
            });
        }
    }

    /// Every connection that leaves a sandbox is judged here.
    async fn let_out(self: &Arc<Self>, to: SocketAddrV4) -> io::Result<TcpStream> {
        if self.is_in_a_pod {
            // The gateway's own address stands for the pod's loopback.
            let address = if *to.ip() == GATEWAY_ADDRESS { Ipv4Addr::LOCALHOST } else { *to.ip() };
            self.log.leased().await?;
            return timeout(CONNECT_PATIENCE, TcpStream::connect((address, to.port()))).await?;
        }
        let is_host = netlink::is_local(*to.ip())?;
        let judge = || self.rules.may_connect(to, &lock(&self.names).of(*to.ip()), is_host);
        if judge() == Err(Denial::NotListed) {
            // A restored process may have the address from an earlier gateway.
            self.look_up_ruled_names().await;
        }
        judge().map_err(io::Error::other)?;
        self.log.leased().await?;
        timeout(CONNECT_PATIENCE, TcpStream::connect(to)).await?
    }

    fn name_of(&self, to: SocketAddrV4) -> String {
        let name = lock(&self.names).of(*to.ip()).pop();
        name.map_or(to.to_string(), |name| format!("{to} ({name})"))
    }

    fn note(&self, target: String, why: impl ToString) {
        let unix_ms = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let (mut failures, why) = (lock(&self.failures), why.to_string());
        failures.retain(|earlier| (&earlier.target, &earlier.why) != (&target, &why));
        if failures.len() == MAX_FAILURES {
            failures.pop_front();
        }
        failures.push_back(Failure { unix_ms, target, why });
    }
}

fn too_many() -> io::Error {
    io::Error::other(format!("{MAX_CONNECTIONS} connections are open already"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
