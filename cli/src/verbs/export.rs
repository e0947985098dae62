use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use rustix::fs::Mode;
use serde_json::json;
use turnpoint_proto::v1::ExportRequest;

use super::{Context, TurnName, download};

/// Write a checkpoint to one file, for a backup or to share a repro
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint export box box.turnpoint
  turnpoint export box bug.turnpoint --turn 12 --files-only

The file has all that the sandbox had, any secrets in its files and its memory included.")]
pub struct Export {
    /// The sandbox
    name: String,
    /// The file to write, or - for stdout
    file: PathBuf,
    /// The turn, by number or label [default: the head]
    #[arg(long, value_name = "TURN")]
    turn: Option<TurnName>,
    /// Leave its processes out; needed for a turn whose processes could not be saved
    #[arg(long)]
    files_only: bool,
}

impl Export {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (TurnName { turn, label }, file) = (self.turn.unwrap_or_default(), self.file);
        let to_stdout = file == Path::new("-");
        ensure!(
            !to_stdout || !context.json && !std::io::stdout().is_terminal(),
            "name a file to write"
        );
        let request =
            ExportRequest { sandbox: self.name.clone(), turn, label, files_only: self.files_only };
        let pieces = context.address.exporter().await?.export(request).await?.into_inner();
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        let Some(size_bytes) = download::save(pieces, &file, "exporting").await? else {
            return Ok(());
        };
        let line =
            format!("exported {} to {}: {}", self.name, file.display(), HumanBytes(size_bytes));
        context.print(&json!({"file": file.to_string_lossy(), "size_bytes": size_bytes}), &line)
    }
}
