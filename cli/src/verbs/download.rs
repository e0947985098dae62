use std::{
    cell::Cell,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use indicatif::HumanBytes;
use serde_json::json;
use tonic::Streaming;
use turnpoint_proto::v1::{DownloadRequest, DownloadResponse};

use super::{Agent, Context};
use crate::{local_file::LocalFile, output, progress::Spinner, signals::Interrupts};

/// Pass the gate and copy a file out of a sandbox, whole or not at all
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint download box /app/report.pdf .
  turnpoint download box /etc/os-release")]
pub struct Download {
    /// The sandbox
    name: String,
    /// The file's absolute path in the sandbox
    path: String,
    /// The file to write, a directory to put it in, or - for stdout
    #[arg(default_value = "-")]
    local: PathBuf,
    #[command(flatten)]
    agent: Agent,
}

impl Download {
    pub async fn run(self, context: &Context) -> Result<()> {
        let Self { name, path, mut local, agent } = self;
        let to_stdout = local == Path::new("-");
        ensure!(!(to_stdout && context.json), "with --json, name a local file to write");
        if !to_stdout && local.is_dir() {
            local.push(Path::new(&path).file_name().context("give the path of a file")?);
        }
        let mut client = context.connect().await?;
        let request = DownloadRequest {
            sandbox: name,
            agent: agent.id(),
            path: path.clone(),
            archive: false,
        };
        let pieces = client.download(request).await?.into_inner();
        let Some(size_bytes) = save(pieces, &local, "downloading").await? else { return Ok(()) };
        let line = format!("downloaded {} to {}", HumanBytes(size_bytes), local.display());
        context.print(&json!({"path": path, "size_bytes": size_bytes}), &line)
    }
}

/// Writes a file, whole or not at all, and returns its size; or else, for `-`, stdout.
pub async fn save(
    mut pieces: Streaming<DownloadResponse>,
    local: &Path,
    doing: &str,
) -> Result<Option<u64>> {
    if local == Path::new("-") {
        while let Some(piece) = pieces.message().await? {
            output::write(io::stdout(), &piece.data)?;
        }
        return Ok(None);
    }

    // Caught so that Ctrl-C removes the draft.
    let mut interrupts = Interrupts::catch()?;
    let mut file = LocalFile::create(local)?;
    let size_bytes = Cell::new(0);
    let copy = async {
        while let Some(piece) = pieces.message().await? {
            file.write(&piece.data)?;
            size_bytes.update(|size| size + piece.data.len() as u64);
        }
        file.finish()
    };
    let progress = async || Some(format!("{doing}: {}", HumanBytes(size_bytes.get())));
    Spinner::new().during(interrupts.unless(copy), progress).await??;
    Ok(Some(size_bytes.get()))
}
