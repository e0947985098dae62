//! One of CRIU's lists: two magic numbers, then entries that each follow a length.

use std::{io, path::Path};

pub const MAGIC_BYTES: usize = 8;

/// CRIU writes no file for an empty list.
pub fn read<Entry: prost::Message + Default>(file: &Path) -> io::Result<Vec<Entry>> {
    let bytes = match std::fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    split(&bytes)?.into_iter().map(|entry| Ok(Entry::decode(entry)?)).collect()
}

/// The list, with each entry for which `change` gives another replaced.
pub fn rewrite(
    list: &[u8],
    mut change: impl FnMut(&[u8]) -> io::Result<Option<Vec<u8>>>,
) -> io::Result<Vec<u8>> {
    let mut rewritten = list.get(..MAGIC_BYTES).unwrap_or_default().to_vec();
    for entry in split(list)? {
        let entry = change(entry)?.unwrap_or_else(|| entry.to_vec());
        push(&mut rewritten, &entry);
    }
    Ok(rewritten)
}

pub fn push(list: &mut Vec<u8>, entry: &[u8]) {
    list.extend((entry.len() as u32).to_le_bytes().iter().chain(entry));
}

pub fn split(list: &[u8]) -> io::Result<Vec<&[u8]>> {
    let (mut entries, mut rest) = (Vec::new(), list.get(MAGIC_BYTES..).unwrap_or_default());
    while let Some((length, after)) = rest.split_first_chunk() {
        let split = after.split_at_checked(u32::from_le_bytes(*length) as usize);
        let entry;
        (entry, rest) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        entries.push(entry);
    }
    Ok(entries)
}
