//! Writes to stdout and stderr without panicking, and without passing on terminal controls.

use std::{
    fmt,
    io::{self, Write},
    os::fd::AsFd,
};

use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use serde::Serialize;

/// Whoever was reading our output has gone.
#[derive(Debug)]
pub struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for Closed {}

/// Writes all of `bytes` unbuffered, even if another process made the descriptor non-blocking.
pub fn write(to: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&to, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&to, PollFlags::OUT)], None),
            Err(Errno::PIPE) => return Err(Closed.into()),
            Err(error) => return Err(error).context("cannot write the output"),
        }
    }
    Ok(())
}

/// Prints one line of the result.
pub fn line(text: &str) -> Result<()> {
    write(io::stdout(), (safe(text) + "\n").as_bytes())
}

/// Prints one line about the result, on stderr.
pub fn note(text: &str) {
    let _ = write(io::stderr(), format!("turnpoint: {}\n", safe(text)).as_bytes());
}

pub fn json(value: &impl Serialize) -> Result<()> {
    write(io::stdout(), (serde_json::to_string(value)? + "\n").as_bytes())
}

/// Prints rows in aligned columns.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    self::rows([header.map(String::from)].into_iter().chain(rows))
}

pub fn rows(rows: impl IntoIterator<Item = impl AsRef<[String]>>) -> Result<()> {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in rows {
        writeln!(
            table,
            "{}",
            Vec::from_iter(row.as_ref().iter().map(|cell| safe(cell))).join("\t")
        )?;
    }
    table.flush()?;
    write(io::stdout(), &table.into_inner()?)
}

/// Escapes whatever could steer a terminal or hide text. Backslashes stay as they are, so that
/// text which the daemon has already escaped reads the same.
pub fn safe(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\\' | '"' | '\'' => safe.push(c),
            _ => safe.extend(c.escape_debug()),
        }
    }
    safe
}

/// `1 turn`, `2 turns`.
pub fn count(n: impl fmt::Display, noun: &str) -> String {
    let n = n.to_string();
    format!("{n} {noun}{}", if n == "1" { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_escaped_once() {
        let escaped = safe("naïve\n\x1b[2J\u{9b}\u{202e}\t\"'");
        assert_eq!(escaped, r#"naïve\n\u{1b}[2J\u{9b}\u{202e}\t"'"#);
        assert_eq!(safe(&escaped), escaped);
    }

    #[test]
    fn a_closed_pipe_is_told_apart() {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert!(write(writer, b"x").unwrap_err().is::<Closed>());
    }
}
