use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use turnpoint_proto::v1::ImportRequest;

use super::{
    Agent, Context,
    restore::{StateOut, files_only_note, restored_json, warn_if_inexact},
};
use crate::{command::read_some, output, progress::spin, view};

/// Start a sandbox from a file that `export` wrote; only the operator may
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint import box box.turnpoint --connected
  turnpoint import repro bug.turnpoint --files-only

Its processes are restored with root's powers, so use --files-only for a file that you do not trust.")]
pub struct Import {
    /// The new sandbox's name
    name: String,
    /// The file to read, or - for stdin
    file: PathBuf,
    /// Start with the files alone
    #[arg(long)]
    files_only: bool,
    /// Give it the outbound network, the mounts and the host's ports that the file asks for
    #[arg(long)]
    connected: bool,
    #[command(flatten)]
    state: StateOut,
    #[command(flatten)]
    agent: Agent,
}

impl Import {
    pub async fn run(self, context: &Context) -> Result<()> {
        self.state.check()?;
        let Self { name, file, files_only, connected, .. } = self;
        let cannot_read = || format!("cannot read {}", file.display());
        let source = match file == Path::new("-") {
            true => io::stdin().as_fd().try_clone_to_owned(),
            false => File::open(&file).map(OwnedFd::from),
        };
        let (source, mut exporter) =
            (source.with_context(cannot_read)?, context.address.exporter().await?);
        let first = ImportRequest {
            name: name.clone(),
            agent: self.agent.id(),
            files_only,
            connected,
            data: Vec::new(),
        };
        let (sender, receiver) = mpsc::channel(2);
        // The stream stays open after a failed read, so that the daemon's complaint does not come first.
        let reader = tokio::task::spawn_blocking(move || {
            let mut next = first;
            while sender.blocking_send(next).is_ok() {
                next = match read_some(&source) {
                    Ok(data) if data.is_empty() => break,
                    Ok(data) => ImportRequest { data, ..Default::default() },
                    Err(error) => return Some((error, sender)),
                };
            }
            None
        });
        let import = async {
            tokio::select! {
                Ok(Some((error, _))) = reader => Err(error).with_context(cannot_read),
                done = exporter.import(ReceiverStream::new(receiver)) => Ok(done?.into_inner()),
            }
        };
        let imported = spin(&format!("importing {name}"), import).await?;
        self.state.save(&mut context.connect().await?, &imported, self.agent.id()).await?;
        warn_if_inexact(&imported);
        if context.json {
            return output::json(&restored_json(&imported));
        }
        let ports = imported.sandbox.as_ref().map(view::ports_note).unwrap_or_default();
        output::line(&format!("imported {name}{}{ports}", files_only_note(&imported)))
    }
}
