//! Why a trace cannot be played, and the checks that the readers share.

use std::{fmt, io, path::Path, time::Duration};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::{
    Wait, excerpt,
    text::{MAX_DEPTH, MAX_TRACE_BYTES, MAX_VALUES},
};

/// A longer wait or timeout is a mistake, such as a time given in the wrong unit.
const MAX_TIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is larger than {} GiB, the limit for a trace", MAX_TRACE_BYTES >> 30)]
    TooLarge,
    #[error("line {line} is nested over {MAX_DEPTH} levels deep, the limit for a trace")]
    TooDeep { line: usize },
    #[error("it has over {} million values, the limit for a trace", MAX_VALUES / 1_000_000)]
    TooManyValues,
    #[error("the file is empty")]
    Empty,
    #[error("line {line} is not UTF-8 text; save the file as UTF-8")]
    NotText { line: usize },
    #[error("{0}")]
    Malformed(String),
    #[error(
        "it is {0}; the formats that can be replayed are ATIF 1.x, mini-swe-agent 1 and 1.1, SWE-agent, \
         OpenHands, Claude Code's stream-json, and `turnpoint journal --json`"
    )]
    OtherFormat(String),
    #[error("{place}: {cause}")]
    Broken { place: Place, cause: String },
    #[error("it holds no turn of an agent")]
    NoTurns,
    #[error("none of its calls can be replayed: {0}")]
    NothingToPlay(String),
}

/// Where in its file a turn is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// An ATIF step by its `step_id`, or a SWE-agent one counted from 1.
    Step(u64),
    /// A mini-swe-agent message, counted from 1.
    Message(u64),
    /// An item of a list, or a line that is not blank, counted from 1.
    Entry(u64),
}

impl Place {
    pub(super) fn broken(self, cause: String) -> TraceError {
        TraceError::Broken { place: self, cause }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step(id) => write!(f, "step {id}"),
            Self::Message(number) => write!(f, "message {number}"),
            Self::Entry(number) => write!(f, "entry {number}"),
        }
    }
}

/// Reads a value as a `T`, or says which field is wrong and how.
pub(super) fn decode<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, String> {
    if !value.is_object() {
        return Err(format!("expected an object, not {}", excerpt(&value.to_string(), 40)));
    }
    serde_path_to_error::deserialize(value).map_err(|error| excerpt(&error.to_string(), 200))
}

pub(super) fn decode_raw<T: DeserializeOwned>(raw: &RawValue) -> Result<T, String> {
    decode(&to_value(raw)?)
}

pub(super) fn to_value(raw: &RawValue) -> Result<Value, String> {
    serde_json::from_str(raw.get()).map_err(|error| format!("{error} of its text"))
}

pub(super) fn seconds(field: &str, seconds: f64) -> Result<Duration, String> {
    let time = Duration::try_from_secs_f64(seconds).ok().filter(|&time| time <= MAX_TIME);
    time.ok_or_else(|| format!("{field} is {seconds:?} seconds, not between zero and a week"))
}

/// Text that will be a program's argument or a path, neither of which can hold a NUL.
pub(super) fn argument(field: &str, text: String) -> Result<String, String> {
    if text.contains('\0') { Err(format!("{field} holds a NUL character")) } else { Ok(text) }
}

pub(super) fn directory(field: &str, path: String) -> Result<String, String> {
    if !path.starts_with('/') {
        return Err(format!("{field} is {:?}, which is not an absolute path", excerpt(&path, 60)));
    }
    let trimmed = path.trim_end_matches('/');
    argument(field, if trimmed.is_empty() { "/" } else { trimmed }.to_owned())
}

/// A relative one is taken from `directory`.
pub(super) fn path(directory: &str, field: &str, path: String) -> Result<String, String> {
    if path.is_empty() {
        return Err(format!("{field} is empty"));
    }
    Ok(Path::new(directory).join(argument(field, path)?).to_string_lossy().into_owned())
}

/// Each item as a `T`, with its place.
pub(super) fn decode_all<T: DeserializeOwned>(
    items: &[&RawValue],
    place: fn(u64) -> Place,
) -> Result<Vec<(Place, T)>, TraceError> {
    let decode = |(place, raw): (Place, _)| {
        decode_raw(raw).map(|it| (place, it)).map_err(|cause| place.broken(cause))
    };
    (1..).map(place).zip(items.iter().copied()).map(decode).collect()
}

/// In seconds. Only gaps matter, so a time with no offset may be taken as UTC.
pub(super) fn instant(text: &str) -> Result<f64, String> {
    let as_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    let time: Timestamp = text
        .parse()
        .or_else(as_utc)
        .map_err(|_| format!("timestamp {:?} is not an ISO 8601 time", excerpt(text, 40)))?;
    Ok(time.as_millisecond() as f64 / 1e3)
}

/// The wait from one time to another, if both are known.
pub(super) fn gap(
    then: Option<f64>,
    now: Option<f64>,
    includes_calls: bool,
) -> Result<Option<Wait>, String> {
    let Some((then, now)) = then.zip(now) else { return Ok(None) };
    let time = seconds("the gap before it", ((now - then).max(0.0) * 1e3).round() / 1e3)?;
    Ok(Some(Wait { time, includes_calls }))
}
