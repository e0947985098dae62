//! One job's sandbox, as Turnpoint keeps it or as stock tools would.

mod ours;
mod stock;

use std::{rc::Rc, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
pub use ours::Ours;
pub use stock::{StockTemplate, Yard};
use turnpoint_harness::tools::{Ended, Failure, Machine};
use turnpoint_proto::v1::{ExecRequest, PreviewResponse, Verdict};

use crate::results::CheckpointRecord;

/// What the oracle does at a checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    None,
    /// Enough to tell, at a later fingerprint, which sleepers have changed since their image.
    Glance,
    Fingerprint,
}

/// A checkpoint that is durable.
pub struct Saved {
    /// Without the times that only the caller knows.
    pub record: CheckpointRecord,
    /// How much longer it took for its fingerprint.
    pub oracle: Duration,
}

#[derive(Default)]
pub struct Restored {
    pub id: u64,
    /// `None` at the start.
    pub agent_state: Option<Vec<u8>>,
    /// `None` if the checkpoint has no fingerprint.
    pub differences: Option<Vec<String>>,
    pub oracle: Duration,
}

/// A checkpoint is named by a number, and 0 is the start.
#[async_trait(?Send)]
pub trait Host {
    fn machine(&self) -> &dyn Machine;

    /// Returns once it is durable. With no `save`, it has what is needed. It holds nobody up until
    /// `wait` has passed.
    async fn checkpoint(
        &self,
        agent_state: Option<Vec<u8>>,
        save: Option<Verdict>,
        look: Look,
        wait: Duration,
    ) -> Result<Saved>;

    /// What a runtime calls when the model has answered.
    async fn gate(&self) -> Result<()> {
        Ok(())
    }

    async fn preview(&self) -> Result<PreviewResponse> {
        bail!("only Turnpoint's sandboxes can say what has changed")
    }

    /// May be called while a checkpoint is being taken.
    async fn kill(&self) -> Result<()>;

    async fn is_running(&self) -> Result<bool>;

    /// With no `to`, at the last checkpoint that became durable.
    async fn restore(&self, to: Option<u64>) -> Result<Restored>;

    async fn fork(&self, from: u64) -> Result<(Rc<dyn Host>, Restored)>;

    /// How it differs now from a checkpoint that has a fingerprint.
    async fn compare(&self, _id: u64) -> Result<Vec<String>> {
        bail!("only Turnpoint's sandboxes can be compared as they run")
    }

    /// Adds what would have disturbed the run to find out.
    async fn complete(&self, _record: &mut CheckpointRecord) -> Result<()> {
        Ok(())
    }

    async fn remove(&self) -> Result<()>;
}

/// Runs a command that is no part of a recording.
pub async fn own_command(host: &dyn Host, request: ExecRequest) -> Result<Ended> {
    match host.machine().run(request, &[]).await {
        Ok(ended) => Ok(ended),
        Err(Failure::Tool(why) | Failure::Missing(why)) => bail!(why),
        Err(Failure::Down(status)) => Err(status.into()),
    }
}
