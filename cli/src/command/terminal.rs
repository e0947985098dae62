//! Our own terminal, while it stands in for a command's.

use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
};

use anyhow::{Context, Result};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use turnpoint_proto::v1::{ResizeRequest, TerminalSize};

use super::Command;

/// Passes every key through, Ctrl-C included, until it is dropped.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` when stdin is not a terminal.
    pub fn enter() -> Result<Option<Self>> {
        let stdin = io::stdin();
        if !stdin.is_terminal() {
            return Ok(None);
        }
        let saved = tcgetattr(&stdin).context("cannot read the terminal's settings")?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(&stdin, OptionalActions::Now, &raw).context("cannot set the terminal to raw")?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// The size of our terminal, or the customary one if we have none.
pub fn terminal_size() -> TerminalSize {
    [io::stdout().as_fd(), io::stdin().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter_map(|fd| tcgetwinsize(fd).ok())
        .map(|size| TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
        .find(|size| size.rows > 0 && size.columns > 0)
        .unwrap_or(TerminalSize { rows: 24, columns: 80 })
}

impl Command {
    /// Keeps the command's terminal, which started at `size`, the size of ours.
    pub async fn follow_resizes(&self, mut size: TerminalSize) -> Result<()> {
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            if std::mem::replace(&mut size, terminal_size()) != size {
                let request = ResizeRequest {
                    sandbox: self.sandbox.clone(),
                    agent: self.agent.clone(),
                    command: self.id,
                    size: Some(size),
                };
                // A wrong size is no reason to abandon the command.
                if let Err(status) = self.client.clone().resize(request).await {
                    tracing::debug!(reason = status.message(), "cannot resize the terminal");
                }
            }
            changes.recv().await;
        }
    }
}
