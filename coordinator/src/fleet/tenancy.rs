//! A sandbox's stay on this host.

use std::{sync::Arc, time::Duration};

use tokio::sync::{RwLock, watch};
use turnpoint_gateway::boot_clock;
use turnpoint_model::Name;

use crate::{Error, Result};

const RETRY_PERIOD: Duration = Duration::from_millis(200);

pub struct Tenancy {
    /// `None` on a single host.
    pub host: Option<Name>,
    /// No other host can have it before this time on the boot clock. `None` once one has.
    end: watch::Sender<Option<Duration>>,
    /// Exclusive while it is on its way to another host. Calls wait that out.
    pub moving: Arc<RwLock<()>>,
}

impl Tenancy {
    /// In a fleet it has no lease before the next renewal.
    pub fn new(host: Option<Name>) -> Self {
        let end = if host.is_some() { Duration::ZERO } else { Duration::MAX };
        Self { host, end: watch::Sender::new(Some(end)), moving: Arc::default() }
    }

    pub fn end(&self) -> Duration {
        self.end.borrow().unwrap_or_default()
    }

    pub fn is_leased(&self) -> bool {
        boot_clock() < self.end()
    }

    pub fn has_left(&self) -> bool {
        self.end.borrow().is_none()
    }

    pub(super) fn extend(&self, end: Duration) {
        self.end.send_modify(|it| *it = it.map(|_| end));
    }

    /// Returns whether that is news.
    pub(super) fn leave(&self) -> bool {
        self.end.send_replace(None).is_some()
    }

    pub async fn left(&self) {
        let _ = self.end.subscribe().wait_for(Option::is_none).await;
    }

    /// Waits out a move, and a lapse of the lease.
    pub async fn settled(&self) -> Result<()> {
        drop(self.moving.read().await);
        self.leased().await
    }

    pub async fn leased(&self) -> Result<()> {
        let _ = self.end.subscribe().wait_for(|it| it.is_none_or(|end| boot_clock() < end)).await;
        if self.has_left() { Err(Error::Moved) } else { Ok(()) }
    }

    /// For what nobody else would try again. It waits out any absence of the catalog or the store.
    pub async fn outlast<T, E: Into<Error>, F: Future<Output = std::result::Result<T, E>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match attempt().await.map_err(Into::into) {
                Err(Error::Unavailable(_)) if !self.has_left() => {
                    tokio::time::sleep(RETRY_PERIOD).await
                }
                other => return other,
            }
        }
    }
}
