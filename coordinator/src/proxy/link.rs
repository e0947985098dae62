//! The daemon's end of a relay's streams. All that it reads there is untrusted.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bstr::ByteSlice;
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::timeout,
};
use turnpoint_engine::random;
use turnpoint_llm::{End, Head, Request};
use turnpoint_model::{CommandId, excerpt};
use turnpoint_wire::{
    frame::{self, Message},
    init::Stream,
    relay::{FromRelay, MAX_HEADERS, ToRelay},
    shim,
};

use super::{BUFFERED_PIECES, Piece, Place, calls::refuse_if_full, refuse};
use crate::{
    Coordinator, Error, Result,
    commands::{self, Caller, Event, Events},
    run::Run,
};

const PATIENCE: Duration = Duration::from_secs(300);

struct Reader {
    events: Events,
    unread: Vec<u8>,
    /// The start of its standard error.
    complaint: Vec<u8>,
}

impl Coordinator {
    /// Returns once the relay has answered, and so is listening.
    pub(super) async fn open_link(
        self: &Arc<Self>,
        caller: Caller,
        relay: CommandId,
        offset: u64,
    ) -> Result<()> {
        let (events, mark) =
            (self.attach(caller.run.clone(), relay, offset, true).await?, random());
        let mut reader = Reader { events, unread: Vec::new(), complaint: Vec::new() };
        let resume = ToRelay::Resume { mark };
        let resumed =
            async { tokio::join!(tell(&caller.run, relay, &resume), reader.skip_past(&mark)).1 };
        timeout(PATIENCE, resumed)
            .await
            .map_err(|_| Error::Failed("the sandbox's relay does not answer".into()))??;
        let this = self.clone();
        tokio::spawn(async move {
            let Err(error) = this.listen(&caller, relay, reader).await;
            if caller.run.running().is_ok() {
                tracing::warn!(sandbox = %caller.sandbox.name, %error, "an agent inside has lost its way to the model");
            }
            *caller.run.has_link.lock().await = false;
        });
        Ok(())
    }

    async fn listen(
        self: &Arc<Self>,
        caller: &Caller,
        relay: CommandId,
        mut reader: Reader,
    ) -> Result<std::convert::Infallible> {
        // These pass replies on. Dropping one tells its call that the agent has gone.
        let (mut passing, mut open) = (JoinSet::new(), HashMap::<u64, (AbortHandle, usize)>::new());
        loop {
            let message = reader.next().await?;
            while passing.try_join_next().is_some() {}
            open.retain(|_, (task, _)| !task.is_finished());
            match message {
                FromRelay::HungUp { number } => {
                    open.remove(&number).into_iter().for_each(|it| it.0.abort())
                }
                FromRelay::Asked { number, head, body, progress } => {
                    let held = open.values().map(|it| it.1).sum::<usize>() + body.len();
                    let request = refuse_if_full(open.len(), held)
                        .and_then(|()| parse(&head, body.into_vec()));
                    let ((out, pieces), bytes) = (
                        mpsc::channel(BUFFERED_PIECES),
                        request.as_ref().map_or(0, |it| it.body.len()),
                    );
                    let task = passing.spawn(pass_on(caller.run.clone(), relay, number, pieces));
                    open.insert(number, (task, bytes)).into_iter().for_each(|it| it.0.abort());
                    tokio::spawn(self.clone().take_call(caller.clone(), request, progress, out));
                }
            }
        }
    }

    async fn take_call(
        self: Arc<Self>,
        caller: Caller,
        request: Result<Request>,
        progress: Option<(String, u64)>,
        out: mpsc::Sender<Piece>,
    ) {
        let progress = match progress
            .map(|(call, offset)| call.parse().map(|call| (call, offset as usize)))
            .transpose()
        {
            Ok(progress) => progress,
            Err(_) => return drop(out.send(Piece::End(End::Broken)).await),
        };
        let request = match request {
            Ok(request) => request,
            Err(error) => return refuse(&error, &out).await,
        };
        // It waits in its checkpoint while the sandbox is parked.
        while progress.is_none() && self.enforce_budgets(&caller.sandbox).await.is_err() {
            tokio::select! {
                () = out.closed() => return,
                () = tokio::time::sleep(Duration::from_millis(200)) => {}
            }
        }
        self.converse(caller, request, Place::Inside(progress), &out).await;
    }
}

impl Reader {
    async fn skip_past(&mut self, mark: &[u8]) -> Result<()> {
        loop {
            if let Some(at) = self.unread.find(mark) {
                self.unread.drain(..at + mark.len());
                return Ok(());
            }
            self.unread.drain(..self.unread.len().saturating_sub(mark.len()));
            self.fill().await?;
        }
    }

    async fn next(&mut self) -> Result<FromRelay> {
        loop {
            let length = self.unread.first_chunk().map(|it| u32::from_le_bytes(*it) as usize);
            if length.is_some_and(|it| {
                it > FromRelay::MAX_BYTES || self.unread.len() >= it + size_of::<u32>()
            }) {
                let mut rest = &self.unread[..];
                let message = frame::read(&mut rest)
                    .map_err(|cause| Error::Failed(format!("the relay talks nonsense: {cause}")));
                self.unread = rest.into();
                return message;
            }
            self.fill().await?;
        }
    }

    async fn fill(&mut self) -> Result<()> {
        match self.events.next().await? {
            Some(Event::Output { stream: Stream::Stdout, data, .. }) => self.unread.extend(data),
            Some(Event::Output { data, .. }) => {
                self.complaint.extend(data.iter().take(200 - self.complaint.len()))
            }
            _ => {
                return Err(Error::Failed(format!(
                    "the sandbox's relay has ended: {}",
                    excerpt(&self.complaint, 200)
                )));
            }
        }
        Ok(())
    }
}

async fn pass_on(
    run: Arc<Run>,
    relay: CommandId,
    number: u64,
    mut pieces: mpsc::Receiver<Piece>,
) -> Result<()> {
    while let Some(piece) = pieces.recv().await {
        let order = match piece {
            Piece::Head(call, head) => ToRelay::Head {
                number,
                call: call.map(String::from).unwrap_or_default(),
                head: spell(head).into(),
            },
            Piece::Body { offset, data } => {
                ToRelay::Body { number, offset: offset as u64, data: data.into() }
            }
            Piece::Receipt(receipt) => {
                let _ = receipt.send(());
                continue;
            }
            Piece::End(end) => ToRelay::End { number, is_whole: end == End::Whole },
        };
        tell(&run, relay, &order).await?;
    }
    Ok(())
}

/// One message is one input, which init takes whole. So no cut finds half of one.
async fn tell(run: &Run, relay: CommandId, order: &ToRelay) -> Result<()> {
    let data = frame::encode(order).map_err(|cause| Error::Failed(cause.to_string()))?.into();
    let (no_cut, input) =
        (run.order.read().await, shim::Request::Input { command: relay.0, data, close: false });
    let mut replies = commands::ask(run.running()?.shim(), relay, &input).await?;
    drop(no_cut);
    Ok(replies.next().await.map(drop)?)
}

fn parse(head: &[u8], body: Vec<u8>) -> Result<Request> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    let line =
        parsed.parse(head).ok().and_then(|_| parsed.method.zip(parsed.path?.strip_prefix('/')));
    let (method, target) = line.ok_or_else(|| Error::Invalid("that is no HTTP request".into()))?;
    let headers =
        parsed.headers.iter().map(|it| (it.name.to_ascii_lowercase(), it.value.into())).collect();
    Ok(Request { method: method.into(), target: target.into(), headers, body })
}

fn spell(Head { status, headers }: Head) -> Vec<u8> {
    let headers =
        String::from_iter(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    format!(
        "HTTP/1.1 {status} \r\n{headers}connection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    )
    .into()
}
