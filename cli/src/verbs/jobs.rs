use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;
use turnpoint_proto::v1::{Exit, Job, ListJobsRequest};

use super::Context;
use crate::{output, view};

/// List background jobs, and other commands that are still running
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint jobs box")]
pub struct Jobs {
    /// The sandbox
    name: String,
}

impl Jobs {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request = ListJobsRequest { sandbox: self.name };
        let jobs = context.connect().await?.list_jobs(request).await?.into_inner().jobs;
        if context.json {
            return output::json(&jobs.iter().map(job_json).collect::<Vec<_>>());
        }
        let rows = jobs.into_iter().map(|job| {
            let state = match job.exit {
                None => "running".to_owned(),
                Some(Exit { timed_out: true, .. }) => "timed out".to_owned(),
                Some(Exit { signal: Some(signal), .. }) => format!("signal {signal}"),
                Some(Exit { code, .. }) => format!("exit {code}"),
            };
            let place = match (job.restartable, job.background) {
                (true, _) => "restartable",
                (_, true) => "background",
                _ => "foreground",
            };
            let kind = format!("{place}{}", if job.terminal { ", terminal" } else { "" });
            let size = HumanBytes(job.output_bytes).to_string();
            [job.command.to_string(), state, kind, size, job.summary]
        });
        output::table(["JOB", "STATE", "KIND", "OUTPUT", "COMMAND"], rows)
    }
}

fn job_json(job: &Job) -> serde_json::Value {
    json!({
        "command": job.command,
        "summary": job.summary,
        "background": job.background,
        "restartable": job.restartable,
        "terminal": job.terminal,
        "exit": job.exit.as_ref().map(view::exit_json),
        "output_bytes": job.output_bytes,
    })
}
