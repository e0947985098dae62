//! Bytes that are named by their digest.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    sync::Arc,
};

use serde::Deserialize;
use sha2::Digest;
use turnpoint_model::excerpt;

use crate::{Error, Result, documents::MAX_DOCUMENT_BYTES};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Sha256([u8; 32]);

/// A file, or a part of an archive.
#[derive(Clone)]
pub struct Blob {
    pub file: Arc<File>,
    pub start: u64,
    pub length: u64,
}

pub struct Hashing<R>(R, sha2::Sha256);

impl Sha256 {
    pub fn of(bytes: &[u8]) -> Self {
        Self(sha2::Sha256::digest(bytes).into())
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub fn must_be(self, found: Self, what: &str) -> Result<()> {
        let wrong = || {
            Error::Bad(format!(
                "{what} has the wrong digest: {found}, not {self}; push or save the image again"
            ))
        };
        (found == self).then_some(()).ok_or_else(wrong)
    }
}

impl TryFrom<String> for Sha256 {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let bytes =
            text.strip_prefix("sha256:").and_then(|digits| hex::FromHex::from_hex(digits).ok());
        bytes
            .map(Self)
            .ok_or_else(|| format!("\"{}\" is not a SHA-256 digest", excerpt(text.as_bytes(), 80)))
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl Blob {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { length: file.metadata()?.len(), start: 0, file: file.into() })
    }

    pub fn reader(&self) -> Self {
        self.clone()
    }

    pub fn digest(&self) -> io::Result<Sha256> {
        let mut hashing = Hashing::new(self.reader());
        io::copy(&mut io::BufReader::with_capacity(256 << 10, &mut hashing), &mut io::sink())?;
        Ok(hashing.digest())
    }

    pub fn document(&self) -> Result<Vec<u8>> {
        if self.length > MAX_DOCUMENT_BYTES {
            return Err(Error::Bad("it has a manifest or configuration of over 8 MiB".into()));
        }
        let mut bytes = Vec::new();
        self.reader().read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self.length.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..most], self.start)?;
        (self.start, self.length) = (self.start + count as u64, self.length - count as u64);
        Ok(count)
    }
}

impl<R> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self(input, sha2::Sha256::new())
    }

    pub fn digest(self) -> Sha256 {
        Sha256(self.1.finalize().into())
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.update(&buffer[..count]))
    }
}
