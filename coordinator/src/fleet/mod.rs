//! Hosts that share a catalog. The catalog alone says which of them has a sandbox: a host that is wrong about
//! that can commit nothing, and its lease has lapsed, so nothing leaves the sandbox either.

mod keeper;
mod membership;
mod migration;
mod peers;
mod takeover;
mod tenancy;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use keeper::keep_lease;
pub use membership::move_catalog;
pub use migration::refuse_if_crashed;
pub use peers::{Hop, Place, refusal_of};
pub use takeover::watch_others;
pub use tenancy::Tenancy;
use tokio::sync::{Semaphore, watch};
use turnpoint_catalog::{Address, Fleet};
use turnpoint_gateway::boot_clock;
use turnpoint_model::{Name, SandboxId};
use turnpoint_remote::Bucket;

use crate::{Coordinator, Error, Result, locks::Locks};

const RENEWALS_IN_A_LEASE: u32 = 5;
/// Each takes threads, and memory for the pieces that are on their way.
const FETCHES_AT_ONCE: usize = 8;
const MAX_PERIOD: Duration = Duration::from_secs(1);

pub struct Options {
    pub catalog: Address,
    pub connections: u16,
    pub name: Name,
    pub lease: Duration,
    /// With its URL.
    pub store: Option<(String, Arc<Bucket>)>,
    pub max_lag: Duration,
}

pub struct Member {
    pub catalog: Arc<Fleet>,
    pub name: Name,
    /// Other hosts call this one with it.
    secret: String,
    /// Set once it is served.
    pub url: OnceLock<String>,
    /// On the boot clock; or why this daemon must stop.
    lease_end: watch::Sender<std::result::Result<Duration, String>>,
    peers: peers::Peers,
    at_hand: takeover::AtHand,
    arriving: Locks<SandboxId>,
    fetches: Semaphore,
}

impl Member {
    /// Between two renewals, and two looks at other hosts.
    fn period(&self) -> Duration {
        MAX_PERIOD.min(self.catalog.lease / RENEWALS_IN_A_LEASE)
    }
}

impl Coordinator {
    /// `deed` completes "… needs a fleet".
    pub(crate) fn member_for(&self, deed: &str) -> Result<&Member> {
        self.fleet.as_ref().ok_or_else(|| {
            Error::Refused(format!("{deed} needs a fleet; start the daemon with `--catalog`"))
        })
    }

    pub(crate) fn host_name(&self) -> Option<Name> {
        self.fleet.as_ref().map(|it| it.name.clone())
    }

    /// A single host needs none.
    pub(crate) fn has_lease(&self) -> bool {
        self.fleet
            .as_ref()
            .is_none_or(|it| it.lease_end.borrow().as_ref().is_ok_and(|&end| boot_clock() < end))
    }

    /// Returns if this daemon may not go on.
    pub(crate) async fn ousted(&self) -> Error {
        let Some(member) = &self.fleet else { return std::future::pending().await };
        let _ = member.lease_end.subscribe().wait_for(|it| it.is_err()).await;
        Error::Refused(self.why_ousted().unwrap_or_default())
    }

    /// It must then not be started again, or it would oust the other daemon in turn.
    pub fn why_ousted(&self) -> Option<String> {
        self.fleet.as_ref()?.lease_end.borrow().clone().err()
    }
}
