//! A statement with its values, and the rows that it gives.

use std::sync::Arc;

use rusqlite::types::{FromSql, Value};

use crate::{Error, Result};

type Check = Box<dyn Fn(&[Row]) -> Result<()> + Send + Sync>;

/// Its parameters are `?1`, `?2` and so on.
pub struct Query {
    pub sql: &'static str,
    pub for_postgres: &'static str,
    pub values: Vec<Value>,
    check: Option<Check>,
}

pub struct Row {
    pub columns: Arc<[String]>,
    pub values: Vec<Value>,
}

impl Query {
    pub fn new(sql: &'static str) -> Self {
        Self { sql, for_postgres: sql, values: Vec::new(), check: None }
    }

    /// For the few that the two databases cannot share.
    pub fn or_on_postgres(self, for_postgres: &'static str) -> Self {
        Self { for_postgres, ..self }
    }

    pub fn bind(mut self, value: impl Into<Value>) -> Self {
        self.values.push(value.into());
        self
    }

    /// Its transaction fails if `check` does.
    pub fn checked_by(self, check: impl Fn(&[Row]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { check: Some(Box::new(check)), ..self }
    }

    /// Its transaction fails with `Stale` if it gives no row.
    pub fn must_match(self) -> Self {
        self.checked_by(|rows| rows.first().map(drop).ok_or(Error::Stale))
    }

    pub fn has_check(&self) -> bool {
        self.check.is_some()
    }

    pub fn checked(&self, rows: Vec<Row>) -> Result<Vec<Row>> {
        self.check.iter().try_for_each(|check| check(&rows)).map(|()| rows)
    }
}

impl Row {
    pub fn get<T: FromSql>(&self, column: &str) -> Result<T> {
        let at = self.columns.iter().position(|name| name == column);
        let value = &self.values[at.ok_or_else(|| corrupt(column, "it is missing"))?];
        T::column_result(value.into()).map_err(|cause| corrupt(column, cause))
    }

    pub fn first<T: FromSql>(&self) -> Result<T> {
        self.get(self.columns.first().map_or("", String::as_str))
    }
}

pub fn corrupt(column: &str, cause: impl ToString) -> Error {
    Error::Database(format!("a stored {column} is corrupt: {}", cause.to_string()))
}
