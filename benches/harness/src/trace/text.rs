//! Loads a trace's file as text, and refuses one that is too much to parse.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use super::TraceError;

pub const MAX_TRACE_BYTES: u64 = 1 << 30;
pub const MAX_DEPTH: usize = 100;
/// A value takes far more room in memory than in a file.
pub const MAX_VALUES: usize = 50_000_000;

pub fn load(path: &Path) -> Result<Vec<u8>, TraceError> {
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_TRACE_BYTES {
        return Err(TraceError::TooLarge);
    }
    // A pipe has no length to check.
    let mut bytes = Vec::new();
    if file.take(MAX_TRACE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_TRACE_BYTES {
        return Err(TraceError::TooLarge);
    }
    Ok(bytes)
}

pub fn check_shape(json: &str) -> Result<(), TraceError> {
    let (mut depth, mut values, mut line, mut is_quoted) = (0usize, 0, 1, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\n' => (line, values) = (line + 1, values + usize::from(depth == 0)),
            b'"' => is_quoted = !is_quoted,
            b'\\' if is_quoted => _ = bytes.next(),
            _ if is_quoted => {}
            b'[' | b'{' if depth == MAX_DEPTH => return Err(TraceError::TooDeep { line }),
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if values > MAX_VALUES {
            return Err(TraceError::TooManyValues);
        }
    }
    Ok(())
}

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, TraceError> {
    let other = |format: &str| TraceError::OtherFormat(format.into());
    match bytes {
        [0x1f, 0x8b, ..] => Err(other("a gzip file, which must be unpacked first")),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Err(other("a zstd file, which must be unpacked first")),
        [b'P', b'K', 3, 4, ..] => Err(other("a zip archive, which must be unpacked first")),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).map(Cow::from).map_err(|error| {
            let breaks = bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n');
            TraceError::NotText { line: breaks.count() + 1 }
        }),
    }
}

/// What a redirection in Windows PowerShell writes.
fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>, TraceError> {
    let mut text = String::new();
    for c in char::decode_utf16(bytes.as_chunks().0.iter().map(|&pair| unit(pair))) {
        match c {
            Ok(c) => text.push(c),
            Err(_) => return Err(TraceError::NotText { line: text.matches('\n').count() + 1 }),
        }
    }
    Ok(text.into())
}
