//! A command's output and its end, as a client reads them.

use std::sync::Arc;

use turnpoint_engine::Replies;
use turnpoint_model::{CommandId, CommandResult, Epoch};
use turnpoint_wire::{
    init::Stream,
    shim::{Reply, Request},
};

use super::{ask, result_of};
use crate::{Coordinator, Error, Result, run::Run};

pub enum Event {
    Output { stream: Stream, offset: u64, data: Vec<u8> },
    Exit(CommandResult),
}

pub struct Events {
    coordinator: Arc<Coordinator>,
    run: Arc<Run>,
    pub command: CommandId,
    source: Source,
}

enum Source {
    Shim(Replies),
    /// The shim has let its output go, and the catalog has its result.
    Catalog(CommandResult),
    Drained,
}

impl Coordinator {
    /// Reading changes nothing, so it does not pass the gate.
    pub(crate) async fn attach(
        self: &Arc<Self>,
        run: Arc<Run>,
        command: CommandId,
        offset: u64,
        follow: bool,
    ) -> Result<Events> {
        let shim = run.running()?.shim().clone();
        let source = match ask(
            &shim,
            command,
            &Request::Attach { command: command.0, offset, follow },
        )
        .await
        {
            Ok(replies) => Source::Shim(replies),
            Err(unknown @ Error::NotFound(_)) => Source::Catalog(
                self.catalog.command_result(&run.lease.key, command).await?.ok_or(unknown)?,
            ),
            Err(error) => return Err(run.explain(error).await),
        };
        Ok(Events { coordinator: self.clone(), run, command, source })
    }
}

impl Events {
    pub(super) fn new(
        coordinator: Arc<Coordinator>,
        run: Arc<Run>,
        command: CommandId,
        replies: Replies,
    ) -> Self {
        Self { coordinator, run, command, source: Source::Shim(replies) }
    }

    pub(super) fn without_output(self) -> Self {
        Self { source: Source::Drained, ..self }
    }

    pub fn epoch(&self) -> Epoch {
        self.run.lease.epoch
    }

    /// A result is in the journal before it is returned.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        let mut replies = match std::mem::replace(&mut self.source, Source::Drained) {
            Source::Shim(replies) => replies,
            Source::Catalog(result) => return Ok(Some(Event::Exit(result))),
            Source::Drained => return Ok(None),
        };
        match replies.next().await {
            Ok(Reply::Output { stream, offset, data }) => {
                self.source = Source::Shim(replies);
                Ok(Some(Event::Output { stream, offset, data: data.into_vec() }))
            }
            Ok(Reply::Exit(exit)) => {
                self.coordinator.record_end(&self.run, self.command, Some(result_of(exit))).await;
                Ok(Some(Event::Exit(result_of(exit))))
            }
            Ok(Reply::Done) => Ok(None),
            Ok(other) => Err(turnpoint_engine::Error::unexpected(&other).into()),
            Err(error) => Err(self.run.explain(error.into()).await),
        }
    }
}
