//! One of containerd's processes: a command in the sandbox, joined to containerd's pipes.

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, ensure};
use containerd_shim::{protos::protobuf::well_known_types::timestamp::Timestamp, util::timestamp};
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::unix::pipe,
    sync::{Mutex, watch},
};
use tonic::{Status, Streaming};
use turnpoint_proto::v1::{self, command_event::Event};

use crate::{
    bundle::Program,
    daemon::{Daemon, new_id},
};

pub const KILLED: u32 = 137;

type Sink = Box<dyn AsyncWrite + Send + Unpin>;

pub struct Process {
    pub program: Program,
    /// Of its input, output and errors.
    pub paths: [String; 3],
    pub is_started: AtomicBool,
    /// Its number in the sandbox, once it has one.
    pub command: AtomicU64,
    pub exit: watch::Sender<Option<(u32, Timestamp)>>,
    size: watch::Sender<v1::TerminalSize>,
    outputs: Mutex<Vec<Sink>>,
    input: Mutex<Option<pipe::Receiver>>,
    /// Its input stays open until containerd closes it, whoever else lets go.
    writer: Mutex<Option<pipe::Sender>>,
}

impl Process {
    pub fn new(program: Program, paths: [String; 3]) -> Result<Arc<Self>> {
        let [input, outputs @ ..] = &paths;
        let input = Some(input).filter(|it| !it.is_empty());
        let reader = input.map(|it| pipe::OpenOptions::new().open_receiver(it)).transpose()?;
        let writer = input.map(|it| pipe::OpenOptions::new().open_sender(it)).transpose()?;
        Ok(Arc::new(Self {
            program,
            outputs: Mutex::new(outputs.iter().map(|it| sink(it)).collect::<Result<_>>()?),
            paths,
            is_started: false.into(),
            command: 0.into(),
            exit: watch::Sender::new(None),
            size: watch::Sender::new(v1::TerminalSize { rows: 24, columns: 80 }),
            input: reader.into(),
            writer: writer.into(),
        }))
    }

    /// The container's own variables come from its berth, and so are in no journal.
    pub fn request(&self, daemon: &Daemon, container: &Program) -> v1::ExecRequest {
        let ((sandbox, agent), given) = (daemon.who(), container.environment());
        let added =
            self.program.environment().into_iter().filter(|(name, it)| given.get(name) != Some(it));
        v1::ExecRequest {
            sandbox,
            agent,
            argv: self.program.args.clone(),
            directory: self.program.cwd.clone(),
            environment: added.collect(),
            user: self.program.user(),
            terminal: self.program.terminal.then(|| *self.size.borrow()),
            open_input: !self.paths[0].is_empty(),
            request_id: new_id(),
            ..Default::default()
        }
    }

    /// Returns the rest of its events.
    pub async fn launch(
        &self,
        daemon: &Daemon,
        request: v1::ExecRequest,
    ) -> Result<Streaming<v1::CommandEvent>, Status> {
        let mut events = call!(daemon, exec, request)?;
        self.begin(&mut events).await.map(|()| events)
    }

    pub async fn begin(&self, events: &mut Streaming<v1::CommandEvent>) -> Result<(), Status> {
        let Some(Event::Started(started)) = events.message().await?.and_then(|it| it.event) else {
            return Err(Status::internal("the daemon did not say that the command had started"));
        };
        self.command.store(started.command, Relaxed);
        Ok(())
    }

    pub async fn rejoin(
        &self,
        daemon: &Daemon,
        offset: u64,
    ) -> Result<Streaming<v1::CommandEvent>, Status> {
        let command = self.command.load(Relaxed);
        daemon
            .client
            .clone()
            .attach(v1::AttachRequest {
                sandbox: daemon.name.clone(),
                command,
                offset,
                follow: true,
            })
            .await
            .map(|it| it.into_inner())
    }

    /// Returns its exit code.
    pub async fn relay(
        &self,
        mut events: Streaming<v1::CommandEvent>,
        offset: &mut u64,
    ) -> Result<u32, Status> {
        while let Some(event) = events.message().await? {
            match event.event {
                Some(Event::Output(output)) => {
                    if let Some(sink) = self
                        .outputs
                        .lock()
                        .await
                        .get_mut(usize::from(output.stream() == v1::Stream::Stderr))
                    {
                        // A log that cannot be written must not stop the container.
                        let _ = (sink.write_all(&output.data).await, sink.flush().await);
                    }
                    *offset = output.offset + output.data.len() as u64;
                }
                Some(Event::Exit(exit)) => return Ok(exit.code as u32),
                _ => {}
            }
        }
        Err(Status::internal("the daemon did not say how the command ended"))
    }

    /// Passes on its input and its terminal's size, for as long as it is polled.
    pub async fn feed<T>(&self, daemon: &Daemon) -> T {
        let typing = async {
            let Some(mut input) = self.input.lock().await.take() else { return };
            let mut data = vec![0; 64 << 10];
            loop {
                let (count, (sandbox, agent)) =
                    (input.read(&mut data).await.unwrap_or(0), daemon.who());
                let (command, data, close) =
                    (self.command.load(Relaxed), data[..count].into(), count == 0);
                let _ = call!(
                    daemon,
                    write_input,
                    v1::WriteInputRequest {
                        sandbox,
                        agent,
                        command,
                        data,
                        close,
                        request_id: new_id()
                    }
                );
                if close {
                    return;
                }
            }
        };
        let sizing = async {
            let mut sizes = self.size.subscribe();
            sizes.mark_changed();
            while self.program.terminal && sizes.changed().await.is_ok() {
                let ((sandbox, agent), size) = (daemon.who(), Some(*sizes.borrow()));
                let _ = call!(
                    daemon,
                    resize,
                    v1::ResizeRequest { sandbox, agent, command: self.command.load(Relaxed), size }
                );
            }
        };
        tokio::join!(typing, sizing);
        std::future::pending().await
    }

    pub fn resize(&self, rows: u32, columns: u32) {
        self.size.send_replace(v1::TerminalSize { rows, columns });
    }

    pub async fn close_input(&self) {
        self.writer.lock().await.take();
    }

    pub async fn signal(&self, daemon: &Daemon, signal: u32) -> Result<(), Status> {
        let ((sandbox, agent), command) = (daemon.who(), self.command.load(Relaxed));
        call!(
            daemon,
            signal,
            v1::SignalRequest {
                sandbox,
                agent,
                command,
                signal: signal as i32,
                request_id: new_id()
            }
        )
        .map(drop)
    }

    pub async fn end(&self, code: u32) {
        self.outputs.lock().await.clear();
        self.exit.send_replace(Some((code, timestamp().unwrap_or_default())));
    }

    pub async fn ended(&self) -> (u32, Timestamp) {
        let ended = self.exit.subscribe().wait_for(Option::is_some).await.map(|it| it.clone());
        ended.ok().flatten().unwrap_or_default()
    }
}

fn sink(path: &str) -> Result<Sink> {
    if path.is_empty() {
        return Ok(Box::new(tokio::io::sink()));
    }
    if let Some(file) = path.strip_prefix("file://") {
        return Ok(Box::new(tokio::fs::File::from(
            File::options().append(true).create(true).mode(0o640).open(file)?,
        )));
    }
    ensure!(
        path.starts_with('/'),
        "a sandbox's output goes to a pipe or a file, and not to {path}"
    );
    // As a reader too, so that the pipe keeps what is written while containerd restarts.
    Ok(Box::new(
        pipe::OpenOptions::new()
            .read_write(true)
            .open_sender(path)
            .with_context(|| format!("cannot open {path}"))?,
    ))
}
