//! What a sandbox is watched for, and what is then done.

use std::fmt;

use serde::{Deserialize, Serialize};

/// After this many for one symptom, the next is an escalation.
pub const MAX_REMEDIES: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub symptom: Symptom,
    /// In milliseconds for a heartbeat or a command, and otherwise a count.
    pub limit: u64,
    pub remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    Heartbeat,
    Command,
    OutOfMemory,
    Turns,
    Tokens,
    Retries,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    Retry,
    Restore,
    GoBack,
    Escalate,
}

/// As the reason for its remedy.
impl fmt::Display for Watch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let limit = self.limit;
        match self.symptom {
            Symptom::Heartbeat => write!(out, "the agent gave no sign of life for {limit} ms"),
            Symptom::Command => write!(out, "a command ran for over {limit} ms"),
            Symptom::OutOfMemory => write!(out, "kills for lack of memory reached {limit}"),
            Symptom::Turns => write!(out, "its budget of {limit} turns is spent"),
            Symptom::Tokens => write!(out, "its budget of {limit} tokens is spent"),
            Symptom::Retries => write!(out, "its budget of {limit} retries is spent"),
        }
    }
}
