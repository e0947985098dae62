//! Input, signals and terminal sizes for a command that is running. Each passes the gate.

use std::sync::{Arc, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use turnpoint_engine::Replies;
use turnpoint_model::{CommandId, Entry};
use turnpoint_wire::{
    init::TerminalSize,
    shim::{Reply, Request},
};

use super::{Caller, ask, send};
use crate::{Coordinator, Error, Result, requests::Stamp, run::Run, to_the_end};

pub struct Input {
    pub command: CommandId,
    pub data: Vec<u8>,
    pub close: bool,
}

impl Input {
    pub(super) fn entry(&self, run: &Run) -> Entry {
        let is_recorded =
            run.recorded.lock().unwrap_or_else(PoisonError::into_inner).contains(&self.command);
        let data = is_recorded.then(|| BASE64_STANDARD.encode(&self.data));
        Entry::Input {
            command: self.command,
            bytes: self.data.len() as u64,
            close: self.close,
            data,
        }
    }

    pub(super) fn request(self) -> Request {
        Request::Input { command: self.command.0, data: self.data.into(), close: self.close }
    }
}

impl Coordinator {
    /// Returns whether the command took it.
    pub(crate) async fn write_input(
        self: &Arc<Self>,
        caller: Caller,
        input: Input,
        stamp: Stamp,
    ) -> Result<bool> {
        let (command, run, entry) = (input.command, caller.run.clone(), input.entry(&caller.run));
        let replies =
            match self.once(caller.clone(), command, entry, input.request(), stamp).await? {
                Some(replies) => replies,
                // Empty input queues behind the first call's, and so is answered as that was.
                None => {
                    let admission = self.admit(&caller).await?;
                    send(
                        &run,
                        admission,
                        command,
                        &Input { command, data: Vec::new(), close: false }.request(),
                    )
                    .await?
                }
            };
        taken(&run, replies).await
    }

    pub(crate) async fn signal(
        self: &Arc<Self>,
        caller: Caller,
        command: CommandId,
        signal: i32,
        stamp: Stamp,
    ) -> Result<()> {
        let (entry, request) =
            (Entry::Signal { command, signal }, Request::Signal { command: command.0, signal });
        self.once(caller, command, entry, request, stamp).await.map(drop)
    }

    pub(crate) async fn resize(
        self: &Arc<Self>,
        caller: Caller,
        command: CommandId,
        size: TerminalSize,
    ) -> Result<()> {
        let admission = self.admit(&caller).await?;
        let request = Request::Resize { command: command.0, size };
        to_the_end(async move { send(&caller.run, admission, command, &request).await.map(drop) })
            .await
    }

    /// Journals a request and sends it; `None` if that was done before.
    async fn once(
        self: &Arc<Self>,
        caller: Caller,
        command: CommandId,
        entry: Entry,
        request: Request,
        stamp: Stamp,
    ) -> Result<Option<Replies>> {
        let run = caller.run.clone();
        let claim = self.claim(&run.lease.key.tenant, run.scope(), stamp).await?;
        if claim.earlier.is_some() {
            return Ok(None);
        }
        let (this, admission) = (self.clone(), self.admit(&caller).await?);
        to_the_end(async move {
            // Nothing is journalled for a command that does not exist.
            let probe = Request::Attach { command: command.0, offset: u64::MAX, follow: false };
            ask(&admission.shim, command, &probe).await?;
            this.catalog.append(&run.lease, entry, claim.ticket()).await?;
            send(&run, admission, command, &request).await.map(Some)
        })
        .await
    }
}

pub(super) async fn taken(run: &Run, mut replies: Replies) -> Result<bool> {
    match replies.next().await {
        Ok(Reply::InputTaken { accepted }) => Ok(accepted),
        Ok(other) => Err(turnpoint_engine::Error::unexpected(&other).into()),
        Err(error) => Err(run.explain(Error::from(error)).await),
    }
}
