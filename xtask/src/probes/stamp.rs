//! The record of what the committed object was built from.

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};

use super::{OBJECT, REMEDY, STAMP, sources};
use crate::digest;

/// The stamp, if both the sources and the object are still what it says.
pub fn verify(repository: &Path) -> Result<Stamp> {
    let read = |name: &str| {
        fs::read(repository.join(name)).with_context(|| format!("no {name}: {REMEDY}"))
    };
    let stamp = Stamp::parse(&String::from_utf8_lossy(&read(STAMP)?))
        .with_context(|| format!("{STAMP} is damaged: {REMEDY}"))?;
    ensure!(
        stamp.sources == sources::digest(repository)?,
        "the probes' sources have changed since {OBJECT} was built: {REMEDY}"
    );
    let object = digest::of(&read(OBJECT)?);
    ensure!(stamp.object == object, "{OBJECT} does not match its stamp: {REMEDY}");
    Ok(stamp)
}

#[derive(Debug, PartialEq)]
pub struct Stamp {
    /// Digest of the sources and the build's settings.
    pub sources: String,
    /// The output of `rustc --version`.
    pub rustc: String,
    /// Digest of the object.
    pub object: String,
}

impl Stamp {
    /// Refuses a field that is given twice, as after a merge conflict.
    fn parse(text: &str) -> Option<Self> {
        let field = |name: &str| {
            let mut values = text.lines().filter_map(|line| line.strip_prefix(name));
            let value = values.next()?;
            values.next().is_none().then(|| value.trim().to_owned())
        };
        Some(Self {
            sources: field("sources:")?,
            rustc: field("rustc:")?,
            object: field("object:")?,
        })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Written by `cargo xtask probes`. The digests are SHA-256.")?;
        writeln!(f, "sources: {}", self.sources)?;
        writeln!(f, "rustc: {}", self.rustc)?;
        writeln!(f, "object: {}", self.object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp() -> Stamp {
        Stamp {
            sources: "aa".into(),
            rustc: "rustc 1.95.0 (5980 2026)".into(),
            object: "bb".into(),
        }
    }

    #[test]
    fn reads_what_it_wrote() {
        assert_eq!(Stamp::parse(&stamp().to_string()), Some(stamp()));
    }

    #[test]
    fn an_edit_to_a_source_or_to_the_object_makes_it_stale() {
        let repository = tempfile::tempdir().unwrap();
        let repository = repository.path();
        let write = |name: &str, content: &str| {
            let path = repository.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        };
        let files = ["inspector-ebpf/src/main.rs", "inspector-common/src/lib.rs", OBJECT];
        files.iter().for_each(|name| write(name, "old"));
        let sources = sources::digest(repository).unwrap();
        write(STAMP, &Stamp { sources, object: digest::of(b"old"), ..stamp() }.to_string());
        write("inspector-ebpf/src/.main.rs.swp", "litter");

        for name in files {
            verify(repository).unwrap();
            write(name, "new");
            assert!(verify(repository).unwrap_err().to_string().ends_with(REMEDY), "{name}");
            write(name, "old");
        }
    }

    #[test]
    fn refuses_missing_and_repeated_fields() {
        assert_eq!(Stamp::parse("sources: aa\nobject: bb\n"), None);
        assert_eq!(Stamp::parse(&format!("{}=======\nobject: cc\n", stamp())), None);
    }
}
