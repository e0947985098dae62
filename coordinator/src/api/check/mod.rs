//! Turns a request's fields into the coordinator's types, or says what is wrong with them.

mod create;
mod effects;
mod exec;
mod oversight;

use std::ops::RangeInclusive;

pub use create::{DEFAULT_PIDS, blueprint, label_filter, limits, retention};
pub use effects::{approval, decision, intent, result, route, route_of_a_fork};
pub use exec::order;
pub use oversight::{layers, note, references};
use turnpoint_model::{AgentId, Name, Verdict, excerpt};
use turnpoint_proto::{MAX_CHUNK_BYTES, v1};
use turnpoint_wire::init::TerminalSize;

use crate::{Error, Result};

const MAX_AGENT_BYTES: usize = 256;
const MAX_PATH_BYTES: usize = 4095;

const SIGNALS: RangeInclusive<i32> = 1..=64;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(complaint())) }
}

pub fn name(name: &str) -> Result<Name> {
    Ok(name.parse()?)
}

/// Of a pin. It must not pass for a turn's number.
pub fn label(text: &str) -> Result<Option<Name>> {
    let label = (!text.is_empty()).then(|| name(text)).transpose()?;
    require(label.is_none() || !text.bytes().all(|c| c.is_ascii_digit()), || {
        format!("{text} cannot be a label, since it is all digits")
    })
    .map(|()| label)
}

pub fn agent(id: &str) -> Result<AgentId> {
    seated(id).map(|(agent, _)| agent)
}

/// An id that came of a takeover ends with `~` and its seat.
pub fn seated(id: &str) -> Result<(AgentId, u64)> {
    require(id.len() <= MAX_AGENT_BYTES, || {
        format!("an agent's id may have up to {MAX_AGENT_BYTES} bytes")
    })?;
    require(!id.contains(char::is_control), || {
        "an agent's id may not hold control characters".into()
    })?;
    let seated = id.rsplit_once('~').and_then(|(agent, seat)| Some((agent, seat.parse().ok()?)));
    let (agent, seat) = seated.unwrap_or((id, 0));
    Ok((AgentId(agent.to_owned()), seat))
}

pub fn path(what: &str, path: String) -> Result<String> {
    let shown = || excerpt(path.as_bytes(), 80);
    require(path.starts_with('/'), || {
        format!("{what} must be an absolute path, not \"{}\"", shown())
    })?;
    require(!path.contains('\0'), || format!("{what} holds a zero byte: \"{}\"", shown()))?;
    require(path.len() <= MAX_PATH_BYTES, || {
        format!("{what} may have up to {MAX_PATH_BYTES} bytes")
    })?;
    Ok(path)
}

pub fn mode(mode: Option<u32>) -> Result<Option<u32>> {
    require(mode.is_none_or(|mode| mode <= 0o7777), || "a mode is at most 07777".into())
        .map(|()| mode)
}

pub fn chunk(data: Vec<u8>) -> Result<Vec<u8>> {
    require(data.len() <= MAX_CHUNK_BYTES, || "a message may carry up to 1 MiB of data".into())
        .map(|()| data)
}

pub fn signal(signal: i32) -> Result<i32> {
    require(SIGNALS.contains(&signal), || format!("there is no signal {signal}")).map(|()| signal)
}

pub fn terminal_size(size: v1::TerminalSize) -> Result<TerminalSize> {
    match (size.rows.try_into(), size.columns.try_into()) {
        (Ok(rows), Ok(columns)) => Ok(TerminalSize { rows, columns }),
        _ => Err(Error::Invalid("a terminal may have up to 65,535 rows and columns".into())),
    }
}

pub fn verdict(number: i32) -> Result<Option<Verdict>> {
    match v1::Verdict::try_from(number) {
        Ok(v1::Verdict::Unspecified) => Ok(None),
        Ok(v1::Verdict::None) => Ok(Some(Verdict::None)),
        Ok(v1::Verdict::Filesystem) => Ok(Some(Verdict::Filesystem)),
        Ok(v1::Verdict::Process) => Ok(Some(Verdict::Process)),
        Ok(v1::Verdict::Full) => Ok(Some(Verdict::Full)),
        Err(_) => Err(Error::Invalid(format!("{number} is no verdict"))),
    }
}
