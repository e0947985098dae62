//! Opens the database, and brings its schema up to date.

use std::path::Path;

use rusqlite::{Connection, OpenFlags, config::DbConfig, ffi};
use rusqlite_migration::{M, MigrationDefinitionError::DatabaseTooFarAhead, Migrations};

use super::Sqlite;
use crate::{Error, Result};

/// The database's `user_version` is how many of them it has had.
const MIGRATIONS: [M; 6] = [
    M::up(include_str!("../../migrations/0001_sandboxes.sql")),
    M::up(include_str!("../../migrations/0002_rewinds.sql")),
    M::up(include_str!("../../migrations/0003_retention_and_sleep.sql")),
    M::up(include_str!("../../migrations/0004_models_and_oversight.sql")),
    M::up(include_str!("../../migrations/0005_effects.sql")),
    M::up(include_str!("../../migrations/0006_tokens.sql")),
];
/// More than there are.
const CACHED_STATEMENTS: usize = 128;

impl Sqlite {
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
}

pub fn reader(path: &Path) -> Result<Connection> {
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
