//! What a stream is made of. Its reader is in some directory, and has some file as its subject.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub const MARK: &[u8; 18] = b"turnpoint files 1\n";
/// No `Write` crosses a multiple of this.
pub const MAX_DATA_BYTES: u64 = 1 << 20;
/// A file's attributes may be many.
const MAX_STEP_BYTES: u32 = 64 << 20;

/// The order of its variants is part of the format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Step<'a> {
    End,
    Enter(&'a [u8]),
    Leave,
    /// With all that is below it.
    Remove(&'a [u8]),
    /// It replaces whatever has that name, and is the subject.
    Make(&'a [u8], Kind),
    /// Makes it the subject.
    Select(&'a [u8]),
    /// A new name for the subject, which replaces whatever has it.
    Link(&'a [u8]),
    Resize(u64),
    Write(u64, #[serde(with = "serde_bytes")] &'a [u8]),
    /// An offset and a length, which become zeros.
    Clear(u64, u64),
    Describe(Attributes),
    /// The one that the reader is in.
    DescribeDirectory(Attributes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    File,
    Symlink(ByteBuf),
    Fifo,
    Socket,
    /// The one device that needs no privilege to make.
    Whiteout,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub permissions: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, u32),
    pub xattrs: BTreeMap<ByteBuf, ByteBuf>,
}

impl<'a> Step<'a> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let length = u32::try_from(bytes.len()).ok().filter(|&it| it <= MAX_STEP_BYTES);
        out.write_all(
            &length.ok_or_else(|| malformed("a file has over 64 MiB of attributes"))?.to_le_bytes(),
        )?;
        out.write_all(&bytes)
    }

    pub fn read(input: &mut dyn Read, buffer: &'a mut Vec<u8>) -> io::Result<Self> {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let length = Some(u32::from_le_bytes(length)).filter(|&it| it <= MAX_STEP_BYTES);
        buffer.resize(length.ok_or_else(|| malformed("a step is too long"))? as usize, 0);
        input.read_exact(buffer)?;
        postcard::from_bytes(buffer).map_err(|_| malformed("a step cannot be read"))
    }
}

pub fn malformed(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, spelled out: a change that breaks this test needs a new format.
    #[test]
    fn format_1_is_kept() {
        let xattrs = [(ByteBuf::from("k"), ByteBuf::from("v"))].into();
        let attributes = Attributes { permissions: 0o644, owner: (1, 2), mtime: (3, 4), xattrs };
        for (step, stored) in [
            (Step::End, &b"\0"[..]),
            (Step::Enter(b"a"), b"\x01\x01a"),
            (Step::Leave, b"\x02"),
            (Step::Remove(b"a"), b"\x03\x01a"),
            (Step::Make(b"a", Kind::Symlink(ByteBuf::from("b"))), b"\x04\x01a\x02\x01b"),
            (Step::Make(b"a", Kind::Whiteout), b"\x04\x01a\x05"),
            (Step::Select(b"a"), b"\x05\x01a"),
            (Step::Link(b"a"), b"\x06\x01a"),
            (Step::Resize(128), b"\x07\x80\x01"),
            (Step::Write(5, b"ab"), b"\x08\x05\x02ab"),
            (Step::Clear(5, 6), b"\x09\x05\x06"),
            (
                Step::DescribeDirectory(attributes.clone()),
                b"\x0b\xa4\x03\x01\x02\x06\x04\x01\x01k\x01v",
            ),
            (Step::Describe(attributes), b"\x0a\xa4\x03\x01\x02\x06\x04\x01\x01k\x01v"),
        ] {
            let (mut written, mut buffer) = (Vec::new(), Vec::new());
            step.write(&mut written).unwrap();
            assert_eq!(written, [&[stored.len() as u8, 0, 0, 0], stored].concat(), "{step:?}");
            assert_eq!(Step::read(&mut &written[..], &mut buffer).unwrap(), step);
        }
    }
}
