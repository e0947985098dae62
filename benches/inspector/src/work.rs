//! The two pieces of work that the probes are measured on, and that neighbours are busy with.

use std::path::Path;

use anyhow::Result;

use crate::{Options, archives, sandbox::Sandbox};

const SOURCES: &str = "sources.tar";
const FILES: &str = "files.tar";

/// Readies a `/tmp` that has the archives.
pub const PREPARE: &str = "cd /tmp; tar xf sources.tar";

#[derive(Clone, Copy)]
pub enum Work {
    Compile,
    Unpack,
}

impl Work {
    pub const ALL: [Self; 2] = [Self::Unpack, Self::Compile];

    pub fn name(self) -> &'static str {
        match self {
            Self::Compile => "compile",
            Self::Unpack => "unpack",
        }
    }

    /// Does it once, in a new folder of that name under `/tmp`.
    pub fn script(self, folder: &str) -> String {
        let work = match self {
            Self::Compile => "for source in ../src/*.c; do gcc -O2 -c $source; done; gcc *.o",
            Self::Unpack => "tar xf ../files.tar",
        };
        format!("cd /tmp; mkdir {folder}; cd {folder}; {work}")
    }
}

/// Writes the archives into a folder of the host.
pub fn generate(options: &Options, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    archives::sources(&folder.join(SOURCES), options.sources)?;
    archives::files(&folder.join(FILES), options.archive_files)
}

/// Copies them from there into a sandbox, and saves that.
pub fn install(folder: &Path, sandbox: &Sandbox) -> Result<()> {
    for name in [SOURCES, FILES] {
        sandbox.upload(&folder.join(name), &format!("/tmp/{name}"))?;
    }
    sandbox.sh(PREPARE)?;
    sandbox.turn().map(drop)
}
