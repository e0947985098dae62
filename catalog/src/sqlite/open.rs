//! Opens the database, and brings its schema up to date.

use std::path::Path;

use sqlx::{
    SqlStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::Sqlite;
use crate::{Error, Result};

/// In order; a migration's version is its place, from 1.
const MIGRATIONS: [(&str, &str); 3] = [
    ("sandboxes", include_str!("../../migrations/0001_sandboxes.sql")),
    ("rewinds", include_str!("../../migrations/0002_rewinds.sql")),
    ("retention and sleep", include_str!("../../migrations/0003_retention_and_sleep.sql")),
];

impl Sqlite {
    pub async fn open(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            // Anything less could lose the last commits when the power fails.
            .synchronous(SqliteSynchronous::Full)
            .foreign_keys(true);
        let pool = |size| {
            let pool = SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
            pool.idle_timeout(None).max_lifetime(None)
        };
        let writer = pool(1).connect_with(options.clone()).await?;

        let migrations = MIGRATIONS.into_iter().zip(1..).map(|((name, sql), version)| {
            Migration::new(
                version,
                name.into(),
                MigrationType::Simple,
                SqlStr::from_static(sql),
                false,
            )
        });
        Migrator::with_migrations(migrations.collect()).run(&writer).await.map_err(|error| {
            match error {
                MigrateError::VersionMissing(_) => Error::Newer,
                MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => {
                    cause.into()
                }
                other => Error::Database(other.to_string()),
            }
        })?;
        Ok(Self { writer, readers: pool(4).connect_with(options.read_only(true)).await? })
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        /// `SQLITE_FULL`, and `SQLITE_IOERR_SHMSIZE`, which a full disk gives when the log grows.
        const FULL: [&str; 2] = ["13", "4874"];
        match error.as_database_error().and_then(|error| error.code()) {
            Some(code) if FULL.contains(&&*code) => Self::NoSpace,
            _ => Self::Database(error.to_string()),
        }
    }
}
