//! Deletes what no checkpoint needs from the store. Every host does, and the catalog shares the work out.

use std::sync::{Arc, Weak};

use futures_util::{StreamExt, TryStreamExt, stream};
use turnpoint_model::Parts;

use super::Remote;
use crate::{Coordinator, Result, locks::lock};

const DELETIONS_AT_ONCE: usize = 8;

pub async fn collect(coordinator: Weak<Coordinator>) {
    while let Some(this) = coordinator.upgrade()
        && let Some(remote) = &this.remote
    {
        if let Err(error) = this.collect_remotely(remote).await {
            tracing::debug!(%error, "unused objects stay in the remote store for now");
        }
        let period = remote.catalog.lease;
        drop(this);
        tokio::time::sleep(period).await;
    }
}

impl Coordinator {
    /// Returns those that have gone from the store.
    pub(crate) async fn read_bases(&self) -> Result<Parts> {
        let Some(remote) = &self.remote else { return Ok(Parts::default()) };
        let before = lock(&self.shelf.bases).clone();
        let listed = remote.catalog.bases().await?;
        let (mut bases, snapshots) = (lock(&self.shelf.bases), &before - &listed);
        *bases = &(&*bases - &snapshots) | &listed;
        Ok(Parts { snapshots, ..Parts::default() })
    }

    async fn collect_remotely(self: &Arc<Self>, remote: &Remote) -> Result<()> {
        while remote.catalog.unlist_unused().await? {}
        self.release(self.read_bases().await?).await;
        remote.catalog.forget_gone_hosts().await?;
        remote.greet().await?;
        while let paths = remote.catalog.take_garbage().await?
            && !paths.is_empty()
        {
            let deletions = Vec::from_iter(paths.iter().map(|it| remote.bucket.delete(it)));
            stream::iter(deletions).buffer_unordered(DELETIONS_AT_ONCE).try_collect::<()>().await?;
            remote.catalog.forget_garbage(&paths).await?;
        }
        Ok(())
    }
}
