//! The tools that edit files. No shell sees their paths or contents.

use bstr::ByteSlice;

use super::{Failure, Machine};
use crate::trace::Replacement;

/// An edit holds its file in memory, and the sandbox chooses the file's size.
const MAX_EDIT_BYTES: usize = 256 << 20;

pub async fn replace(
    machine: &dyn Machine,
    path: &str,
    replacements: &[Replacement],
) -> Result<(), Failure> {
    let mut content = match content(machine, path).await {
        // Replacing nothing is how an edit makes a new file.
        Err(Failure::Missing(_)) if replacements.first().is_some_and(|it| it.old.is_empty()) => {
            Vec::new()
        }
        content => content?,
    };
    for Replacement { old, new, all } in replacements {
        content = edited(&content, old, new, *all).map_err(Failure::Tool)?;
    }
    machine.write(path, &content, None, false).await
}

pub async fn splice(
    machine: &dyn Machine,
    path: &str,
    keep: usize,
    drop: usize,
    text: &str,
) -> Result<(), Failure> {
    machine
        .write(path, &spliced(&content(machine, path).await?, keep, drop, text), None, false)
        .await
}

async fn content(machine: &dyn Machine, path: &str) -> Result<Vec<u8>, Failure> {
    let content =
        Some(machine.read(path, MAX_EDIT_BYTES + 1).await?).filter(|it| it.len() <= MAX_EDIT_BYTES);
    content.ok_or_else(|| Failure::Tool("the file is too large to edit".into()))
}

fn spliced(content: &[u8], keep: usize, drop: usize, text: &str) -> Vec<u8> {
    let mut lines = content.lines_with_terminator();
    let mut spliced = bstr::concat(lines.by_ref().take(keep));
    for part in [text.as_bytes(), &bstr::concat(lines.skip(drop))] {
        spliced.extend(spliced.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
        spliced.extend(part);
    }
    spliced
}

fn edited(content: &[u8], old: &str, new: &str, all: bool) -> Result<Vec<u8>, String> {
    if old.is_empty() && !content.is_empty() {
        return Err("the file to be made already exists".to_owned());
    }
    match content.find_iter(old).count() {
        0 => Err("the text to replace is not in the file".to_owned()),
        times @ 2.. if !all => Err(format!("the text to replace is in the file {times} times")),
        _ => Ok(content.replace(old, new)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_needs_one_match_unless_it_replaces_all() {
        assert_eq!(edited(b"a \xff b", "b", "$0", false).unwrap(), b"a \xff $0");
        assert_eq!(edited(b"a a", "a", "aa", true).unwrap(), b"aa aa");
        assert!(edited(b"a a", "a", "b", false).unwrap_err().contains("2 times"));
        assert!(edited(b"a", "b", "c", true).unwrap_err().contains("not in the file"));
    }

    #[test]
    fn a_splice_replaces_whole_lines() {
        for (content, keep, drop, text, expected) in [
            ("a\nb\nc\n", 1, 1, "x\ny\n", "a\nx\ny\nc\n"),
            ("a\r\nb", 0, 0, "x", "x\na\r\nb"),
            ("a", usize::MAX, 0, "x", "a\nx\n"),
            ("a\nb\n", 0, 9, "", ""),
        ] {
            assert_eq!(spliced(content.as_bytes(), keep, drop, text), expected.as_bytes());
        }
    }

    #[test]
    fn replacing_nothing_fills_only_an_empty_file() {
        assert_eq!(edited(b"", "", "new", false).unwrap(), b"new");
        assert!(edited(b"old", "", "new", true).unwrap_err().contains("already exists"));
    }
}
