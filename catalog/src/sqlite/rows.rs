//! Between the model's types and columns.

use std::str::FromStr;

use serde::{Serialize, de::DeserializeOwned};
use sqlx::{
    Row,
    sqlite::{SqliteArguments, SqliteRow},
};
use turnpoint_model::{
    AgentId, Epoch, ImageId, JournalPosition, Jump, Manifest, Parts, Tenant, TurnNumber,
};

use crate::{
    Checkpoint, Error, JournalRecord, Key, Pin, Result, Rewind, SandboxRecord, Scope, Turn,
};

pub type Query = sqlx::query::Query<'static, sqlx::Sqlite, SqliteArguments>;

/// A statement in which `?1` is the tenant and `?2` the sandbox.
pub fn about(key: &Key, sql: &'static str) -> Query {
    sqlx::query(sql).bind(key.tenant.0.to_string()).bind(key.id.to_string())
}

/// Binds its snapshot, image, digest, manifest and changes.
pub fn with_content(query: Query, Checkpoint { manifest, changes, .. }: &Checkpoint) -> Query {
    let (bytes, digest) = manifest.encode();
    query
        .bind(manifest.state.snapshot.to_string())
        .bind(manifest.state.image.map(|image| image.id.to_string()))
        .bind(digest.to_string())
        .bind(bytes)
        .bind(to_json(changes))
}

/// A number too large for a column names no row.
pub fn int(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every map that is stored has string keys")
}

pub fn scope_text(scope: &Scope) -> String {
    match scope {
        Scope::Name(name) => format!("name/{name}"),
        Scope::Sandbox(id) => format!("{id}/"),
        Scope::Epoch(id, epoch) => format!("{id}/{epoch}"),
    }
}

pub fn json<T: DeserializeOwned>(row: &SqliteRow, column: &str) -> Result<T> {
    serde_json::from_str(row.try_get(column)?).map_err(|cause| corrupt(column, cause))
}

pub fn parsed<T: FromStr<Err: ToString>>(row: &SqliteRow, column: &str) -> Result<T> {
    row.try_get::<&str, _>(column)?.parse().map_err(|cause| corrupt(column, cause))
}

pub fn optional<T>(
    row: &SqliteRow,
    column: &str,
    read: fn(&SqliteRow, &str) -> Result<T>,
) -> Result<Option<T>> {
    row.try_get::<Option<&str>, _>(column)?.map(|_| read(row, column)).transpose()
}

fn corrupt(column: &str, cause: impl ToString) -> Error {
    Error::Database(format!("a stored {column} is corrupt: {}", cause.to_string()))
}

pub fn sandbox(row: &SqliteRow) -> Result<SandboxRecord> {
    Ok(SandboxRecord {
        key: Key { tenant: Tenant(parsed(row, "tenant")?), id: parsed(row, "sandbox")? },
        name: parsed(row, "name")?,
        spec: json(row, "spec")?,
        created_unix_ms: row.try_get("created_unix_ms")?,
        epoch: Epoch(row.try_get("epoch")?),
        head: TurnNumber(row.try_get("head")?),
        instance: parsed(row, "instance")?,
        running: row.try_get("running")?,
        asleep: row.try_get("asleep")?,
    })
}

pub fn turn(row: &SqliteRow) -> Result<Turn> {
    let label = optional(row, "label", parsed)?;
    Ok(Turn {
        number: TurnNumber(row.try_get("turn")?),
        epoch: Epoch(row.try_get("epoch")?),
        agent: AgentId(row.try_get("agent")?),
        agent_state: optional(row, "agent_state", parsed)?,
        ended_unix_ms: row.try_get("ended_unix_ms")?,
        outcome: json(row, "outcome")?,
        exposed_ms: row.try_get("exposed_ms")?,
        waived: row.try_get("waived")?,
        left_behind: row.try_get("left_behind")?,
        pin: row.try_get::<bool, _>("pinned")?.then_some(Pin { label }),
        collected: row.try_get("collected")?,
    })
}

/// Verified against its digest.
pub fn manifest(row: &SqliteRow, turn: TurnNumber) -> Result<Manifest> {
    Manifest::decode(row.try_get("manifest")?, parsed(row, "digest")?)
        .map_err(|error| Error::Manifest(turn, error))
}

pub fn parts(rows: &[SqliteRow]) -> Result<Parts> {
    let mut parts = Parts::default();
    for row in rows {
        parts.snapshots.insert(parsed(row, "snapshot")?);
        parts.images.extend(optional(row, "image", parsed::<ImageId>)?);
    }
    Ok(parts)
}

pub fn journal_record(row: &SqliteRow) -> Result<JournalRecord> {
    Ok(JournalRecord {
        position: JournalPosition(row.try_get("position")?),
        unix_ms: row.try_get("unix_ms")?,
        epoch: Epoch(row.try_get("epoch")?),
        entry: json(row, "entry")?,
    })
}

pub fn rewind(row: &SqliteRow) -> Result<Rewind> {
    Ok(Rewind {
        jump: Jump {
            position: JournalPosition(row.try_get("position")?),
            cut: JournalPosition(row.try_get("cut")?),
        },
        undo: row.try_get::<Option<u64>, _>("undo")?.map(TurnNumber),
        files_only: row.try_get("files_only")?,
        turn: TurnNumber(row.try_get("turn")?),
        left_behind: row.try_get::<Option<u64>, _>("left_behind")?.map(TurnNumber),
        resumed: json(row, "resumed")?,
    })
}
