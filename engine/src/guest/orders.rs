//! What the daemon asks of the agent in a microVM, and what each order is answered with.
//!
//! An agent lives on in its guest's snapshots. So [`Order`] may gain variants at its end, and nothing
//! else here may change.

use serde::{Deserialize, Serialize};
use turnpoint_model::{Files, ImageId, PathChange, ProcessChange, SavedState, SnapshotId, Stir};
use turnpoint_wire::{ByteBuf, frame::Message};

/// A cut is `Freeze`, `Seal` if anything is to be saved, `Thaw`, and then `List`.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// For a guest that has booted, or been restored: sets its clock, and reseeds its generator.
    Wake { unix_ns: u64, seed: [u8; 32] },
    /// Mounts the disk, and starts a fresh init.
    Start(Setup),
    /// `bool`: whether it can prove, with no freeze, that nothing has changed.
    IsStill(Saved),
    /// [`Report`].
    Freeze(Question),
    /// Freezes the filesystem too, for the host's snapshot of that name.
    Seal { snapshot: SnapshotId, with_memory: bool },
    /// It may be repeated. What was not saved stays pending.
    Thaw(Saved),
    /// [`Listing`], of the last cut.
    List,
    /// [`Preview`].
    Preview(Question),
    /// [`Sighting`]. Outside a cut, it freezes the sandbox until a release.
    Fingerprint,
    /// `u64`: since it booted.
    OomKills,
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub hostname: String,
    pub id_base: u32,
    pub pids: u32,
    pub disk_bytes: Option<u64>,
    pub has_network: bool,
    pub ignored: Vec<String>,
    /// That the disk is a clone of.
    pub snapshot: SnapshotId,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub snapshot: SnapshotId,
    pub image: Option<ImageId>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Question {
    pub parent: Saved,
    /// The name of any snapshot that this cut takes.
    pub next: SnapshotId,
    /// The parent's image cannot be restored.
    pub is_damaged: bool,
    pub has_open_jobs: bool,
    pub streams_moved: bool,
    pub is_last: bool,
    pub wants_sight: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub files: Files,
    pub stir: Option<Stir>,
    /// A fresh init would not do.
    pub needs_image: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub paths: Vec<PathChange>,
    pub paths_omitted: u64,
    pub processes: Vec<ProcessChange>,
    pub missed_by_probes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Preview(pub Report, pub Listing);

/// The oracle's facts.
#[derive(Serialize, Deserialize)]
pub struct Sighting {
    pub files: ByteBuf,
    pub processes: ByteBuf,
    pub sleepers: Vec<i32>,
}

impl From<&SavedState> for Saved {
    fn from(state: &SavedState) -> Self {
        Self { snapshot: state.snapshot, image: state.image.map(|image| image.id) }
    }
}

impl Message for Report {
    const MAX_BYTES: usize = 4 << 10;
}

impl Message for Listing {
    const MAX_BYTES: usize = 4 << 20;
}

impl Message for Preview {
    const MAX_BYTES: usize = Report::MAX_BYTES + Listing::MAX_BYTES;
}

impl Message for Sighting {
    const MAX_BYTES: usize = 64 << 20;
}
