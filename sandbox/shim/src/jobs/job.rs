//! One command, as the shim knows it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};
use turnpoint_wire::{
    frame::{self, Message},
    init::{Command, Program, ToInit},
    shim::{Exit, JobOptions, JobStatus, Role},
};

use super::output::Output;

/// How much output is kept for a reader that was not attached.
const KEPT_BYTES: usize = 4 << 20;
/// A command is held back when an attached reader is this far behind.
const PAUSE_BYTES: u64 = 1 << 20;
/// An init that ignores a pause cannot make the shim keep more than this.
const MOST_BYTES: usize = 32 << 20;
const TIMED_OUT: i32 = 124;

pub struct Job {
    pub record: Record,
    /// Rises whenever anything in the record, or init's side of the job, moves on.
    pub version: u64,
    /// Whether init still has its process or its streams.
    pub open: bool,
    pub deadline: Option<Instant>,
    pub paused: bool,
    restored_bytes: u64,
    /// How far each attached reader has got.
    pub readers: BTreeMap<u64, u64>,
    pub changed: watch::Sender<()>,
}

/// What a checkpoint stores of a job, as a frame. It is part of the manifest's format.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub options: JobOptions,
    pub terminal: bool,
    /// An upload or download, which is of no use once its client has gone.
    pub transfer: bool,
    pub timed_out: bool,
    pub input_bytes: u64,
    pub exit: Option<Exit>,
    pub output: Output,
    /// How to start it again, if it is restartable.
    pub start: Option<ToInit>,
}

impl Message for Record {}

impl Record {
    pub fn new(spec: &Command, options: JobOptions) -> Self {
        Self {
            options,
            terminal: spec.terminal.is_some(),
            transfer: !matches!(spec.program, Program::Argv(_) | Program::InSession(_)),
            timed_out: false,
            input_bytes: 0,
            exit: None,
            output: Output::default(),
            start: None,
        }
    }

    pub fn to_store(&self) -> std::io::Result<Vec<u8>> {
        if !self.options.has_secrets && self.options.role != Role::Relay {
            return frame::encode(self);
        }
        let (options, output) = (self.options.clone(), self.output.emptied());
        frame::encode(&Self { options, output, start: None, ..*self })
    }
}

impl Job {
    pub fn new(record: Record, version: u64, open: bool, remaining_ms: Option<u64>) -> Self {
        let remaining = remaining_ms.map(std::time::Duration::from_millis);
        let deadline = remaining.and_then(|remaining| Instant::now().checked_add(remaining));
        let changed = watch::Sender::new(());
        Self {
            restored_bytes: record.output.end(),
            record,
            version,
            open,
            deadline,
            paused: false,
            readers: BTreeMap::new(),
            changed,
        }
    }

    pub fn touch(&mut self) {
        self.version += 1;
        self.changed.send_replace(());
    }

    pub fn is_running(&self) -> bool {
        self.record.exit.is_none()
    }

    /// Whether it is listed and checkpointed. Other commands are kept only for a while.
    pub fn is_lasting(&self) -> bool {
        self.open || self.record.options.background
    }

    pub fn exited(&mut self, code: i32, signal: Option<i32>) {
        let Record { timed_out, input_bytes, .. } = self.record;
        let (code, output_bytes) =
            (if timed_out { TIMED_OUT } else { code }, self.record.output.end());
        self.record.exit.get_or_insert(Exit { code, signal, timed_out, input_bytes, output_bytes });
        self.deadline = None;
    }

    pub fn close(&mut self) {
        self.exited(128 + libc::SIGKILL, Some(libc::SIGKILL));
        self.open = false;
    }

    /// Drops output that nobody needs, and says whether init should now pause or go on.
    pub fn regulate(&mut self) -> Option<bool> {
        let output = &mut self.record.output;
        let slowest = self.readers.values().copied().min().unwrap_or(u64::MAX);
        let is_read_once =
            self.record.transfer && slowest < u64::MAX || self.record.options.role == Role::Relay;
        output.trim(if is_read_once { 0 } else { KEPT_BYTES }, slowest);
        output.trim(MOST_BYTES, u64::MAX);
        let limit = if self.paused { PAUSE_BYTES / 2 } else { PAUSE_BYTES };
        let pause = output.end().saturating_sub(slowest) > limit;
        (std::mem::replace(&mut self.paused, pause) != pause).then_some(pause)
    }

    pub fn status(&self, command: u64) -> JobStatus {
        JobStatus {
            command,
            transfer: self.record.transfer,
            role: self.record.options.role,
            summary: self.record.options.summary.clone(),
            background: self.record.options.background,
            restartable: self.record.options.restartable,
            terminal: self.record.terminal,
            exit: self.record.exit,
            output_bytes: self.record.output.end(),
            restored_bytes: self.restored_bytes,
        }
    }
}
