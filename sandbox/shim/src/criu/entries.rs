//! Reads one of CRIU's lists: two magic numbers, then entries that each follow a length.

use std::{io, path::Path};

/// CRIU writes no file for an empty list.
pub fn read<Entry: prost::Message + Default>(file: &Path) -> io::Result<Vec<Entry>> {
    let bytes = match std::fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let (mut entries, mut rest) = (Vec::new(), bytes.get(8..).unwrap_or_default());
    while let Some((length, after)) = rest.split_first_chunk() {
        let split = after.split_at_checked(u32::from_le_bytes(*length) as usize);
        let (entry, after) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        entries.push(Entry::decode(entry)?);
        rest = after;
    }
    Ok(entries)
}
