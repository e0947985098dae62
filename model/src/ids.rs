use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an id")]
pub struct BadId(String);

macro_rules! counter {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

counter! {
    /// Never repeats in a sandbox, even across restores.
    TurnNumber,
    /// Rises with every restore. Nothing commits under an old one.
    Epoch,
    /// Rises whenever a sandbox goes to another host. Nothing commits under an old one.
    Tenure,
    /// Never repeats in a sandbox.
    CommandId,
    /// Something that a sandbox did to the world, or set out to.
    EffectId,
    /// An entry's place in a sandbox's journal, from 1.
    JournalPosition,
    /// Names a file within a tree, and stays the same in its snapshots and clones.
    Inode,
}

macro_rules! hex_id {
    ($($(#[$doc:meta])* $name:ident[$bytes:literal]),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        pub struct $name([u8; $bytes]);

        impl From<[u8; $bytes]> for $name {
            fn from(bytes: [u8; $bytes]) -> Self {
                Self(bytes)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = BadId;
            fn from_str(text: &str) -> Result<Self, BadId> {
                parse_hex(text).map(Self).ok_or_else(|| BadId(text.to_owned()))
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.to_string()
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadId;
            fn try_from(text: String) -> Result<Self, BadId> {
                text.parse()
            }
        }
    )*};
}

hex_id! {
    /// A sandbox's lasting identity. Its name may be used again; this is not.
    SandboxId[12],
    /// One running copy of a sandbox, and the writable tree that it runs on.
    InstanceId[12],
    /// A read-only tree.
    SnapshotId[12],
    /// A saved process tree.
    ImageId[12],
    /// One request to a model's provider.
    CallId[12],
    /// A state directory in a fleet. A host that loses its disk comes back with another.
    HostId[12],
    /// A BLAKE3 hash.
    Digest[32],
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

fn parse_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    if text.len() != 2 * N || !text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f')) {
        return None;
    }
    let mut bytes = [0; N];
    for (index, byte) in bytes.iter_mut().enumerate() {
        *byte = u8::from_str_radix(&text[2 * index..][..2], 16).ok()?;
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_one_spelling() {
        let id = SnapshotId::from([0xab; 12]);
        assert_eq!(id.to_string().parse::<SnapshotId>().unwrap(), id);
        for text in ["", "ab", &"AB".repeat(12), &"+a".repeat(12), &"é".repeat(12)] {
            assert!(text.parse::<SnapshotId>().is_err(), "{text}");
        }
    }
}
