//! A checkpoint as one file.
//!
//! ```text
//! "turnpoint checkpoint 1\n"
//! a zstd frame with a checksum, of:
//!     the header's length in 32 bits, little-endian, and the header in JSON
//!     each blob, and then each file of the process image, as the header lists them
//!     a stream of all its files
//! ```

use std::io::{self, BufRead, BufReader, Read, Write};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use turnpoint_filesystem::stream::Source;
use turnpoint_model::{Digest, MANIFEST_FORMAT, Manifest, Name, SandboxId, Spec, Traits};

use crate::{Checked, Context, Error, Result, Store, random};

const MARK: &str = "turnpoint checkpoint ";
const FORMAT: &str = "1\n";
const MAX_HEADER_BYTES: u32 = 64 << 20;
/// Of all together. Well above agents' states, and the fingerprint of any tree that the oracle takes.
const MAX_BLOB_BYTES: u64 = 4 << 30;

#[derive(Clone, Serialize, Deserialize)]
pub struct Export {
    pub sandbox: Name,
    pub spec: Spec,
    pub manifest: Manifest,
    pub saved_on: Traits,
}

#[derive(Serialize, Deserialize)]
struct Header {
    export: Export,
    /// Their sizes.
    blobs: Vec<u64>,
    /// Its packs and its recipe, with their sizes.
    image: Vec<(Option<Digest>, u64)>,
}

/// A file that has been read up to the end of its header.
pub struct Import {
    header: Header,
    rest: Box<dyn BufRead + Send>,
}

impl Store {
    pub fn export(&self, sandbox: SandboxId, export: Export, mut out: impl Write) -> Result<()> {
        let (state, action) = (export.manifest.state.clone(), "write the export");
        self.check(sandbox, &export.manifest, &mut Checked::default())?;
        let blobs = export
            .manifest
            .blobs()
            .map(|it| self.blobs(sandbox).get(it))
            .collect::<Result<Vec<_>>>()?;
        let (mut files, mut image) = (Vec::new(), Vec::new());
        if let Some(saved) = state.image {
            for pack in self.packs(saved)?.into_iter().map(Some).chain([None]) {
                let file = files.push_mut(self.open_part_of(saved.id, pack)?);
                image.push((pack, file.metadata().context(action)?.len()));
            }
        }
        let header =
            Header { export, blobs: blobs.iter().map(|it| it.len() as u64).collect(), image };
        let begin = || {
            let header = serde_json::to_vec(&header)?;
            write!(out, "{MARK}{FORMAT}")?;
            let mut frame = zstd::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
            frame.include_checksum(true)?;
            frame.write_all(&(header.len() as u32).to_le_bytes())?;
            [header].iter().chain(&blobs).try_for_each(|it| frame.write_all(it))?;
            files.iter().try_for_each(|mut it| io::copy(&mut it, &mut frame).map(drop))?;
            io::Result::Ok(frame)
        };
        let mut frame = begin().context(action)?;
        self.send_files(Source::Nothing, state.snapshot, &mut frame)?;
        frame.finish().and_then(|mut out| out.flush()).context(action)
    }

    /// Returns its manifest, which names new parts. A failure leaves nothing but the sandbox's blobs.
    pub fn import(&self, sandbox: SandboxId, import: Import, files_only: bool) -> Result<Manifest> {
        let Import {
            header: Header { export: Export { mut manifest, .. }, blobs, image },
            mut rest,
        } = import;
        if files_only {
            manifest.state.leave_out_processes();
        }
        manifest.state.snapshot = random().into();
        manifest.state.image.iter_mut().for_each(|it| it.id = random().into());
        let mut read = || {
            self.blobs(sandbox).create()?;
            for &bytes in &blobs {
                let mut blob = Vec::new();
                (&mut rest).take(bytes).read_to_end(&mut blob).map_err(damaged)?;
                self.blobs(sandbox).put(&blob)?;
            }
            match manifest.state.image {
                Some(saved) => self.receive_image((saved, None), &image, |_| &mut rest)?,
                None => image
                    .iter()
                    .try_for_each(|it| {
                        io::copy(&mut (&mut rest).take(it.1), &mut io::sink()).map(drop)
                    })
                    .map_err(damaged)?,
            }
            // It would take the end of the file for an empty tree.
            rest.fill_buf().map_err(damaged)?.first().ok_or_else(|| damaged("it is cut short"))?;
            self.receive_files(None, manifest.state.snapshot, &mut rest)?;
            self.check(sandbox, &manifest, &mut Checked::default())
        };
        match read() {
            Ok(()) => Ok(manifest),
            Err(error) => {
                self.remove(&manifest.state.parts())?;
                let is_the_hosts =
                    error.cause().and_then(io::Error::raw_os_error).is_some_and(|it| {
                        [Errno::IO, Errno::ROFS, Errno::NOMEM, Errno::MFILE]
                            .contains(&Errno::from_raw_os_error(it))
                    });
                Err(if is_the_hosts || error.is_no_space() || matches!(error, Error::Newer(_)) {
                    error
                } else {
                    damaged(error)
                })
            }
        }
    }
}

impl Import {
    pub fn begin(mut input: impl Read + Send + 'static) -> Result<Self> {
        let mut mark = [0; MARK.len() + FORMAT.len()];
        match input.read_exact(&mut mark).ok().and_then(|()| mark.strip_prefix(MARK.as_bytes())) {
            Some(format) if format == FORMAT.as_bytes() => {}
            Some(_) => return Err(newer()),
            None => {
                return Err(Error::Corrupt(
                    "the file is not one that `turnpoint export` wrote".into(),
                ));
            }
        }
        let mut rest =
            BufReader::with_capacity(1 << 20, zstd::Decoder::new(input).map_err(damaged)?);
        let mut length = [0; 4];
        rest.read_exact(&mut length).map_err(damaged)?;
        let header = (&mut rest).take(u32::from_le_bytes(length).min(MAX_HEADER_BYTES).into());
        let header: Header = serde_json::from_reader(header).map_err(damaged)?;
        if header.blobs.iter().fold(0u64, |sum, it| sum.saturating_add(*it)) > MAX_BLOB_BYTES {
            return Err(damaged("its records take more than 4 GiB"));
        }
        (header.export.manifest.format <= MANIFEST_FORMAT)
            .then(|| Self { header, rest: Box::new(rest) })
            .ok_or_else(newer)
    }

    pub fn export(&self) -> &Export {
        &self.header.export
    }
}

fn newer() -> Error {
    Error::Newer("the file is from a newer Turnpoint; upgrade to import it".into())
}

fn damaged(cause: impl ToString) -> Error {
    let (start, cause) = ("the file is damaged: ", cause.to_string());
    Error::Corrupt(format!(
        "{start}{}",
        turnpoint_model::excerpt(cause.trim_start_matches(start).as_bytes(), 500)
    ))
}
