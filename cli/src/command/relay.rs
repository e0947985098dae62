//! Passes a command's output and exit code on as our own, or gathers them for `--json`.

use std::{io, process::ExitCode};

use anyhow::Result;
use serde_json::json;
use tonic::Streaming;
use turnpoint_proto::{
    is_disconnect,
    v1::{CommandEvent, Exit, Output, Stream, command_event::Event},
};

use crate::{output, view};

/// The most of each stream that `--json` holds.
const MAX_GATHERED_BYTES: usize = 64 << 20;

pub struct Relay {
    sandbox: String,
    command: u64,
    /// Where the next output should start.
    offset: u64,
    dropped_bytes: u64,
    /// Stdout and stderr so far, with `--json`.
    gathered: Option<[Vec<u8>; 2]>,
}

impl Relay {
    pub fn new(sandbox: &str, command: u64, offset: u64, json: bool) -> Self {
        let gathered = json.then(Default::default);
        Self { sandbox: sandbox.to_owned(), command, offset, dropped_bytes: 0, gathered }
    }

    /// Relays until the command exits or the stream ends.
    pub async fn run(&mut self, events: &mut Streaming<CommandEvent>) -> Result<Option<Exit>> {
        self.follow(events)
            .await
            .map_err(|error| error.downcast().map_or_else(|it| it, |it| self.explain(it)))
    }

    /// The same, for a caller that rejoins it by itself.
    pub async fn follow(&mut self, events: &mut Streaming<CommandEvent>) -> Result<Option<Exit>> {
        loop {
            match events.message().await? {
                Some(CommandEvent { event: Some(Event::Output(data)) }) => self.pass(data).await?,
                Some(CommandEvent { event: Some(Event::Exit(exit)) }) => return Ok(Some(exit)),
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    fn explain(&self, status: tonic::Status) -> anyhow::Error {
        if !is_disconnect(&status) {
            return status.into();
        }
        let Self { sandbox, command, offset, .. } = self;
        anyhow::anyhow!(
            "lost the connection to the daemon; once it is back, rejoin the command with \
             `turnpoint attach {sandbox} {command} --follow --offset {offset}`"
        )
    }

    async fn pass(&mut self, piece: Output) -> Result<()> {
        let skipped = piece.offset.saturating_sub(self.offset);
        self.dropped_bytes += skipped;
        self.offset = piece.offset + piece.data.len() as u64;
        let is_stderr = piece.stream() == Stream::Stderr;

        if let Some(gathered) = &mut self.gathered {
            let gathered = &mut gathered[usize::from(is_stderr)];
            let kept = piece.data.len().min(MAX_GATHERED_BYTES - gathered.len());
            gathered.extend(&piece.data[..kept]);
            self.dropped_bytes += (piece.data.len() - kept) as u64;
            return Ok(());
        }
        if skipped > 0 {
            output::note(&format!("skipped {} of old output", output::count(skipped, "byte")));
        }
        // On another thread, so that a reader that stalls does not hold up signals and input.
        let write = move || match is_stderr {
            true => output::write(io::stderr(), &piece.data),
            false => output::write(io::stdout(), &piece.data),
        };
        tokio::task::spawn_blocking(write).await?
    }

    /// Our exit code: the command's, or 0 if it still runs.
    pub fn finish(self, exit: Option<Exit>) -> Result<ExitCode> {
        if let Some([stdout, stderr]) = &self.gathered {
            output::json(&json!({
                "command": self.command,
                "exit": exit.as_ref().map(view::exit_json),
                "stdout": String::from_utf8_lossy(stdout),
                "stderr": String::from_utf8_lossy(stderr),
                "next_offset": self.offset,
                "dropped_bytes": self.dropped_bytes,
            }))?;
        } else if exit.is_some_and(|exit| exit.timed_out) {
            output::note("the command timed out and was killed");
        }
        Ok(exit.map_or(0, |exit| exit.code.try_into().unwrap_or(u8::MAX)).into())
    }
}
