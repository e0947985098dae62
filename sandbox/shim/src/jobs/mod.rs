//! The book of an instance's jobs and sessions. It does no I/O.

mod job;
mod output;

use std::collections::BTreeMap;

pub use job::Job;
use job::Record;
use tokio::{sync::oneshot, time::Instant};
use turnpoint_wire::{
    ByteBuf, frame,
    init::{Command, FromInit, MAX_SESSION_BYTES, ToInit},
    shim::{JobOptions, Ledger, SavedJob},
};

use crate::{Context, Result};

const MAX_OPEN_JOBS: usize = 1024;
const MAX_SESSIONS: usize = 256;
const MAX_PENDING_INPUTS: usize = 256;
/// How many ended commands are kept, and how much of their output: once for background jobs, and
/// once for the others.
const KEPT_ENDED: (usize, usize) = (256, 64 << 20);

#[derive(Default)]
pub struct Book {
    pub jobs: BTreeMap<u64, Job>,
    sessions: BTreeMap<String, ByteBuf>,
    inputs: BTreeMap<u64, oneshot::Sender<bool>>,
    last_token: u64,
    /// How often init has said hello.
    pub connections: u64,
}

impl Book {
    /// Without an image, every job that was open is over, unless it is restartable.
    pub fn from_ledger(ledger: Ledger, has_image: bool) -> Result<Self> {
        // A restored init may still answer for input from before, so tokens must not start over.
        let last_token = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut book =
            Self { sessions: ledger.sessions.into_iter().collect(), last_token, ..Self::default() };
        for saved in ledger.jobs {
            let record =
                frame::read(&saved.record.unwrap_or_default()[..]).context("read a saved job")?;
            let mut job = Job::new(record, saved.version, saved.open, saved.remaining_ms);
            if job.record.options.restartable {
                job.open = job.is_running();
            } else if saved.open && !has_image {
                job.close();
                job.touch();
            }
            book.jobs.insert(saved.command, job);
        }
        Ok(book)
    }

    pub fn ledger(&self, known: &[(u64, u64)]) -> Result<Ledger> {
        let save = |(&command, job): (&u64, &Job)| {
            let wanted = !known.contains(&(command, job.version));
            let record = wanted.then(|| job.record.to_store()).transpose().context("save a job")?;
            let remaining = job.deadline.map(|deadline| deadline.duration_since(Instant::now()));
            Ok(SavedJob {
                command,
                version: job.version,
                open: job.open && !job.record.options.restartable,
                remaining_ms: remaining.map(|remaining| remaining.as_millis() as u64),
                record: record.map(ByteBuf::from),
            })
        };
        Ok(Ledger {
            sessions: self.sessions.clone().into_iter().collect(),
            jobs: self
                .jobs
                .iter()
                .filter(|(_, job)| job.is_lasting())
                .map(save)
                .collect::<Result<_>>()?,
        })
    }

    /// The order that starts a command, or the limit that forbids it.
    pub fn start(
        &mut self,
        command: u64,
        spec: Command,
        options: JobOptions,
    ) -> std::result::Result<ToInit, String> {
        if self.jobs.values().filter(|job| job.open).count() >= MAX_OPEN_JOBS {
            return Err(format!(
                "{MAX_OPEN_JOBS} commands are running or have their output held open"
            ));
        }
        let session_record = match &options.session {
            Some(name)
                if !self.sessions.contains_key(name) && self.sessions.len() >= MAX_SESSIONS =>
            {
                return Err(format!("the sandbox has {MAX_SESSIONS} sessions already"));
            }
            Some(name) => self.sessions.entry(name.clone()).or_default().clone(),
            None => ByteBuf::new(),
        };
        let timeout_ms = options.timeout_ms;
        let mut record = Record::new(&spec, options);
        let order = ToInit::Start { command, spec, session_record };
        record.start = record.options.restartable.then(|| order.clone());
        self.jobs.insert(command, Job::new(record, 0, true, timeout_ms));
        Ok(order)
    }

    /// Init starts each connection with no job paused.
    pub fn reconnected(&mut self) {
        self.connections += 1;
        let its_own = self.jobs.values_mut().filter(|job| !job.record.options.restartable);
        its_own.for_each(|job| job.paused = false);
    }

    pub fn close_restartable(&mut self) {
        for job in self.jobs.values_mut().filter(|job| job.open && job.record.options.restartable) {
            job.close();
            job.touch();
        }
    }

    /// For a connection that broke: whoever waits is told that the input was not taken.
    pub fn forget_inputs(&mut self) {
        self.inputs.clear();
    }

    /// A token for some input, and where init's answer will arrive.
    pub fn expect_input(&mut self) -> Option<(u64, oneshot::Receiver<bool>)> {
        if self.inputs.len() >= MAX_PENDING_INPUTS {
            return None;
        }
        let (sender, receiver) = oneshot::channel();
        self.last_token += 1;
        self.inputs.insert(self.last_token, sender);
        Some((self.last_token, receiver))
    }

    /// Takes in what init says, and may answer it.
    pub fn hear(&mut self, news: FromInit) -> Option<ToInit> {
        match news {
            FromInit::Hello { .. } => {}
            FromInit::Output { command, stream, data } => {
                let job = self.touch_open(command)?;
                job.record.output.push(stream, data);
                return job.regulate().map(|paused| ToInit::Pause { command, paused });
            }
            FromInit::InputTaken { token, accepted } => {
                _ = self.inputs.remove(&token)?.send(accepted)
            }
            FromInit::Exited { command, code, signal, session_record } => {
                let job = self.touch_open(command)?;
                job.exited(code, signal);
                // As in a shell, what a background job does to its state stays with it.
                let options = &job.record.options;
                let name = options.session.clone().filter(|_| !options.background)?;
                let record = session_record.filter(|record| record.len() <= MAX_SESSION_BYTES)?;
                self.sessions.insert(name, record);
            }
            FromInit::Closed { command } => {
                self.touch_open(command)?.close();
                self.forget_oldest();
            }
        }
        None
    }

    pub fn touch_open(&mut self, command: u64) -> Option<&mut Job> {
        let job = self.jobs.get_mut(&command).filter(|job| job.open)?;
        job.touch();
        Some(job)
    }

    fn forget_oldest(&mut self) {
        let mut seen = [(0, 0); 2];
        let mut forgotten = Vec::new();
        for (&command, job) in self.jobs.iter().rev() {
            let (count, bytes) = &mut seen[usize::from(job.is_lasting())];
            if !job.open && job.changed.is_closed() {
                (*count, *bytes) = (*count + 1, *bytes + job.record.output.weight());
                forgotten
                    .extend((*count > KEPT_ENDED.0 || *bytes > KEPT_ENDED.1).then_some(command));
            }
        }
        self.jobs.retain(|command, _| !forgotten.contains(command));
    }
}
