//! Weighs what the inspector found against the filesystem's own record. A container's cut does this on
//! the host, and a microVM's in its guest.

use turnpoint_filesystem::{Filesystem, Mark};
use turnpoint_inspector::Findings;
use turnpoint_model::{
    Files, Ignored, ImageId, InstanceId, Probed, SavedState, SnapshotId, Stir, Testimony, excerpt,
    weigh,
};

use crate::Result;

/// Stands for a held file whose path is not known.
const SOME_FILE: &str = "a file";

/// What the tracker's baseline was saved as.
#[derive(Clone, Copy)]
pub struct Since {
    pub snapshot: SnapshotId,
    pub image: Option<ImageId>,
    /// The filesystem's counter then.
    pub mark: Mark,
    /// The snapshot lacks changes: to ignored paths, or ones that the caller chose not to save.
    pub is_behind: bool,
    /// Why the processes differ from the image, if the caller chose not to save them.
    pub unsaved: Option<Stir>,
}

impl Since {
    pub fn saved(state: &SavedState, files: &dyn Filesystem) -> Result<Self> {
        Self::of(state.snapshot, state.image.map(|image| image.id), files)
    }

    pub fn of(
        snapshot: SnapshotId,
        image: Option<ImageId>,
        files: &dyn Filesystem,
    ) -> Result<Self> {
        Ok(Self { snapshot, image, mark: files.mark(snapshot)?, is_behind: false, unsaved: None })
    }
}

/// Why the processes differ from what `since` was saved as, if they do.
pub fn stir(
    findings: &Findings,
    since: &Since,
    streams_moved: bool,
    needs_image: bool,
) -> Option<Stir> {
    let seen = findings.stir.or(since.unsaved).or(streams_moved.then_some(Stir::Streams));
    match (since.image.is_some(), needs_image) {
        (false, false) => None,
        (false, true) => seen.or(Some(Stir::Started)),
        (true, false) => seen.or(Some(Stir::Ended)),
        (true, true) => seen,
    }
}

pub struct Weighing<'a> {
    pub files: &'a dyn Filesystem,
    pub tree: InstanceId,
    pub ignored: &'a Ignored,
    pub findings: &'a Findings,
    pub parent: SnapshotId,
    /// Its image needs a link that the tree no longer has.
    pub parent_is_linked: bool,
    /// The instance will end, so ignored paths count like any others.
    pub is_last: bool,
}

impl Weighing<'_> {
    /// Also returns the snapshot, if it had to `take` one.
    pub fn files(
        &self,
        since: &mut Since,
        needs_image: bool,
        stir: Option<Stir>,
        take: impl FnOnce() -> Result<(SnapshotId, Mark)>,
    ) -> Result<(Files, Option<SnapshotId>)> {
        let probed = self.findings.files;
        // A new image may depend on an ignored file that no snapshot has yet.
        let moved = probed != Probed::Silent
            || since.is_behind && (self.is_last || needs_image && stir.is_some())
            || self.files.moved_since(self.tree, since.mark)?;
        let testimony = weigh(probed, moved);
        if testimony == Testimony::Unchanged {
            return Ok((Files::Same, None));
        }
        let snapshot;
        (snapshot, since.mark) = take()?;
        since.is_behind = false;
        if testimony == Testimony::Unsure
            && !self.files.differs(self.parent, snapshot)?
            && !self.altered_held(snapshot)?
        {
            return Ok((Files::SameAgain, Some(snapshot)));
        }
        let is_ignored = self.differs_only_where_ignored(snapshot)?;
        // What is held matters only if an image may be paired with other files than its own.
        let matters = needs_image && (is_ignored || stir.is_none());
        let held = if matters { self.changed_held_file(snapshot)? } else { None };
        since.is_behind = is_ignored && held.is_none();
        Ok((if since.is_behind { Files::Ignored } else { Files::Changed { held } }, Some(snapshot)))
    }

    fn differs_only_where_ignored(&self, snapshot: SnapshotId) -> Result<bool> {
        if self.ignored.is_empty() || self.is_last {
            return Ok(false);
        }
        let diff = self.files.diff(self.parent, snapshot)?;
        Ok(diff.paths_omitted == 0
            && diff.paths.iter().all(|change| self.ignored.covers(&change.path)))
    }

    /// Either witness is enough.
    pub fn changed_held_file(&self, snapshot: SnapshotId) -> Result<Option<String>> {
        let Some(held) = self.findings.held() else { return Ok(Some(SOME_FILE.into())) };
        if let Some(path) = self.files.disturbed(self.parent, snapshot, &held)? {
            return Ok(Some(excerpt(&path, 200)));
        }
        Ok((self.parent_is_linked || self.altered_held(snapshot)?).then(|| SOME_FILE.into()))
    }

    /// A held file may have lost its name and got it back, which its holder can tell. Where the probes
    /// cannot say, its change time does.
    fn altered_held(&self, snapshot: SnapshotId) -> Result<bool> {
        let findings = self.findings;
        let touched = |held: Vec<_>| self.files.touched(self.parent, snapshot, &held);
        let is_blind = findings.files == Probed::Unknown && findings.has_survivors();
        Ok(findings.altered_held() || is_blind && findings.held().map_or(Ok(true), touched)?)
    }
}
