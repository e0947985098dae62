//! Why a trace cannot be played, and the checks that both readers make.

use std::{fmt, io, time::Duration};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::{MAX_TRACE_BYTES, excerpt};

/// A longer wait or timeout is a mistake, such as a time given in the wrong unit.
const MAX_TIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is larger than {} MiB, the limit for a trace", MAX_TRACE_BYTES >> 20)]
    TooLarge,
    #[error("the file is empty")]
    Empty,
    #[error("line {line} is not UTF-8 text; save the file as UTF-8")]
    NotText { line: usize },
    #[error("{0}")]
    Malformed(String),
    #[error("it is {0}; only ATIF 1.x and mini-swe-agent-1 JSON files can be replayed")]
    OtherFormat(String),
    #[error("{place}: {cause}")]
    Broken { place: Place, cause: String },
    #[error("it holds no turn of an agent")]
    NoTurns,
    #[error("none of its tools can be replayed ({0}); those of Claude Code and Terminus can")]
    NoKnownTools(String),
}

/// Where in its file a turn is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// An ATIF step, by its `step_id`.
    Step(u64),
    /// A mini-swe-agent message, counted from 1.
    Message(u64),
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
