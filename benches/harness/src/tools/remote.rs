//! One of a daemon's sandboxes, through the API.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use tonic::{Code, Status, Streaming};
use turnpoint_proto::{
    Client, MAX_CHUNK_BYTES, reason,
    v1::{
        AttachRequest, CommandEvent, DownloadRequest, ExecRequest, SignalRequest, UploadRequest,
        WriteInputRequest, command_event::Event,
    },
};

use super::{Ended, Failure, Job, MAX_OUTPUT_BYTES, Machine};

const JOB_START: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub struct Remote {
    client: Client,
    pub name: String,
    /// How long a call waits for a daemon that has gone to come back.
    patience: Duration,
    requests: Cell<u64>,
}

impl Remote {
    pub fn new(client: Client, name: &str, patience: Duration) -> Self {
        Self { client, name: name.into(), patience, requests: Cell::new(0) }
    }

    /// Makes a call, and again for as long as the daemon is away. Each attempt gets the same request id.
    pub async fn insist<T>(
        &self,
        mut call: impl AsyncFnMut(Client, String) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.requests.update(|count| count + 1);
        let (id, mut away_since) = (format!("play-{}", self.requests.get()), None);
        loop {
            match call(self.client.clone(), id.clone()).await {
                Err(status)
                    if is_away(&status)
                        && away_since.get_or_insert_with(Instant::now).elapsed()
                            < self.patience =>
                {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                answer => return answer,
            }
        }
    }

    /// Follows a command to its end, or a job to its first sign of life.
    async fn exec(
        &self,
        request: ExecRequest,
        input: &[u8],
    ) -> Result<(u64, Option<Ended>), Failure> {
        let request =
            ExecRequest { sandbox: self.name.clone(), open_input: !input.is_empty(), ..request };
        let mut attempt = async |mut client: Client, id: String| {
            let mut events = client
                .exec(ExecRequest { request_id: id.clone(), ..request.clone() })
                .await?
                .into_inner();
            let Some(Event::Started(started)) = next(&mut events).await? else {
                return Err(Status::internal(
                    "the daemon did not say that the command had started",
                ));
            };
            let feeding = self.feed(client.clone(), started.command, input, &id);
            let ended = match request.background {
                false => Some(tokio::try_join!(follow(events), feeding)?.0),
                true => {
                    let first_sign = async {
                        feeding.await?;
                        let mut events = self.attach(client, started.command, 0, true).await?;
                        while let Some(Event::Started(_)) = next(&mut events).await? {}
                        Ok::<_, Status>(None)
                    };
                    tokio::time::timeout(JOB_START, first_sign).await.unwrap_or(Ok(None))?
                }
            };
            Ok((started.command, ended))
        };
        match self.insist(&mut attempt).await {
            // A daemon that died just before it started the command will not take that id again.
            Err(status) if reason(&status) == "NOT_FOUND" => self.insist(&mut attempt).await,
            answer => answer,
        }
        .map_err(failure)
    }

    async fn feed(
        &self,
        mut client: Client,
        command: u64,
        input: &[u8],
        id: &str,
    ) -> Result<(), Status> {
        for (number, data) in (1..).zip(input.chunks(MAX_CHUNK_BYTES)) {
            let request = WriteInputRequest {
                sandbox: self.name.clone(),
                command,
                data: data.into(),
                close: number * MAX_CHUNK_BYTES >= input.len(),
                request_id: format!("{id}-{number}"),
                ..WriteInputRequest::default()
            };
            client.write_input(request).await?;
        }
        Ok(())
    }

    async fn attach(
        &self,
        mut client: Client,
        command: u64,
        offset: u64,
        follow: bool,
    ) -> Result<Streaming<CommandEvent>, Status> {
        let request = AttachRequest { sandbox: self.name.clone(), command, offset, follow };
        Ok(client.attach(request).await?.into_inner())
    }
}

#[async_trait(?Send)]
impl Machine for Remote {
    async fn run(&self, request: ExecRequest, input: &[u8]) -> Result<Ended, Failure> {
        let (_, ended) = self.exec(ExecRequest { background: false, ..request }, input).await?;
        Ok(ended.expect("a command in the foreground is followed to its end"))
    }

    async fn start(&self, request: ExecRequest, input: &[u8]) -> Result<Job, Failure> {
        let (command, _) = self.exec(ExecRequest { background: true, ..request }, input).await?;
        Ok(Job { command, offset: 0 })
    }

    async fn read_job(&self, job: &mut Job) -> Result<(), Failure> {
        let read = self.insist(async |client, _| {
            let mut events = self.attach(client, job.command, job.offset, false).await?;
            while let Some(event) = next(&mut events).await? {
                if let Event::Output(output) = event {
                    job.offset = output.offset + output.data.len() as u64;
                }
            }
            Ok(())
        });
        read.await.map_err(failure)
    }

    async fn signal(&self, job: &Job, signal: i32) -> Result<(), Failure> {
        let sent = self.insist(async |mut client, request_id| {
            let (sandbox, agent) = (self.name.clone(), String::new());
            client
                .signal(SignalRequest { sandbox, agent, command: job.command, signal, request_id })
                .await
        });
        sent.await.map(drop).map_err(failure)
    }

    async fn write(
        &self,
        path: &str,
        content: &[u8],
        mode: Option<u32>,
        archive: bool,
    ) -> Result<(), Failure> {
        let sent = self.insist(async |mut client, request_id| {
            let (sandbox, path, blank) = (self.name.clone(), path.into(), UploadRequest::default);
            let mut messages =
                vec![UploadRequest { sandbox, path, mode, archive, request_id, ..blank() }];
            messages.extend(
                content
                    .chunks(MAX_CHUNK_BYTES)
                    .map(|data| UploadRequest { data: data.into(), ..blank() }),
            );
            messages.push(UploadRequest { last: true, ..blank() });
            client.upload(tokio_stream::iter(messages)).await
        });
        sent.await.map(drop).map_err(file_failure)
    }

    async fn read(&self, path: &str, max_bytes: usize) -> Result<Vec<u8>, Failure> {
        let read = self.insist(async |mut client, _| {
            let request = DownloadRequest {
                sandbox: self.name.clone(),
                path: path.into(),
                ..Default::default()
            };
            let (mut pieces, mut content) =
                (client.download(request).await?.into_inner(), Vec::new());
            while let Some(piece) = pieces.message().await? {
                content.extend(piece.data);
                content.truncate(max_bytes);
            }
            Ok(content)
        });
        read.await.map_err(file_failure)
    }
}

async fn follow(mut events: Streaming<CommandEvent>) -> Result<Ended, Status> {
    let mut output = Vec::new();
    while let Some(event) = next(&mut events).await? {
        let is_full = output.len() > 2 * MAX_OUTPUT_BYTES || matches!(event, Event::Exit(_));
        output.drain(..if is_full { output.len().saturating_sub(MAX_OUTPUT_BYTES) } else { 0 });
        match event {
            Event::Started(_) => {}
            Event::Output(more) => output.extend(more.data),
            Event::Exit(exit) => return Ok(Ended { exit, output }),
        }
    }
    Err(Status::unavailable("the daemon did not say how the command ended"))
}

async fn next(events: &mut Streaming<CommandEvent>) -> Result<Option<Event>, Status> {
    while let Some(message) = events.message().await? {
        if message.event.is_some() {
            return Ok(message.event);
        }
    }
    Ok(None)
}

fn is_away(status: &Status) -> bool {
    turnpoint_proto::is_away(status)
        || reason(status).is_empty() && status.code() == Code::Unavailable
}

fn failure(status: Status) -> Failure {
    match reason(&status) {
        "NOT_FOUND" => Failure::Missing(status.message().into()),
        "INVALID" | "EXISTS" | "REFUSED" | "CORRUPT" => Failure::Tool(status.message().into()),
        _ => Failure::Down(status),
    }
}

fn file_failure(status: Status) -> Failure {
    if reason(&status) == "FAILED" {
        Failure::Tool(status.message().into())
    } else {
        failure(status)
    }
}
