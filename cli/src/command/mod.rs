//! This end of a command that runs in a sandbox: its output, input, terminal and signals.

mod input;
mod relay;
mod terminal;

use std::time::Duration;

use anyhow::{Context, Result};
pub use input::{has_input, read_some};
use nix::sys::signal::Signal;
pub use relay::Relay;
pub use terminal::{RawMode, terminal_size};
use turnpoint_proto::{Client, v1::SignalRequest};

use crate::signals::{Interrupted, Interrupts};

/// How long a signal may take to reach the command before another one makes us give up on it.
const PATIENCE: Duration = Duration::from_secs(2);

/// A command that has started.
pub struct Command {
    pub client: Client,
    pub sandbox: String,
    pub agent: String,
    pub id: u64,
}

impl Command {
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let request = SignalRequest {
            sandbox: self.sandbox.clone(),
            agent: self.agent.clone(),
            command: self.id,
            signal: signal as i32,
            request_id: String::new(),
        };
        let sent = self.client.clone().signal(request).await;
        sent.map(drop).with_context(|| format!("cannot pass {signal} to command {}", self.id))
    }

    /// Passes our signals on, starting with `first`. Returns only when one cannot be passed.
    pub async fn forward_signals(
        &self,
        mut first: Option<Signal>,
        interrupts: &mut Interrupts,
    ) -> anyhow::Error {
        loop {
            let signal = match first.take() {
                Some(signal) => signal,
                None => interrupts.next().await,
            };
            let insisted = async {
                tokio::time::sleep(PATIENCE).await;
                interrupts.next().await
            };
            tokio::select! {
                sent = self.signal(signal) => if let Err(error) = sent {
                    return error;
                },
                again = insisted => {
                    let left = format!("command {} may still be running", self.id);
                    return anyhow::Error::new(Interrupted(again)).context(left);
                }
            }
        }
    }
}
