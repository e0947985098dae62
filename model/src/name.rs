use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::excerpt;

/// The length of a host name's label, since a sandbox's name is its host name.
const MAX_NAME_BYTES: usize = 63;

#[derive(Debug, thiserror::Error)]
#[error(
    "\"{0}\" is not a valid name: use 1 to {MAX_NAME_BYTES} letters, digits, '.', '_' and '-', \
     starting with a letter or digit"
)]
pub struct BadName(String);

/// What a user calls a sandbox, session or tenant. Safe in a path, a log line and a host name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let valid = text.len() <= MAX_NAME_BYTES
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
        if valid { Ok(Self(text.to_owned())) } else { Err(BadName(excerpt(text.as_bytes(), 80))) }
    }
}

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        text.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Who owns a sandbox. Nothing stored is shared between two of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tenant(pub Name);

impl Default for Tenant {
    fn default() -> Self {
        Self(Name("default".to_owned()))
    }
}

/// One of the agents that share a sandbox. Empty for a sandbox's only agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AgentId(pub String);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_are_refused() {
        for text in ["", ".", "..", "../x", "a/b", "-rf", "a b", "a\n", "a\0", "é", &"a".repeat(64)]
        {
            let message = text.parse::<Name>().unwrap_err().to_string();
            assert!(!message.contains(char::is_control), "{message:?}");
        }
        for text in ["a", "0", "case-1.b_c", &"a".repeat(63)] {
            assert_eq!(text.parse::<Name>().unwrap().as_str(), text);
        }
    }
}
