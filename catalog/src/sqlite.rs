//! The catalog of a single host. Statements run on the caller's thread: handing each to another would
//! take longer than most do.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use rusqlite::{
    Connection, OpenFlags, Transaction, TransactionBehavior::Immediate, config::DbConfig, ffi,
    params_from_iter,
};
use rusqlite_migration::{M, MigrationDefinitionError::DatabaseTooFarAhead, Migrations};

use crate::{
    Error, Result,
    sql::{Query, Row, Session, blocking},
};

/// The database's `user_version` is how many of them it has had.
const MIGRATIONS: [M; 7] = [
    M::up(include_str!("../migrations/sqlite/0001_sandboxes.sql")),
    M::up(include_str!("../migrations/sqlite/0002_rewinds.sql")),
    M::up(include_str!("../migrations/sqlite/0003_retention_and_sleep.sql")),
    M::up(include_str!("../migrations/sqlite/0004_models_and_oversight.sql")),
    M::up(include_str!("../migrations/sqlite/0005_effects.sql")),
    M::up(include_str!("../migrations/sqlite/0006_tokens.sql")),
    M::up(include_str!("../migrations/sqlite/0007_hosts.sql")),
];
/// More than there are.
const CACHED_STATEMENTS: usize = 128;

pub struct Sqlite {
    /// One connection, so that writers queue in order and never find the database busy.
    writer: tokio::sync::Mutex<Connection>,
    /// Those that are not in use.
    readers: Mutex<Vec<Connection>>,
    path: PathBuf,
}

impl Sqlite {
    /// Brings its schema up to date.
    pub fn open(path: &Path) -> Result<Self> {
        let mut writer = Connection::open(path)?;
        cache_statements(&writer)?;
        writer.pragma_update(None, "journal_mode", "WAL")?;
        // Anything less could lose the last commits when the power fails.
        writer.pragma_update(None, "synchronous", "FULL")?;
        writer.pragma_update(None, "foreign_keys", true)?;
        Migrations::from_slice(&MIGRATIONS).to_latest(&mut writer).map_err(
            |error| match error {
                rusqlite_migration::Error::MigrationDefinition(DatabaseTooFarAhead) => Error::Newer,
                rusqlite_migration::Error::RusqliteError { err, .. } => err.into(),
                other => Error::Database(other.to_string()),
            },
        )?;
        Ok(Self { path: path.into(), writer: writer.into(), readers: vec![reader(path)?].into() })
    }

    pub async fn transact<T>(&self, work: impl FnOnce(&mut dyn Session) -> Result<T>) -> Result<T> {
        let mut writer = self.writer.lock().await;
        blocking(|| work(&mut writer.transaction_with_behavior(Immediate)?))
    }

    pub fn read(&self, query: &Query) -> Result<Vec<Row>> {
        let idle = || self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let connection = idle().pop();
        let connection = connection.map_or_else(|| reader(&self.path), Ok)?;
        let rows = run(&connection, query);
        idle().push(connection);
        rows
    }
}

impl Session for Transaction<'_> {
    fn run(&mut self, batch: Vec<Query>) -> Result<Vec<Row>> {
        batch.iter().try_fold(Vec::new(), |_, query| run(self, query))
    }

    fn commit(&mut self, batch: Vec<Query>) -> Result<()> {
        self.run(batch)?;
        Ok(self.execute_batch("COMMIT")?)
    }
}

fn run(connection: &Connection, query: &Query) -> Result<Vec<Row>> {
    let mut statement = connection.prepare_cached(query.sql)?;
    let columns = Arc::from_iter(statement.column_names().map(String::from));
    let rows = statement.query_map(params_from_iter(&query.values), |row| {
        let values = (0..columns.len()).map(|at| row.get(at)).collect::<rusqlite::Result<_>>()?;
        Ok(Row { columns: Arc::clone(&columns), values })
    })?;
    query.checked(rows.collect::<rusqlite::Result<_>>()?)
}

fn reader(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let reader = Connection::open_with_flags(path, flags)?;
    cache_statements(&reader).map(|()| reader)
}

fn cache_statements(connection: &Connection) -> Result<()> {
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    // Or SQLite would plan one anew whenever its values change.
    Ok(connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map(drop)?)
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error().map(|error| error.extended_code) {
            // A full disk gives the second when the log grows.
            Some(ffi::SQLITE_FULL | ffi::SQLITE_IOERR_SHMSIZE) => Self::NoSpace,
            _ => Self::Database(error.to_string()),
        }
    }
}
