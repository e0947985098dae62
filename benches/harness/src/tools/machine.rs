//! What a sandbox must be able to do for a recording's calls to be made in it.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tonic::Status;
use turnpoint_proto::v1::{ExecRequest, Exit};

/// How much of the end of a command's output is kept.
pub const MAX_OUTPUT_BYTES: usize = 4 << 20;

pub struct Ended {
    pub exit: Exit,
    /// Of both streams.
    pub output: Vec<u8>,
}

/// A background job, and how much of its output has been read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub command: u64,
    pub offset: u64,
}

#[derive(Debug)]
pub enum Failure {
    /// The call failed, as a tool may.
    Tool(String),
    /// The same, for lack of a file or a job.
    Missing(String),
    /// The sandbox cannot go on.
    Down(Status),
}

/// A request's `sandbox` is for the machine to fill in.
#[async_trait(?Send)]
pub trait Machine {
    async fn run(&self, request: ExecRequest, input: &[u8]) -> Result<Ended, Failure>;

    /// Returns once the job has printed something or ended, or after two seconds. In the recording a
    /// server had a model call's time to come up, and at a high speed the next call would race it.
    async fn start(&self, request: ExecRequest, input: &[u8]) -> Result<Job, Failure>;

    async fn read_job(&self, job: &mut Job) -> Result<(), Failure>;

    async fn signal(&self, job: &Job, signal: i32) -> Result<(), Failure>;

    async fn write(
        &self,
        path: &str,
        content: &[u8],
        mode: Option<u32>,
        archive: bool,
    ) -> Result<(), Failure>;

    /// Reads all of a file, and returns up to `max_bytes` of its start.
    async fn read(&self, path: &str, max_bytes: usize) -> Result<Vec<u8>, Failure>;
}
