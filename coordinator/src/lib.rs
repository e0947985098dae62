//! The policy: when to cut, who waits for it, and how a sandbox comes back. It serves that as
//! `turnpoint.v1`, and touches the host only through the engine and the catalog.

mod access;
mod api;
mod commands;
mod effects;
mod error;
mod fleet;
mod lifecycle;
mod listener;
mod locks;
mod metrics;
mod network;
mod oversight;
mod proxy;
mod registry;
mod remote;
mod requests;
mod retention;
mod run;
mod sandbox;
mod sleep;
mod standbys;
mod turns;

use std::sync::{Arc, atomic::AtomicBool};

pub use access::Offers;
pub use api::{Doors, serve};
pub use error::Error;
use error::Result;
pub use fleet::{Options as FleetOptions, move_catalog};
pub use listener::Tls;
pub use proxy::Options as ProxyOptions;
use tokio::sync::Semaphore;
use tracing::Instrument;
use turnpoint_catalog::Catalog;
use turnpoint_engine::Engine;

use crate::{proxy::Proxy, registry::Registry, requests::Requests, standbys::Standbys};

/// The target of the spans that are exported as traces.
pub const TRACES: &str = "turnpoint_traces";

pub struct Options {
    pub offers: Offers,
    pub standby_bytes: u64,
    pub proxy: ProxyOptions,
    /// It is told of each escalation.
    pub webhook: Option<turnpoint_llm::Url>,
    /// `None` for a single host.
    pub fleet: Option<FleetOptions>,
}

pub struct Coordinator {
    engine: Engine,
    catalog: Box<dyn Catalog>,
    fleet: Option<fleet::Member>,
    remote: Option<remote::Remote>,
    shelf: lifecycle::Shelf,
    tokens: access::Tokens,
    offers: Offers,
    metrics: metrics::Metrics,
    registry: Registry,
    observations: api::Observations,
    requests: Requests,
    standbys: Standbys,
    /// Nothing may start or wake.
    drained: AtomicBool,
    /// After a reboot, every sandbox wants to recover at once.
    recovery_slots: Semaphore,
    validation_slots: Semaphore,
    proxy: Proxy,
    breakers: effects::Breakers,
    webhook: Option<turnpoint_llm::Url>,
}

impl Coordinator {
    /// Runs a call into the engine, which blocks, on a thread of its own.
    async fn engine<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Engine) -> std::result::Result<T, turnpoint_engine::Error> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        Ok(tokio::task::spawn_blocking(move || call(&this.engine)).await??)
    }
}

/// Runs work that must not stop half done when its caller hangs up.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span()).await?
}
