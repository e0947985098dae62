//! Statements run on the caller's thread. Handing each to another would take longer than most do.

use std::sync::PoisonError;

use tokio::runtime::{Handle, RuntimeFlavor};

use super::{
    Sqlite,
    change::Change,
    open::reader,
    query::{Query, Row},
};
use crate::{Key, Lease, Result};

impl Sqlite {
    /// Unless `work` commits, nothing changes.
    pub(super) async fn change<T>(
        &self,
        key: &Key,
        work: impl FnOnce(Change) -> Result<T>,
    ) -> Result<T> {
        let mut writer = self.writer.lock().await;
        blocking(|| work(Change::begin(&mut writer, key)?))
    }

    /// Fails unless the lease's epoch is the sandbox's.
    pub(super) async fn change_under<T>(
        &self,
        lease: &Lease,
        work: impl FnOnce(Change) -> Result<T>,
    ) -> Result<T> {
        self.change(&lease.key, |change| work(change.under(lease.epoch)?)).await
    }

    /// For one statement that is about no sandbox.
    pub(super) async fn write(&self, query: Query) -> Result<()> {
        let writer = self.writer.lock().await;
        blocking(move || query.run(&writer)).map(drop)
    }

    /// For a few rows that an index leads to.
    pub(super) fn read(&self, query: Query) -> Result<Vec<Row>> {
        let idle = || self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let connection = idle().pop();
        let connection = connection.map_or_else(|| reader(&self.path), Ok)?;
        let rows = query.run(&connection);
        idle().push(connection);
        rows
    }

    pub(super) fn read_one(&self, query: Query) -> Result<Option<Row>> {
        Ok(self.read(query)?.pop())
    }

    pub(super) fn read_many(&self, query: Query) -> Result<Vec<Row>> {
        blocking(|| self.read(query))
    }
}

/// Other tasks go on meanwhile, if the runtime has threads for them.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}
