//! Feeds our stdin to a command.

use std::{
    io::{self, IsTerminal},
    os::{fd::AsFd, unix::fs::MetadataExt},
};

use anyhow::{Context, Result};
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    fs::FileType,
    io::Errno,
};
use turnpoint_proto::{MAX_CHUNK_BYTES, v1::WriteInputRequest};

use super::Command;

/// Whether stdin is worth reading. `/dev/null` is not; nor is a terminal while we are in its
/// background, where a read would stop this process.
pub fn has_input() -> bool {
    let stdin = io::stdin();
    if stdin.is_terminal() {
        let foreground = rustix::termios::tcgetpgrp(&stdin).ok();
        return foreground.is_none_or(|group| group == rustix::process::getpgrp());
    }
    let Ok(stat) = rustix::fs::fstat(&stdin) else { return false };
    FileType::from_raw_mode(stat.st_mode) != FileType::CharacterDevice
        || !std::fs::metadata("/dev/null").is_ok_and(|null| null.rdev() == stat.st_rdev)
}

/// Blocks until there is input, and returns up to one message's worth; none at the end.
pub fn read_some(from: impl AsFd) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(MAX_CHUNK_BYTES);
    loop {
        match rustix::io::read(&from, spare_capacity(&mut data)) {
            Ok(_) => return Ok(data),
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&from, PollFlags::IN)], None),
            Err(error) => return Err(error.into()),
        }
    }
}

impl Command {
    /// Sends stdin until it ends or the command takes no more. Each piece gets an id made from
    /// `request_id`, so that a repeated `exec` cannot feed the same command twice.
    pub async fn feed(&self, request_id: &str) -> Result<()> {
        for piece in 0_u64.. {
            let data = match tokio::task::spawn_blocking(|| read_some(io::stdin())).await? {
                // `nohup` leaves stdin open for writing only.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::BADF) => Vec::new(),
                read => read.context("cannot read stdin")?,
            };
            let close = data.is_empty();
            let request = WriteInputRequest {
                sandbox: self.sandbox.clone(),
                agent: self.agent.clone(),
                command: self.id,
                data,
                close,
                request_id: match request_id {
                    "" => String::new(),
                    id => format!("{id}.input.{piece}"),
                },
            };
            let written = self.client.clone().write_input(request).await;
            let written = written.with_context(|| format!("cannot feed command {}", self.id))?;
            if close || !written.get_ref().accepted {
                break;
            }
        }
        Ok(())
    }
}
