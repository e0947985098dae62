//! Makes one recorded call in a sandbox.

mod files;
mod machine;
mod remote;
mod shell;

use std::collections::BTreeMap;

pub use machine::{Ended, Failure, Job, MAX_OUTPUT_BYTES, Machine};
pub use remote::Remote;
use serde::{Deserialize, Serialize};
pub use shell::{Unready, quote};
use tonic::Status;
pub use turnpoint_proto::reason;

use crate::trace::{Action, Trace, excerpt};

/// How a call ended. Its text may come from the sandbox, and is not escaped.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// A command's exit code. Any other call has 0 or 1.
    pub code: i32,
    /// Why, if it failed.
    pub why: String,
    /// The end of what a command printed.
    pub output: Vec<u8>,
}

impl Outcome {
    pub fn is_ok(&self) -> bool {
        self.code == 0
    }
}

impl From<Ended> for Outcome {
    fn from(Ended { exit, output }: Ended) -> Self {
        let last_line =
            output.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let why = match (exit.code, last_line) {
            _ if exit.timed_out => "timed out".into(),
            (0, _) => String::new(),
            (code, []) => format!("exit {code}"),
            (code, line) => {
                format!("exit {code}: {}", excerpt(&String::from_utf8_lossy(line), 120))
            }
        };
        Self { code: exit.code, why, output }
    }
}

/// What an agent remembers of its sandbox.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Memory {
    /// By the name that the recording gives them.
    jobs: BTreeMap<String, Job>,
    /// How many times it has lost its shell.
    shells_lost: u32,
}

impl Memory {
    /// After a recovery that brings no process back, as a shell is one.
    pub fn forget_processes(&mut self) {
        (self.jobs, self.shells_lost) = (BTreeMap::new(), self.shells_lost + 1);
    }

    fn job(&mut self, name: &str) -> Result<&mut Job, Failure> {
        self.jobs.get_mut(name).ok_or_else(|| Failure::Tool("there is no such job".into()))
    }

    fn session(&self, name: &str) -> String {
        match self.shells_lost {
            lost @ 1.. if !name.is_empty() => format!("{lost}-{name:.50}"),
            _ => name.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Tools<'a> {
    pub machine: &'a dyn Machine,
    pub trace: &'a Trace,
}

impl Tools<'_> {
    /// A tool that fails is an outcome like any other. The error is for a sandbox that cannot go on.
    pub async fn call(self, action: &Action, memory: &mut Memory) -> Result<Outcome, Status> {
        match self.attempt(action, memory).await {
            Ok(outcome) => Ok(outcome),
            Err(Failure::Tool(why) | Failure::Missing(why)) => {
                Ok(Outcome { code: 1, why, output: Vec::new() })
            }
            Err(Failure::Down(status)) => Err(status),
        }
    }

    async fn attempt(self, action: &Action, memory: &mut Memory) -> Result<Outcome, Failure> {
        let machine = self.machine;
        match action {
            Action::Run { script, timeout } => {
                return self
                    .exec(shell::limited(self.script(script), *timeout), &[], None, memory)
                    .await;
            }
            Action::Start { script, job } => {
                let request = shell::in_background(self.script(script));
                return self.exec(request, &[], job.as_ref(), memory).await;
            }
            Action::Exec { request, input, job, .. } => {
                return self.exec((**request).clone(), input, job.as_ref(), memory).await;
            }
            Action::Look { script, path, pattern } => {
                return self
                    .exec(self.own_script(script, &[path, pattern]), &[], None, memory)
                    .await;
            }
            Action::JobOutput { job } => machine.read_job(memory.job(job)?).await?,
            Action::Signal { job, signal } => machine.signal(memory.job(job)?, *signal).await?,
            Action::Write { path, content, mode, archive } => {
                machine.write(path, content, *mode, *archive).await?
            }
            Action::Edit { path, replacements } => {
                files::replace(machine, path, replacements).await?
            }
            Action::Lines { path, keep, drop, text } => {
                files::splice(machine, path, *keep, *drop, text).await?
            }
            Action::Read { path } => _ = machine.read(path, 0).await?,
            Action::Skip(_) => {}
        }
        Ok(Outcome::default())
    }
}
