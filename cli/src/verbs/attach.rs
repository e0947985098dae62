use std::process::ExitCode;

use anyhow::{Result, ensure};
use turnpoint_proto::v1::AttachRequest;

use super::Context;
use crate::command::Relay;

/// Read a job's output, or rejoin a command
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint attach box 4
  turnpoint attach box 4 --follow --offset 1024

Exits with the command's code if it has ended, 0 if it still runs, and 125 if turnpoint itself
failed. Ctrl-C leaves the command running.")]
pub struct Attach {
    /// The sandbox
    name: String,
    /// The number that `exec --detach` or `jobs` printed
    job: u64,
    /// Keep reading until the command ends
    #[arg(short, long)]
    follow: bool,
    /// Start this many bytes in, counting stdout and stderr together
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    offset: u64,
}

impl Attach {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        let Self { name, job, follow, offset } = self;
        let mut relay = Relay::new(&name, job, offset, context.json);
        let request = AttachRequest { sandbox: name, command: job, offset, follow };
        let mut events = context.connect().await?.attach(request).await?.into_inner();
        let exit = relay.run(&mut events).await?;
        ensure!(exit.is_some() || !follow, "the daemon did not say how the command ended");
        relay.finish(exit)
    }
}
