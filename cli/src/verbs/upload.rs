use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context as _, Result};
use indicatif::HumanBytes;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use turnpoint_proto::v1::UploadRequest;

use super::{Agent, Context, RequestId};
use crate::{command::read_some, progress::Spinner, units};

/// Pass the gate and copy a file into a sandbox, whole or not at all
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint upload box server.js /app/
  turnpoint upload box build.sh /usr/local/bin/build --mode 755
  date | turnpoint upload box - /app/stamp")]
pub struct Upload {
    /// The sandbox
    name: String,
    /// The file to read, or - for stdin
    local: PathBuf,
    /// Its absolute path in the sandbox; after a final '/' it keeps its name
    path: String,
    /// Octal permission bits [default: those of the file it replaces, or 644]
    #[arg(long, value_parser = units::mode)]
    mode: Option<u32>,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
}

impl Upload {
    pub async fn run(self, context: &Context) -> Result<()> {
        let cannot_read = || format!("cannot read {}", self.local.display());
        let is_stdin = self.local == Path::new("-");
        let source = match is_stdin {
            true => io::stdin().as_fd().try_clone_to_owned(),
            false => File::open(&self.local).map(OwnedFd::from),
        };
        let source = source.with_context(cannot_read)?;
        let mut path = self.path;
        if path.ends_with('/') {
            let name = self.local.file_name().and_then(|name| name.to_str()).filter(|_| !is_stdin);
            path += name.context("give the file's whole path in the sandbox")?;
        }
        let first = UploadRequest {
            sandbox: self.name,
            agent: self.agent.id(),
            path: path.clone(),
            mode: self.mode,
            request_id: self.request.id(),
            ..UploadRequest::default()
        };

        let size_bytes = stream(context, first, source, || Ok(()), &cannot_read()).await?;
        let line = format!("uploaded {} to {path}", HumanBytes(size_bytes));
        context.print(&json!({"path": path, "size_bytes": size_bytes}), &line)
    }
}

/// Uploads all of `source`. At its end `confirm` says whether that was the whole.
pub async fn stream(
    context: &Context,
    first: UploadRequest,
    source: OwnedFd,
    confirm: impl FnOnce() -> io::Result<()> + Send + 'static,
    cannot_read: &str,
) -> Result<u64> {
    let mut client = context.connect().await?;
    let (sender, receiver) = mpsc::channel(2);
    let sent = Arc::new(AtomicU64::new(0));
    let reader = tokio::task::spawn_blocking({
        let (sender, sent) = (sender.clone(), sent.clone());
        move || send(&source, first, &sender, &sent, confirm)
    });
    // The stream stays open until we have the reader's result, so that a failed read is
    // reported as that, and not as the daemon's complaint about a short upload.
    let read = async move {
        reader.await??;
        drop(sender);
        io::Result::Ok(())
    };
    let upload = async {
        tokio::select! {
            Err(error) = read => Err(error).context(cannot_read.to_owned()),
            done = client.upload(ReceiverStream::new(receiver)) => Ok(done?.into_inner()),
        }
    };
    let progress = async || Some(format!("uploading: {}", HumanBytes(sent.load(Relaxed))));
    Ok(Spinner::new().during(upload, progress).await?.size_bytes)
}

fn send(
    source: &OwnedFd,
    mut message: UploadRequest,
    sender: &mpsc::Sender<UploadRequest>,
    sent: &AtomicU64,
    confirm: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    while let data = read_some(source)?
        && !data.is_empty()
    {
        sent.fetch_add(data.len() as u64, Relaxed);
        if sender.blocking_send(UploadRequest { data, ..std::mem::take(&mut message) }).is_err() {
            return Ok(());
        }
    }
    confirm()?;
    let _ = sender.blocking_send(UploadRequest { last: true, ..message });
    Ok(())
}
