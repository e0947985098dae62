//! Makes bytes that came out of a sandbox safe to show.

use std::fmt::Write;

/// Escapes all that could steer a terminal or hide text. Different bytes give different text.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\'' => text.push(c),
                _ => text.extend(c.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// [`printable`], of no more than the first `max_bytes`.
pub fn excerpt(bytes: &[u8], max_bytes: usize) -> String {
    match bytes.split_at_checked(max_bytes) {
        Some((start, rest)) if !rest.is_empty() => printable(start) + "...",
        _ => printable(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unsafe_bytes_are_escaped() {
        assert_eq!(printable("/app/naïve 'x'.txt".as_bytes()), "/app/naïve 'x'.txt");
        assert_eq!(printable(b"a\nb\x1b[2J\xff\\n"), r"a\nb\u{1b}[2J\xff\\n");
        assert_eq!(printable("\u{202e}txt".as_bytes()), r"\u{202e}txt");
        assert_eq!(excerpt(b"abcdef", 3), "abc...");
        assert_eq!(excerpt(b"abc", 3), "abc");
    }
}
