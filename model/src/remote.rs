//! The parts of checkpoints, as the remote store has them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Digest, ImageId, Manifest, SnapshotId, Traits};

/// A link of a chain costs a restore about as much as this many bytes do.
const LINK_BYTES: u64 = 256 << 10;
/// A chain that costs less is never started anew.
const SMALL_CHAIN_BYTES: u64 = 16 << 20;

/// It is unique within a tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartName {
    /// The whole stream of an imported tree, whose id comes from its content.
    Base(SnapshotId),
    /// The stream that makes a snapshot from the one that it needs, or from nothing.
    Files(SnapshotId),
    /// A process image's recipe. It needs its packs.
    Image(ImageId),
    /// One with damaged chunks names the only image that it is known to serve.
    Pack(Digest, Option<ImageId>),
    Blob(Digest),
}

/// Where some bytes are, and how to know them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// No other upload ever uses it.
    pub path: String,
    pub bytes: u64,
    pub digest: Digest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemotePart {
    pub name: PartName,
    pub object: Object,
    pub needs: Vec<PartName>,
    /// For files.
    pub chain: Option<Chain>,
    /// For an image.
    pub saved_on: Option<Traits>,
}

/// The streams from a base up to some snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    pub base: Option<SnapshotId>,
    links: u64,
    bytes: u64,
    largest_bytes: u64,
}

impl PartName {
    /// Those that a manifest names itself.
    pub fn in_manifest(manifest: &Manifest) -> Vec<Self> {
        let image = manifest.state.image.map(|it| Self::Image(it.id));
        let parts = [Self::Files(manifest.state.snapshot)].into_iter().chain(image);
        let mut names = Vec::from_iter(parts.chain(manifest.blobs().map(Self::Blob)));
        names.sort();
        names.dedup();
        names
    }

    pub fn snapshot(self) -> Option<SnapshotId> {
        match self {
            Self::Base(id) | Self::Files(id) => Some(id),
            _ => None,
        }
    }
}

impl fmt::Display for PartName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Base(id) => write!(out, "base/{id}"),
            Self::Files(id) => write!(out, "files/{id}"),
            Self::Image(id) => write!(out, "image/{id}"),
            Self::Pack(name, None) => write!(out, "pack/{name}"),
            Self::Pack(name, Some(image)) => write!(out, "pack/{name}/{image}"),
            Self::Blob(digest) => write!(out, "blob/{digest}"),
        }
    }
}

impl Chain {
    pub fn on(base: Option<SnapshotId>) -> Self {
        Self { base, ..Self::default() }
    }

    pub fn with(self, bytes: u64) -> Self {
        let largest_bytes = self.largest_bytes.max(bytes);
        Self { links: self.links + 1, bytes: self.bytes + bytes, largest_bytes, ..self }
    }

    /// Whether one stream from the base should take its place, so that a restore reads little and old
    /// streams can go. The cost of that is spread over enough turns that each one's share is small.
    pub fn is_too_long(self) -> bool {
        self.links * LINK_BYTES > self.bytes.max(SMALL_CHAIN_BYTES)
            || self.bytes > 3 * self.largest_bytes + SMALL_CHAIN_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All that 10,000 turns upload, and the most that a restore of one reads.
    fn play(mut live: u64, written: u64, is_kept: bool) -> (u64, Chain) {
        let (mut chain, mut uploaded, mut worst) =
            (Chain::default().with(live), 0, Chain::default());
        for _ in 0..10_000 {
            live += if is_kept { written } else { 0 };
            let is_anew = chain.with(written).is_too_long();
            let bytes = if is_anew { live } else { written };
            (chain, uploaded) =
                (if is_anew { Chain::default() } else { chain }.with(bytes), uploaded + bytes);
            (worst.links, worst.bytes) =
                (worst.links.max(chain.links), worst.bytes.max(chain.bytes));
        }
        (uploaded, worst)
    }

    #[test]
    fn uploads_follow_the_changes_and_restores_follow_the_size() {
        const MIB: u64 = 1 << 20;
        for live in [MIB, 100 * MIB, 1000 * MIB] {
            for (written, is_kept) in [(100, true), (MIB, false), (MIB, true), (live, false)] {
                let (uploaded, worst) = play(live, written, is_kept);
                let last = live + if is_kept { 10_000 * written } else { 0 };
                assert!(uploaded <= 10_000 * (3 * written + LINK_BYTES), "{live} {written}");
                assert!(worst.bytes <= 3 * last + SMALL_CHAIN_BYTES, "{live} {written}");
                assert!(worst.links * LINK_BYTES <= worst.bytes.max(SMALL_CHAIN_BYTES));
            }
        }
    }

    /// Spelled out: a change that breaks this test needs a migration.
    #[test]
    fn a_parts_record_keeps_its_form() {
        let (id, digest) = ("01".repeat(12), "02".repeat(32));
        let stored = format!(
            r#"{{"name":{{"files":"{id}"}},"object":{{"path":"a/b/0","bytes":5,"digest":"{digest}"}},"needs":[{{"pack":["{digest}",null]}}],"chain":{{"base":null,"links":1,"bytes":5,"largest_bytes":5}},"saved_on":null}}"#
        );
        let part: RemotePart = serde_json::from_str(&stored).unwrap();
        assert_eq!(serde_json::to_string(&part).unwrap(), stored);
        assert_eq!(part.name.to_string(), format!("files/{id}"));
    }
}
