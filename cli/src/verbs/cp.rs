use std::{
    io::{self, BufWriter},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use indicatif::HumanBytes;
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::unix::pipe::Sender, task::spawn_blocking};
use turnpoint_archive::{Landing, pack, top_name, unpack};
use turnpoint_proto::v1::{DownloadRequest, UploadRequest};

use super::{Agent, Context, upload};
use crate::progress::spin;

/// Pass the gate and copy a file or folder into or out of a sandbox, as `cp -r` would
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint cp src box:/app
  turnpoint cp src/. box:/app
  turnpoint cp box:/app/dist .

If /app is a folder, the first makes /app/src, and the second puts what is in src into /app.
Start a local path with ./ if it has a colon.")]
pub struct Cp {
    /// A local path, or SANDBOX:PATH
    from: PathBuf,
    /// The other of the two
    to: PathBuf,
    #[command(flatten)]
    agent: Agent,
}

impl Cp {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (agent, archive) = (self.agent.id(), true);
        ensure!(
            ![&self.from, &self.to].contains(&&"-".into()),
            "for a stream, use `upload` or `download`"
        );
        let size_bytes = match (in_sandbox(&self.from), in_sandbox(&self.to)) {
            (None, Some((sandbox, path))) => {
                let first = UploadRequest { sandbox, agent, path, archive, ..Default::default() };
                copy_in(context, self.from.clone(), first).await?
            }
            (Some((sandbox, path)), None) => {
                let request = DownloadRequest { sandbox, agent, path, archive };
                spin("copying", copy_out(context, request, self.to.clone())).await?
            }
            _ => bail!("one of the two paths, and only one, must be SANDBOX:PATH"),
        };
        let (from, to) = (self.from.to_string_lossy(), self.to.to_string_lossy());
        let line = format!("copied {from} to {to} ({})", HumanBytes(size_bytes));
        context.print(&json!({"from": from, "to": to, "archive_bytes": size_bytes}), &line)
    }
}

fn in_sandbox(text: &Path) -> Option<(String, String)> {
    let (name, path) = text.to_str()?.split_once(':').filter(|(name, _)| !name.contains('/'))?;
    Some((name.into(), path.into()))
}

async fn copy_in(context: &Context, from: PathBuf, first: UploadRequest) -> Result<u64> {
    let cannot_read = format!("cannot read {}", from.display());
    from.metadata().with_context(|| cannot_read.clone())?;
    let (reader, writer) = io::pipe()?;
    let packing =
        std::thread::spawn(move || pack(&from, BufWriter::with_capacity(64 << 10, writer)));
    let packed = || packing.join().map_err(|_| io::Error::other("a panic"))?;
    upload::stream(context, first, reader.into(), packed, &cannot_read).await
}

async fn copy_out(context: &Context, request: DownloadRequest, to: PathBuf) -> Result<u64> {
    let (top, cannot_write) =
        (top_name(request.path.as_ref()).to_owned(), format!("cannot write {}", to.display()));
    let mut pieces = context.connect().await?.download(request).await?.into_inner();
    // Nothing is made here until the sandbox has something to send.
    let mut next = pieces.message().await?;
    let (reader, writer) = io::pipe()?;
    let unpacking = spawn_blocking(move || {
        unpack(reader, &Landing { path: &to, top: Some(&top), owner: None })
    });
    let (mut writer, mut size_bytes) = (Sender::from_owned_fd(OwnedFd::from(writer))?, 0);
    let received = async move {
        while let Some(piece) = next
            && writer.write_all(&piece.data).await.is_ok()
        {
            size_bytes += piece.data.len() as u64;
            next = pieces.message().await?;
        }
        anyhow::Ok(size_bytes)
    };
    let (received, unpacked) = (received.await, unpacking.await?);
    received.and_then(|size_bytes| unpacked.context(cannot_write).map(|()| size_bytes))
}
