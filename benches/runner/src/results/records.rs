//! What is measured. Times are in milliseconds, on a job's own clock.

use serde::{Deserialize, Serialize};

use crate::workload::FaultKind;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WaveRecord {
    /// The point's id.
    pub point: String,
    pub policy: String,
    pub repeat: usize,
    pub number: usize,
    pub load: Load,
    pub jobs: Vec<JobRecord>,
}

/// From a wave's start until its last job ends, in real time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    pub seconds: f64,
    /// Of all that ran on the machine.
    pub host_cpu_seconds: f64,
    /// How many cores that kept busy, in the busiest half minute.
    #[serde(default)]
    pub host_peak_cores: f64,
    pub daemon_cpu_seconds: f64,
    pub daemon_peak_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobRecord {
    pub trace: String,
    /// Until its last call ended.
    pub time_ms: f64,
    /// Why it did not get there.
    pub error: Option<String>,
    pub fault: Option<FaultRecord>,
    /// In the order of their play, so a turn may be here several times.
    pub turns: Vec<TurnRecord>,
    pub restores: Vec<RestoreRecord>,
    pub judgements: Vec<Judgement>,
    /// What its last command printed, if the recording has a submission.
    pub submission: Option<String>,
    pub submission_as_recorded: Option<bool>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FaultRecord {
    pub kind: FaultKind,
    pub turn: usize,
    pub at_ms: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TurnRecord {
    /// In the recording, from 1.
    pub turn: usize,
    /// Which of a search's tries or of the rollouts it is in; 0 is the trunk.
    pub branch: usize,
    pub is_todo_only: bool,
    /// It came after a fault, a rewind or a fork.
    pub is_later: bool,
    /// A fault undid it.
    pub is_lost: bool,
    /// The wait for the model that came before it.
    pub wait_from_ms: f64,
    pub wait_ms: f64,
    pub calls_from_ms: f64,
    pub calls_ms: f64,
    pub codes: Vec<i32>,
    /// How many calls have a recorded outcome, and how many of those had it here too.
    pub compared: usize,
    pub agreed: usize,
    pub unplayable: usize,
    pub checkpoint: Option<CheckpointRecord>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CheckpointRecord {
    /// Its number in its sandbox.
    pub id: u64,
    pub verdict: String,
    pub checkpoint_ms: f64,
    /// The part of that which it waited for a worker.
    #[serde(default)]
    pub queued_ms: f64,
    pub frozen_ms: f64,
    /// `None` for the last turn.
    pub exposed_ms: Option<f64>,
    pub file_bytes: u64,
    pub process_bytes: u64,
}

/// A recovery, a rewind or a fork.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RestoreRecord {
    /// The turn of the recording whose end it was to bring back.
    pub turn: usize,
    pub from_ms: f64,
    pub restore_ms: f64,
}

/// What the oracle made of a restore.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Judgement {
    pub turn: usize,
    /// Up to 20, and none if it was exact.
    pub differences: Vec<String>,
}
