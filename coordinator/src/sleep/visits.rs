//! The calls that are using a sandbox, and so keep it awake.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch},
    time::timeout,
};

/// A client may be done with a call a moment before the daemon is.
const LINGERING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Visits {
    door: Arc<RwLock<()>>,
    ended: watch::Sender<()>,
}

pub struct Visit {
    _door: OwnedRwLockReadGuard<()>,
    ended: watch::Sender<()>,
}

/// New visits wait until this is dropped.
pub type Alone = OwnedRwLockWriteGuard<()>;

impl Visits {
    pub async fn begin(&self) -> Visit {
        Visit { _door: self.door.clone().read_owned().await, ended: self.ended.clone() }
    }

    /// It changes whenever one ends.
    pub(super) fn endings(&self) -> watch::Receiver<()> {
        self.ended.subscribe()
    }

    pub(super) fn exclude(&self) -> Option<Alone> {
        self.door.clone().try_write_owned().ok()
    }

    pub(super) async fn exclude_soon(&self) -> Option<Alone> {
        timeout(LINGERING, self.door.clone().write_owned()).await.ok()
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.ended.send_replace(());
    }
}
