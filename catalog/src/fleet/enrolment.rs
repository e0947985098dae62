//! Copies a single host's catalog into the fleet's.

use std::path::Path;

use super::Fleet;
use crate::{
    Error, Result,
    sql::{Query, Row},
    sqlite::Sqlite,
};

/// Of one table: a page of it after some row, and how to add one of its rows. A token or a receipt may be
/// there from an earlier try.
macro_rules! table {
    ($name:literal, $values:literal) => {
        (
            concat!(
                "SELECT *, rowid AS place FROM ",
                $name,
                " WHERE rowid > ?1 ORDER BY rowid LIMIT 64"
            ),
            concat!(
                "INSERT INTO ",
                $name,
                " VALUES (",
                $values,
                ") ON CONFLICT DO NOTHING RETURNING 1"
            ),
        )
    };
}

/// Each comes after those that it refers to.
const TABLES: [(&str, &str); 14] = [
    table!("sandboxes", "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15"),
    table!("turns", "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16"),
    table!("checkpoints", "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8"),
    table!("journal", "?1, ?2, ?3, ?4, ?5, ?6, ?7"),
    table!("commands", "?1, ?2, ?3, ?4, ?5"),
    table!("receipts", "?1, ?2, ?3, ?4, ?5, ?6"),
    table!("rewinds", "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9"),
    table!("agents", "?1, ?2, ?3, ?4"),
    table!("sleeps", "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8"),
    table!("replies", "?1, ?2, ?3, ?4, ?5, ?6, ?7"),
    table!("messages", "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8"),
    table!("results", "?1, ?2, ?3, ?4"),
    table!("gateway_logs", "?1, ?2, ?3, ?4"),
    table!("tokens", "?1, ?2, ?3"),
];

impl Fleet {
    /// In one transaction, which replaces whatever an earlier try left. Returns the number of sandboxes.
    pub async fn enrol(&self, single: &Path) -> Result<u64> {
        let (single, mut sandboxes) = (Sqlite::open(single)?, 0);
        let copied = self.database.transact(|session| {
            session.run(vec![self.own("DELETE FROM sandboxes WHERE host = ?1")])?;
            for (number, (page, insert)) in TABLES.into_iter().enumerate() {
                let mut after = 0;
                while let rows = single.read(&Query::new(page).bind(after))?
                    && let Some(last) = rows.last()
                {
                    after = last.get::<i64>("place")?;
                    sandboxes += if number == 0 { rows.len() as u64 } else { 0 };
                    session.run(
                        rows.into_iter()
                            .map(|it| self.copy(it, insert, number == 0))
                            .collect::<Result<_>>()?,
                    )?;
                }
            }
            session.commit(Vec::new())
        });
        copied.await.map(|()| sandboxes)
    }

    fn copy(&self, row: Row, insert: &'static str, is_a_sandbox: bool) -> Result<Query> {
        let mut query = Query::new(insert);
        if is_a_sandbox {
            let (tenant, name) = (row.get::<String>("tenant")?, row.get::<String>("name")?);
            let why = format!(
                "the fleet has a sandbox called {name} already, of the tenant {tenant}; remove one of the two"
            );
            query = query
                .checked_by(move |rows| rows.first().map(drop).ok_or(Error::Refused(why.clone())));
        }
        let columns = row.columns.iter().zip(row.values).take(row.columns.len() - 1);
        Ok(columns.fold(query, |query, (column, value)| {
            query.bind(if column == "host" { self.host.to_string().into() } else { value })
        }))
    }
}
