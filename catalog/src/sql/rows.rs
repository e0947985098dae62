//! Between the model's types and columns.

use std::str::FromStr;

use serde::{Serialize, de::DeserializeOwned};
use turnpoint_model::{
    AgentId, Epoch, ImageId, JournalPosition, Jump, Manifest, Parts, Tenant, Tenure, TurnNumber,
};

use super::query::{Query, Row, corrupt};
use crate::{
    Checkpoint, Error, JournalRecord, Key, Pin, Result, Rewind, SandboxRecord, Scope, Turn,
};

/// A statement in which `?1` is the tenant and `?2` the sandbox.
pub fn about(key: &Key, sql: &'static str) -> Query {
    Query::new(sql).bind(key.tenant.0.to_string()).bind(key.id.to_string())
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

pub fn json<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    serde_json::from_str(&row.get::<String>(column)?).map_err(|cause| corrupt(column, cause))
}

pub fn parsed<T: FromStr<Err: ToString>>(row: &Row, column: &str) -> Result<T> {
    row.get::<String>(column)?.parse().map_err(|cause| corrupt(column, cause))
}

pub fn optional<T>(
    row: &Row,
    column: &str,
    read: fn(&Row, &str) -> Result<T>,
) -> Result<Option<T>> {
    row.get::<Option<String>>(column)?.map(|_| read(row, column)).transpose()
}

pub fn sandbox(row: &Row) -> Result<SandboxRecord> {
    Ok(SandboxRecord {
        key: Key {
            tenant: Tenant(parsed(row, "tenant")?),
            id: parsed(row, "sandbox")?,
            tenure: Tenure(row.get("tenure")?),
        },
        name: parsed(row, "name")?,
        spec: json(row, "spec")?,
        created_unix_ms: row.get("created_unix_ms")?,
        epoch: Epoch(row.get("epoch")?),
        head: TurnNumber(row.get("head")?),
        instance: parsed(row, "instance")?,
        running: row.get("running")?,
        asleep: row.get("asleep")?,
    })
}

pub fn turn(row: &Row) -> Result<Turn> {
    let label = optional(row, "label", parsed)?;
    Ok(Turn {
        number: TurnNumber(row.get("turn")?),
        epoch: Epoch(row.get("epoch")?),
        agent: AgentId(row.get("agent")?),
        agent_state: optional(row, "agent_state", parsed)?,
        ended_unix_ms: row.get("ended_unix_ms")?,
        outcome: json(row, "outcome")?,
        exposed_ms: row.get("exposed_ms")?,
        waived: row.get("waived")?,
        left_behind: row.get("left_behind")?,
        pin: row.get::<bool>("pinned")?.then_some(Pin { label }),
        collected: row.get("collected")?,
        remote: row.get("remote")?,
        lost: row.get("lost")?,
    })
}

/// Verified against its digest.
pub fn manifest(row: &Row, turn: TurnNumber) -> Result<Manifest> {
    Manifest::decode(&row.get::<Vec<u8>>("manifest")?, parsed(row, "digest")?)
        .map_err(|error| Error::Manifest(turn, error))
}

pub fn parts(rows: &[Row]) -> Result<Parts> {
    let mut parts = Parts::default();
    for row in rows {
        parts.snapshots.insert(parsed(row, "snapshot")?);
        parts.images.extend(optional(row, "image", parsed::<ImageId>)?);
    }
    Ok(parts)
}

pub fn journal_record(row: &Row) -> Result<JournalRecord> {
    Ok(JournalRecord {
        position: JournalPosition(row.get("position")?),
        unix_ms: row.get("unix_ms")?,
        epoch: Epoch(row.get("epoch")?),
        entry: json(row, "entry")?,
    })
}

pub fn rewind(row: &Row) -> Result<Rewind> {
    Ok(Rewind {
        jump: Jump {
            position: JournalPosition(row.get("position")?),
            cut: JournalPosition(row.get("cut")?),
        },
        undo: row.get::<Option<u64>>("undo")?.map(TurnNumber),
        files_only: row.get("files_only")?,
        turn: TurnNumber(row.get("turn")?),
        left_behind: row.get::<Option<u64>>("left_behind")?.map(TurnNumber),
        resumed: json(row, "resumed")?,
    })
}
