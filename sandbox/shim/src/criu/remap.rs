//! Whether a dump had to make a link. It does for an open file that has lost the name it was opened
//! by, but has another.
//!
//! CRIU lists such files in an image of two magic numbers, then entries that each follow a length.

use std::{io, path::Path};

use prost::Message;

const LINKED: i32 = 0;

#[derive(Message)]
struct Remap {
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

pub fn needs_link(image: &Path) -> io::Result<bool> {
    let bytes = match std::fs::read(image.join("remap-fpath.img")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        other => other?,
    };
    let mut rest = bytes.get(8..).unwrap_or_default();
    while let Some((length, after)) = rest.split_first_chunk() {
        let split = after.split_at_checked(u32::from_le_bytes(*length) as usize);
        let (entry, after) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        if Remap::decode(entry)?.kind.unwrap_or(LINKED) == LINKED {
            return Ok(true);
        }
        rest = after;
    }
    Ok(false)
}
