//! A statement with its values, and the rows that it gives.

use std::sync::Arc;

use rusqlite::{
    Connection, params_from_iter,
    types::{FromSql, Value},
};

use crate::{Error, Result};

pub struct Query {
    sql: &'static str,
    values: Vec<Value>,
}

pub struct Row {
    columns: Arc<[String]>,
    values: Vec<Value>,
}

impl Query {
    pub fn new(sql: &'static str) -> Self {
        Self { sql, values: Vec::new() }
    }

    pub fn bind(mut self, value: impl Into<Value>) -> Self {
        self.values.push(value.into());
        self
    }

    pub fn run(self, connection: &Connection) -> Result<Vec<Row>> {
        let mut statement = connection.prepare_cached(self.sql)?;
        let columns = Arc::from_iter(statement.column_names().map(String::from));
        let rows = statement.query_map(params_from_iter(self.values), |row| {
            let values =
                (0..columns.len()).map(|at| row.get(at)).collect::<rusqlite::Result<_>>()?;
            Ok(Row { columns: Arc::clone(&columns), values })
        })?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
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
