//! Makes one recorded call in the sandbox.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tonic::Status;
use turnpoint_proto::{Client, REASON_KEY};

use crate::trace::{Action, Trace};

/// A call's success, or why it failed. The text may come from the sandbox, and is not escaped.
pub type Outcome = Result<(), String>;

/// A background job, and how much of its output has been read.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: u64,
    pub offset: u64,
}

pub struct Tools<'t> {
    pub client: Client,
    pub sandbox: String,
    pub trace: &'t Trace,
}

impl Tools<'_> {
    /// A tool that fails is an outcome like any other. The error is for a replay that cannot go on.
    pub async fn call(
        &mut self,
        action: &Action,
        jobs: &mut BTreeMap<String, Job>,
    ) -> Result<Outcome, Status> {
        let result = match action {
            Action::Run { script, timeout } => self.run(script, *timeout).await,
            Action::Start { script, job } => self.start(script).await.map(|command| {
                jobs.extend(job.clone().map(|job| (job, Job { command, offset: 0 })));
                Ok(())
            }),
            Action::JobOutput { job } => match jobs.get_mut(job) {
                Some(job) => self.read_job(job).await.map(Ok),
                None => Ok(Err("there is no such job".to_owned())),
            },
            Action::Glob { directory, pattern } => self.glob(directory, pattern).await,
            Action::Write { path, content } => self.write(path, content.as_bytes()).await.map(Ok),
            Action::Edit { path, old, new, all } => self.edit(path, old, new, *all).await,
            Action::Read { path } => self.read(path).await.map(Ok),
            Action::Skip(_) => Ok(Ok(())),
        };
        let on_file =
            matches!(action, Action::Write { .. } | Action::Edit { .. } | Action::Read { .. });
        result.or_else(|status| match reason(&status) {
            "INVALID" | "NOT_FOUND" | "EXISTS" | "REFUSED" => Ok(Err(status.message().to_owned())),
            "FAILED" if on_file => Ok(Err(status.message().to_owned())),
            _ => Err(status),
        })
    }
}

pub fn reason(status: &Status) -> &str {
    status.metadata().get(REASON_KEY).and_then(|reason| reason.to_str().ok()).unwrap_or_default()
}
