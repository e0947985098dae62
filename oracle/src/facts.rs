//! What is true of a sandbox, as text that a person can read in a report. It is stored as:
//!
//! ```text
//! turnpoint-facts 1\n  then, for each fact,  subject \0 description \0
//! ```
//!
//! The number rises whenever a description would come out differently, since facts of two formats
//! cannot be compared.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

const HEADER: &[u8] = b"turnpoint-facts 1\n";
/// Stands for a description that is not known, and equals any other.
const UNKNOWN: &str = "?";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts(BTreeMap<Vec<u8>, String>);

#[derive(Debug, PartialEq)]
pub struct Difference<'a> {
    /// A path, or a part of a process.
    pub subject: &'a [u8],
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

impl Facts {
    pub(crate) fn state(&mut self, subject: impl Into<Vec<u8>>, description: impl fmt::Display) {
        self.0.insert(subject.into(), description.to_string().replace('\0', "\\0"));
    }

    pub(crate) fn get(&self, subject: &[u8]) -> Option<&str> {
        self.0.get(subject).map(String::as_str)
    }

    pub(crate) fn forget(&mut self, is_unknown: impl Fn(&[u8]) -> bool) {
        for (_, description) in self.0.iter_mut().filter(|(subject, _)| is_unknown(subject)) {
            *description = UNKNOWN.into();
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn unknown(&self) -> usize {
        self.0.values().filter(|description| *description == UNKNOWN).count()
    }

    pub fn differences<'a>(&'a self, new: &'a Self) -> impl Iterator<Item = Difference<'a>> {
        let added = new.0.keys().filter(|subject| !self.0.contains_key(*subject));
        let all = self.0.keys().chain(added);
        all.map(|subject| Difference { subject, old: self.get(subject), new: new.get(subject) })
            .filter(|Difference { old, new, .. }| old != new && *old != Some(UNKNOWN))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = HEADER.to_vec();
        for part in self.0.iter().flat_map(|(subject, text)| [subject, text.as_bytes()]) {
            bytes.extend(part);
            bytes.push(0);
        }
        bytes
    }

    /// `None` if they are of another format.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut parts, mut facts) =
            (bytes.strip_prefix(HEADER)?.split(|&byte| byte == 0), Self::default());
        while let (Some(subject), Some(description)) = (parts.next(), parts.next()) {
            facts.state(subject, str::from_utf8(description).ok()?);
        }
        Some(facts)
    }
}

/// It shows only the parts that differ, and is safe to print.
impl fmt::Display for Difference<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let only = |ours: &str, theirs: &str| {
            let theirs: BTreeSet<_> = theirs.split("; ").collect();
            let parts: Vec<_> = ours.split("; ").filter(|part| !theirs.contains(part)).collect();
            parts.join("; ").replace(char::is_control, " ")
        };
        write!(out, "{}: ", self.subject.escape_ascii())?;
        match (self.old, self.new) {
            (Some(old), Some(new)) => write!(out, "was {}, is {}", only(old, new), only(new, old)),
            (Some(old), None) => write!(out, "is gone, was {}", only(old, "")),
            (None, new) => write!(out, "is new: {}", only(new.unwrap_or_default(), "")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(all: &[(&str, &str)]) -> Facts {
        let mut facts = Facts::default();
        all.iter().for_each(|&(subject, description)| facts.state(subject, description));
        facts
    }

    #[test]
    fn differences_name_only_what_differs() {
        let old = facts(&[("/a\n", "mode 1; size 2"), ("/b", "x"), ("/c", "?"), ("/d", "same")]);
        let new = facts(&[("/a\n", "mode 1; size 3"), ("/c", "y"), ("/d", "same"), ("/e", "\x1b")]);
        let shown: Vec<_> = old.differences(&new).map(|one| one.to_string()).collect();
        assert_eq!(shown, ["/a\\n: was size 2, is size 3", "/b: is gone, was x", "/e: is new:  "]);
    }

    #[test]
    fn format_1_reads_and_writes_the_same_bytes() {
        let stored = b"turnpoint-facts 1\n/a\0x\0/b\0\0";
        assert_eq!(Facts::decode(stored), Some(facts(&[("/a", "x"), ("/b", "")])));
        assert_eq!(Facts::decode(stored).unwrap().encode(), stored);
        assert_eq!(Facts::decode(b"turnpoint-facts 2\n"), None);
    }
}
