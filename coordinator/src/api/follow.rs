//! A command's stream, which goes on without a gap when its sandbox is moved to another host.

use tokio::sync::mpsc::Sender;
use tonic::Status;
use turnpoint_model::{CommandId, Epoch, Host};
use turnpoint_proto::{
    Client, MAX_MESSAGE_BYTES, is_disconnect,
    v1::{AttachRequest, CommandEvent, Started, command_event},
};

use super::{
    service::Service,
    streams::{Stream, produce},
    view,
};
use crate::{
    Error, Result,
    commands::{Event, Events},
    fleet::{Place, refusal_of},
    sleep::Visit,
};

type Out = Sender<std::result::Result<CommandEvent, Status>>;

impl Service {
    pub(super) async fn rejoin(&self, request: &AttachRequest) -> Result<(Events, Visit)> {
        let &AttachRequest { ref sandbox, command, offset, follow } = request;
        let (sandbox, visit) = self.visit(sandbox).await?;
        Ok((self.0.attach(sandbox.run(), CommandId(command), offset, follow).await?, visit))
    }

    /// `rest` would ask for the same events again.
    pub(super) fn follow(
        &self,
        events: Events,
        visit: Visit,
        rest: AttachRequest,
    ) -> Stream<CommandEvent> {
        let (this, epoch) = (self.clone(), events.epoch());
        let mut rest = AttachRequest { command: events.command.0, ..rest };
        produce(|out| async move {
            let started = command_event::Event::Started(Started { command: rest.command });
            let _ = out.send(Ok(CommandEvent { event: Some(started) })).await;
            let mut here = (events, visit);
            loop {
                match pass(here, &mut rest.offset, &out).await {
                    Err(Error::Moved) => {}
                    other => return other,
                }
                let (deadline, name) =
                    (this.0.member_for("that")?.patience(), rest.sandbox.parse()?);
                let place = this.0.place_of(&this.1, &name, deadline, |_| false).await?;
                this.check_unbroken(&rest, epoch).await?;
                here = match place {
                    Place::There(host) => return this.pass_from(&host, rest, epoch, &out).await,
                    Place::Here => this.rejoin(&rest).await?,
                };
                if here.0.epoch() != epoch {
                    return Err(Error::NotRunning);
                }
            }
        })
    }

    /// A takeover is a crash, and ends the stream as one does.
    async fn check_unbroken(&self, rest: &AttachRequest, epoch: Epoch) -> Result<()> {
        let record = self.0.locate(&self.1, &rest.sandbox.parse()?).await?.map(|it| it.record);
        record
            .filter(|it| it.epoch == epoch && (it.running || it.asleep))
            .map(drop)
            .ok_or(Error::NotRunning)
    }

    async fn pass_from(
        &self,
        host: &Host,
        rest: AttachRequest,
        epoch: Epoch,
        out: &Out,
    ) -> Result<()> {
        let link = self.0.member_for("that")?.link(host, &self.1)?;
        let mut client = Client::new(link).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let joined = client.attach(rest.clone()).await;
        self.check_unbroken(&rest, epoch).await?;
        let passed = async {
            let mut events = joined?.into_inner();
            events.message().await?;
            while let Some(event) = events.message().await? {
                let _ = out.send(Ok(event)).await;
            }
            Ok(())
        };
        match passed.await {
            Err(status) if is_disconnect(&status) => Err(refusal_of(host, &status)),
            Err(status) => out.send(Err(status)).await.or(Ok(())),
            Ok(()) => Ok(()),
        }
    }
}

async fn pass(
    (mut events, _visit): (Events, Visit),
    next_offset: &mut u64,
    out: &Out,
) -> Result<()> {
    while let Some(event) = events.next().await? {
        if let Event::Output { offset, data, .. } = &event {
            *next_offset = offset + data.len() as u64;
        }
        let _ = out.send(Ok(view::event(event))).await;
    }
    Ok(())
}
