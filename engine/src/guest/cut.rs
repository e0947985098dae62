//! The guest's part in a cut: it freezes the container, says what has changed, and holds its disk still.

use std::path::Path;

use turnpoint_filesystem::{Filesystem, disk};
use turnpoint_inspector::Findings;
use turnpoint_model::{Files, SnapshotId, Stir};
use turnpoint_oracle::{Glance, Target};

use super::{
    orders::{Listing, Preview, Question, Report, Saved, Sighting},
    out_of_turn,
    sandbox::{MOUNTED, Sandbox, has_ended},
};
use crate::{
    Context, Error, Result,
    weighing::{self, Since, Weighing},
};

pub struct Cut {
    findings: Findings,
    parent: Saved,
    /// `None` if the guest has no snapshot of the parent's files.
    since: Option<Since>,
    had_older_changes: bool,
    taken: Option<SnapshotId>,
    sleepers: Glance,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Frozen,
    Sealed { with_memory: bool },
    Thawed,
}

impl Sandbox {
    pub fn is_still(&mut self, parent: Saved) -> Result<bool> {
        let Some(since) = self.baseline(parent, false) else { return Ok(false) };
        let is_quiet = self.tracker.stillness().is_some_and(|it| self.tracker.has_lasted(it));
        Ok(is_quiet && !self.files.moved_since(disk::tree(), since.mark)?)
    }

    pub fn freeze(&mut self, question: &Question) -> Result<Report> {
        self.release()?;
        let since = self.baseline(question.parent, question.is_damaged);
        // If this cut fails at any point, the next one assumes nothing.
        (self.since, self.cut) = (None, None);
        self.remove_snapshots_but(question.parent.snapshot)?;
        let sleepers = if question.wants_sight { self.glance() } else { Glance::default() };
        self.tracker.prepare().context("track the sandbox")?;
        self.container.cgroup.freeze()?;
        let findings = self.tracker.inspect().context("inspect the sandbox")?;
        if has_ended(&self.container, Some(&Default::default())) {
            return Err(Error::Gone);
        }
        let (report, cut) = self.weigh(question, findings, since)?;
        self.cut = Some(Cut { sleepers, ..cut });
        Ok(report)
    }

    pub fn seal(&mut self, snapshot: SnapshotId, with_memory: bool) -> Result<()> {
        let cut =
            self.cut.as_mut().filter(|cut| cut.stage == Stage::Frozen).ok_or_else(out_of_turn)?;
        if cut.taken != Some(snapshot) {
            self.files.snapshot(disk::tree(), snapshot)?;
        }
        // Not at the thaw: packets that come during the pause are delivered before that, and are in no image.
        self.tracker.reset(&mut cut.findings, with_memory).context("track the sandbox")?;
        disk::set_frozen(Path::new(MOUNTED), true)?;
        (cut.taken, cut.stage) = (Some(snapshot), Stage::Sealed { with_memory });
        Ok(())
    }

    pub fn thaw(&mut self, saved: Saved) -> Result<()> {
        let Some(cut) = self.cut.as_mut().filter(|cut| cut.stage != Stage::Thawed) else {
            return self.release();
        };
        let since = match cut.stage {
            Stage::Sealed { .. } if cut.taken == Some(saved.snapshot) => {
                Some(Since::of(saved.snapshot, saved.image, &self.files)?)
            }
            Stage::Frozen if saved == cut.parent => {
                self.tracker.reset(&mut cut.findings, false).context("track the sandbox")?;
                cut.since
            }
            _ => None,
        };
        let has_new_image = cut.stage == Stage::Sealed { with_memory: true };
        self.release()?;
        self.tracker.settle(has_new_image);
        self.since = since;
        Ok(())
    }

    pub fn release(&mut self) -> Result<()> {
        if let Some(cut) = &mut self.cut {
            if matches!(cut.stage, Stage::Sealed { .. }) {
                disk::set_frozen(Path::new(MOUNTED), false)?;
            }
            cut.stage = Stage::Thawed;
        }
        self.container.cgroup.request_freeze(false).context("thaw the sandbox")?;
        self.container.tell_widows();
        Ok(())
    }

    /// After a restore, its connections to the outside lead nowhere.
    pub fn wake(&mut self) -> Result<()> {
        if !self.is_frozen() {
            // Its snapshot was taken unasked, so the baseline may be of any age.
            self.since = None;
        }
        self.container.cgroup.freeze()?;
        Ok(self.container.find_widows()?)
    }

    pub fn list(&self) -> Result<Listing> {
        self.listing(self.cut.as_ref().ok_or_else(out_of_turn)?)
    }

    pub fn preview(&mut self, question: &Question) -> Result<Preview> {
        // A snapshot would wait for the release that comes after this order.
        if self.is_frozen() {
            return Err(out_of_turn());
        }
        let since = self.baseline(question.parent, question.is_damaged);
        let findings = self.tracker.peek().context("inspect the sandbox")?;
        let weighed = self.weigh(question, findings, since);
        let preview = weighed.and_then(|(report, cut)| Ok(Preview(report, self.listing(&cut)?)));
        self.files.remove_snapshot(question.next)?;
        preview
    }

    /// Whatever it freezes stays so until a release.
    pub fn fingerprint(&mut self) -> Result<Sighting> {
        let sleepers = match self.cut.as_ref().filter(|_| self.is_frozen()) {
            Some(cut) => cut.sleepers.pids(),
            None => self.glance().pids(),
        };
        self.container.cgroup.freeze()?;
        let taken = self.container.fingerprint().context("take a fingerprint");
        self.container.cgroup.freeze()?;
        taken.map(|it| Sighting {
            files: it.files.encode().into(),
            processes: it.processes.encode().into(),
            sleepers,
        })
    }

    fn is_frozen(&self) -> bool {
        self.cut.as_ref().is_some_and(|cut| cut.stage != Stage::Thawed)
    }

    fn glance(&self) -> Glance {
        Glance::take(&Target { init: self.container.pid, cgroup: &self.container.cgroup.saved() })
    }

    /// If the tracker's baseline is not `parent`, some cut was never committed, and what it saw counts
    /// as unseen.
    fn baseline(&mut self, parent: Saved, is_damaged: bool) -> Option<Since> {
        self.since
            .take_if(|it| is_damaged || (it.snapshot, it.image) != (parent.snapshot, parent.image));
        if self.since.is_none() {
            self.tracker.forget_baseline();
        }
        self.since
    }

    fn weigh(
        &self,
        question: &Question,
        findings: Findings,
        since: Option<Since>,
    ) -> Result<(Report, Cut)> {
        let &Question { parent, next, is_last, .. } = question;
        let needs_image = findings.has_survivors()
            || question.has_open_jobs
            || findings.inherited() != self.pristine;
        let mut since =
            since.or_else(|| Since::of(parent.snapshot, parent.image, &self.files).ok());
        let had_older_changes = since.is_none_or(|since| since.is_behind);
        let (report, taken) = match &mut since {
            None => {
                let stir = (needs_image || parent.image.is_some()).then_some(Stir::Unwatched);
                (Report { files: Files::Changed { held: None }, stir, needs_image }, None)
            }
            Some(since) => {
                let stir = weighing::stir(&findings, since, question.streams_moved, needs_image);
                let weighing = Weighing {
                    files: &self.files,
                    tree: disk::tree(),
                    ignored: &self.ignored,
                    findings: &findings,
                    parent: parent.snapshot,
                    parent_is_linked: false,
                    is_last,
                };
                let take = || Ok((next, self.files.snapshot(disk::tree(), next)?));
                let (files, taken) = weighing.files(since, needs_image, stir, take)?;
                (Report { files, stir, needs_image }, taken)
            }
        };
        let (sleepers, stage) = (Glance::default(), Stage::Frozen);
        Ok((report, Cut { findings, parent, since, had_older_changes, taken, sleepers, stage }))
    }

    fn listing(&self, cut: &Cut) -> Result<Listing> {
        let processes = cut.findings.processes.clone();
        let Some((since, taken)) = cut.since.zip(cut.taken) else {
            return Ok(Listing { processes, ..Listing::default() });
        };
        let diff = self.files.diff(since.snapshot, taken)?;
        let missed_by_probes =
            if cut.had_older_changes { 0 } else { cut.findings.missed(&diff.files) };
        Ok(Listing {
            paths: diff.paths,
            paths_omitted: diff.paths_omitted,
            processes,
            missed_by_probes,
        })
    }

    fn remove_snapshots_but(&self, kept: SnapshotId) -> Result<()> {
        let others = self.files.snapshots()?.into_iter().filter(|&it| it != kept);
        Ok(others.into_iter().try_for_each(|other| self.files.remove_snapshot(other))?)
    }
}
