//! Removes the parts that nothing needs. Most are needed because the catalog names them; the rest are here.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::RwLock;
use turnpoint_model::{Parts, SnapshotId};

use crate::{Coordinator, locks::lock};

#[derive(Default)]
pub struct Shelf {
    held: Mutex<Vec<Weak<Parts>>>,
    /// Those that streams in the remote store start from.
    pub bases: Mutex<BTreeSet<SnapshotId>>,
    /// Shared from the look at what is held until the rest is gone.
    removing: RwLock<()>,
}

/// Its parts stay if they are here, or once they come. They are released when it is dropped.
pub struct Hold {
    coordinator: Arc<Coordinator>,
    parts: Arc<Parts>,
}

impl Shelf {
    fn not_held(&self, mut parts: Parts) -> Parts {
        let mut held = lock(&self.held);
        held.retain(|it| it.strong_count() > 0);
        for held in held.iter().filter_map(Weak::upgrade) {
            parts.snapshots.retain(|it| !held.snapshots.contains(it));
            parts.images.retain(|it| !held.images.contains(it));
        }
        parts.snapshots = &parts.snapshots - &lock(&self.bases);
        parts
    }
}

impl Coordinator {
    /// Look for them only after this.
    pub(crate) async fn hold(self: &Arc<Self>, parts: Parts) -> Hold {
        let hold = Hold { coordinator: self.clone(), parts: parts.into() };
        lock(&self.shelf.held).push(Arc::downgrade(&hold.parts));
        drop(self.shelf.removing.write().await);
        hold
    }

    /// Removes those of `parts` that are not held, and that no checkpoint names.
    pub(crate) async fn release(self: &Arc<Self>, parts: Parts) {
        let released = async {
            let _removing = self.shelf.removing.read().await;
            // In this order, since a hold ends only after the catalog has named its parts.
            let unused = self.catalog.unreferenced(self.shelf.not_held(parts)).await?;
            self.standbys.forget_parts(&unused);
            self.engine(move |engine| engine.store.remove(&unused)).await
        };
        if let Err(error) = released.await {
            tracing::warn!(%error, "unused parts stay until the daemon next starts");
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (held, this) = (Arc::downgrade(&self.parts), self.coordinator.clone());
        lock(&this.shelf.held).retain(|it| !it.ptr_eq(&held));
        let parts = Parts::clone(&self.parts);
        tokio::spawn(async move { this.release(parts).await });
    }
}
