//! Either database. A transaction never waits as a future once it has begun, so a caller that is
//! cancelled has either done all of it, and knows, or none.

use std::{path::Path, sync::Arc};

use tokio::runtime::{Handle, RuntimeFlavor};

use super::{Change, Query, Row};
use crate::{Key, Lease, Result, postgres::Postgres, sqlite::Sqlite};

#[derive(Clone)]
pub struct Database {
    backend: Backend,
    /// Whose sandboxes it serves. Empty for a single host.
    pub(crate) host: String,
}

#[derive(Clone)]
enum Backend {
    Sqlite(Arc<Sqlite>),
    Postgres(Arc<Postgres>),
}

/// One transaction, which is undone unless it commits.
pub trait Session {
    /// Stops at the first that fails, or whose check does. Returns the last one's rows.
    fn run(&mut self, batch: Vec<Query>) -> Result<Vec<Row>>;

    fn commit(&mut self, batch: Vec<Query>) -> Result<()>;
}

impl Database {
    /// A single host's, in a file.
    pub fn sqlite(path: &Path) -> Result<Self> {
        Ok(Self { backend: Backend::Sqlite(Sqlite::open(path)?.into()), host: String::new() })
    }

    pub(crate) fn postgres(postgres: Postgres, host: String) -> Self {
        Self { backend: Backend::Postgres(postgres.into()), host }
    }

    pub(crate) async fn transact<T>(
        &self,
        work: impl FnOnce(&mut dyn Session) -> Result<T>,
    ) -> Result<T> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.transact(work).await,
            Backend::Postgres(postgres) => postgres.transact(work).await,
        }
    }

    /// Unless `work` commits, nothing changes.
    pub(crate) async fn change<T>(
        &self,
        key: &Key,
        work: impl FnOnce(Change) -> Result<T>,
    ) -> Result<T> {
        self.transact(|session| work(Change::begin(session, key, None))).await
    }

    /// Fails unless the lease's epoch is the sandbox's.
    pub(crate) async fn change_under<T>(
        &self,
        Lease { key, epoch }: &Lease,
        work: impl FnOnce(Change) -> Result<T>,
    ) -> Result<T> {
        self.transact(|session| work(Change::begin(session, key, Some(*epoch)))).await
    }

    /// For one statement that is about no sandbox.
    pub(crate) async fn write(&self, query: Query) -> Result<Vec<Row>> {
        self.transact(|session| {
            let rows = session.run(vec![query])?;
            session.commit(Vec::new()).map(|()| rows)
        })
        .await
    }

    /// For a few rows that an index leads to.
    pub(crate) async fn read(&self, query: Query) -> Result<Vec<Row>> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.read(&query),
            Backend::Postgres(postgres) => postgres.read(query).await,
        }
    }

    pub(crate) async fn read_one(&self, query: Query) -> Result<Option<Row>> {
        Ok(self.read(query).await?.pop())
    }

    pub(crate) async fn read_many(&self, query: Query) -> Result<Vec<Row>> {
        match &self.backend {
            Backend::Sqlite(sqlite) => blocking(|| sqlite.read(&query)),
            Backend::Postgres(postgres) => postgres.read(query).await,
        }
    }
}

/// Other tasks go on meanwhile, if the runtime has threads for them.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}
