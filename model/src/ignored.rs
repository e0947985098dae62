//! Paths whose changes need no checkpoint of their own.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use globset::{GlobBuilder, GlobSet};

const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_BYTES: usize = 1024;

pub struct Ignored(GlobSet);

#[derive(Debug, thiserror::Error)]
#[error("cannot ignore {0}")]
pub struct BadPattern(String);

impl Ignored {
    /// A pattern that starts with `/` is matched from the root, and any other at every depth. Each
    /// also covers all that is beneath what it matches.
    pub fn new(patterns: &[String]) -> Result<Self, BadPattern> {
        if patterns.len() > MAX_PATTERNS {
            return Err(BadPattern(format!("more than {MAX_PATTERNS} patterns")));
        }
        let mut set = GlobSet::builder();
        for pattern in patterns {
            let bad = |why: &dyn std::fmt::Display| {
                BadPattern(format!("\"{}\": {why}", crate::excerpt(pattern.as_bytes(), 80)))
            };
            let trimmed = pattern.trim_end_matches('/');
            if pattern.len() > MAX_PATTERN_BYTES {
                return Err(bad(&format!("a pattern may have up to {MAX_PATTERN_BYTES} bytes")));
            }
            if trimmed.chars().all(|c| c == '*' || c == '/') {
                return Err(bad(&"it must name something, or no file would be saved"));
            }
            if trimmed.starts_with('~')
                || trimmed.split('/').any(|name| name == "." || name == "..")
            {
                return Err(bad(&"give a name, or an absolute path with no `.`, `..` or `~`"));
            }
            let start = if trimmed.starts_with('/') { "" } else { "**/" };
            for end in ["", "/**"] {
                let glob = format!("{start}{trimmed}{end}");
                let glob = GlobBuilder::new(&glob).literal_separator(true).build();
                set.add(glob.map_err(|error| bad(error.kind()))?);
            }
        }
        set.build().map(Self).map_err(|error| BadPattern(format!("these patterns: {error}")))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, path: &[u8]) -> bool {
        self.0.is_match(OsStr::from_bytes(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_at_any_depth_and_a_path_from_the_root() {
        let patterns = ["__pycache__", "*.pyc", "/root/.cache/", "/home/*/tmp"].map(String::from);
        let ignored = Ignored::new(&patterns).unwrap();
        for (path, covered) in [
            (&b"/__pycache__"[..], true),
            (b"/a/b/__pycache__/c/\xff\n", true),
            (b"/a/x__pycache__", false),
            (b"/a/b.pyc", true),
            (b"/a/b.pyc.txt", false),
            (b"/root/.cache/pip", true),
            (b"/a/root/.cache", false),
            (b"/root", false),
            (b"/home/a/tmp/b", true),
            (b"/home/a/b/tmp", false),
        ] {
            assert_eq!(ignored.covers(path), covered, "{}", path.escape_ascii());
        }
    }

    #[test]
    fn a_pattern_that_cannot_be_meant_is_refused() {
        for pattern in ["", "/", "**", "/*", "a[", "./a", "~/.cache"] {
            assert!(Ignored::new(&[pattern.into()]).is_err(), "{pattern}");
        }
    }
}
