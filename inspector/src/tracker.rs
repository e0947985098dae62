//! Follows one container from cut to cut.
//!
//! ```text
//! running ─ stillness ─ prepare ─► frozen ─ inspect ─ (dump, snapshot) ─ reset ─► thawed ─ settle
//! ```

use std::{
    collections::BTreeSet, fs, io, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc,
    time::Instant,
};

use turnpoint_inspector_common::{Activity, FOREIGN, SocketOwner, Watch};
use turnpoint_model::{Digest, HeldFile, Inode, Probed, ProcessChange, Share, Stir};

use crate::{
    Inspector, Waits,
    events::Events,
    sleepers::{self, Sleeper},
    stir::{Baseline, changes, stir},
    survey::{Depth, Site, Survey},
};

/// Of the kernel's map, how much one sandbox may take.
const MAX_SOCKETS: usize = 4096;

pub struct Target {
    /// Its directory in the v2 tree.
    pub cgroup: PathBuf,
    /// That of its restartable jobs. What they do counts, but they are no survivors.
    /// `None` for a container that another runtime started, whose pid 1 is a survivor too.
    pub restartable: Option<PathBuf>,
    /// The btrfs subvolume that is its tree.
    pub volume: u64,
    pub init_pid: u32,
    pub shares: Vec<Share>,
}

impl Target {
    pub fn foreign(cgroup: PathBuf, init_pid: u32) -> Self {
        Self { cgroup, restartable: None, volume: FOREIGN, init_pid, shares: Vec::new() }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.restartable.is_none()
    }
}

pub struct Tracker {
    inspector: Arc<Inspector>,
    target: Target,
    site: Site,
    cgroup_id: u64,
    restartable_id: Option<u64>,
    /// The container as of the last cut. Without one, everything counts as changed.
    baseline: Option<Baseline>,
    /// Who slept just before this freeze, and the activity then.
    prepared: Option<(Waits, Activity)>,
    /// Who may be excused after this thaw.
    sleepers: Option<Vec<Sleeper>>,
    /// Just before the last thaw, after which every thread began its wait afresh.
    last_reset: Option<Instant>,
    /// The sockets that it has put in the kernel's map.
    sockets: Vec<u64>,
}

/// A look that found nothing changed.
pub struct Stillness(Activity);

/// What has happened since the baseline.
pub struct Findings {
    pub files: Probed,
    pub stir: Option<Stir>,
    pub processes: Vec<ProcessChange>,
    /// Where every thread slept, if all did, right up to the freeze.
    pub waits: Option<Waits>,
    /// A process that no dump would include.
    pub stranger: Option<String>,
    survey: Survey,
    events: Events,
    activity: Activity,
    /// A restore makes a socket's file anew, so no snapshot may have had the one that is gone.
    has_lost_a_bound_file: bool,
}

impl Findings {
    /// Whether anything is alive but init, or held by its namespaces.
    pub fn has_survivors(&self) -> bool {
        !self.survey.processes.is_empty() || self.survey.ipc.is_some()
    }

    /// Whether there are restartable jobs, which may act at any moment.
    pub fn has_restartable(&self) -> bool {
        self.survey.has_restartable
    }

    /// The path of a shared folder that was moved along with a folder above it.
    pub fn moved_share(&self) -> Option<&str> {
        self.survey.moved_share.as_deref()
    }

    /// For a foreign container: whether a process could change a file and not its change time.
    pub fn maps_for_writing(&self) -> bool {
        self.survey.maps_for_writing
    }

    /// A digest of the limits and priorities that init passes on to commands.
    pub fn inherited(&self) -> Option<Digest> {
        self.survey.inherited
    }

    /// The files that survivors depend on, or `None` if they cannot all be known.
    pub fn held(&self) -> Option<Vec<HeldFile>> {
        (!self.survey.holds_unknown).then(|| self.survey.held.iter().copied().collect())
    }

    /// Whether the inspector itself saw a change to a file that a survivor depends on.
    pub fn altered_held(&self) -> bool {
        self.has_lost_a_bound_file
            || self.survey.held.iter().any(|file| self.events.altered(file.inode))
    }

    /// How many of these changed files the probes should have seen, and did not.
    pub fn missed(&self, changed: &BTreeSet<Inode>) -> u64 {
        let missed = changed.iter().filter(|&&inode| !self.events.saw(inode));
        if self.files == Probed::Unknown { 0 } else { missed.count() as u64 }
    }
}

impl Tracker {
    /// It has no baseline until the first [`Self::reset`].
    pub fn new(inspector: &Arc<Inspector>, target: Target) -> io::Result<Self> {
        let cgroup_id = fs::metadata(&target.cgroup)?.ino();
        let restartable = target.restartable.as_ref().map(fs::metadata).transpose()?;
        let (restartable_id, site) = (restartable.map(|it| it.ino()), Site::open(&target)?);
        inspector.shared().add(cgroup_id, restartable_id)?;
        let tracker = Self {
            inspector: inspector.clone(),
            site,
            target,
            cgroup_id,
            restartable_id,
            baseline: None,
            prepared: None,
            sleepers: None,
            last_reset: None,
            sockets: Vec::new(),
        };
        tracker.start_period().map(|()| tracker)
    }

    pub fn forget_baseline(&mut self) {
        self.baseline = None;
    }

    /// Looks, with no freeze, whether the processes are as at the baseline and the probes have seen
    /// no file change. That proves nothing until [`Self::has_lasted`].
    pub fn stillness(&self) -> Option<Stillness> {
        let (before, baseline) = (self.activity().ok()?, self.baseline.as_ref()?);
        if (before.ran_ns, before.reached_ns)
            != (baseline.activity.ran_ns, baseline.activity.reached_ns)
        {
            return None;
        }
        let findings = self.findings(Depth::Fingerprints, || Ok(before)).ok()?;
        (findings.stir.is_none() && findings.files == Probed::Silent).then_some(Stillness(before))
    }

    /// Whether any processes that there are now are likely to need a dump. It is no ground for a
    /// verdict.
    pub fn seems_stirred(&self) -> bool {
        let stamps = |it: Activity| (it.ran_ns, it.reached_ns);
        let baseline = self.baseline.as_ref().filter(|it| !it.survey.processes.is_empty());
        baseline.is_none_or(|it| self.activity().ok().map(stamps) != Some(stamps(it.activity)))
    }

    /// With no fork or exec since the look began, it cannot have missed a process.
    pub fn has_lasted(&self, stillness: Stillness) -> bool {
        self.inspector.sees_processes() && self.activity().ok() == Some(stillness.0)
    }

    /// What has happened so far, with no freeze. It is no ground for a verdict: a process that is
    /// running may be missed.
    pub fn peek(&self) -> io::Result<Findings> {
        /// A look fails if a process ends under it.
        const LOOKS: usize = 50;
        let look = || self.findings(Depth::Whole, || self.activity());
        (1..LOOKS).find_map(|_| look().ok()).map_or_else(look, Ok)
    }

    /// A whole cut with no freeze, for a foreign container. Whatever happens during it counts both for this
    /// turn and for the next. Also returns what `meanwhile` does, and whether all slept throughout.
    pub fn cut_in_passing<T>(
        &mut self,
        meanwhile: impl FnOnce() -> T,
    ) -> io::Result<(Findings, T, bool)> {
        self.start_period()?;
        let before = self.activity()?;
        let is_asleep = Waits::observe(&self.target).is_some();
        let (done, looked) = (meanwhile(), self.peek());
        self.baseline = None;
        let mut findings = looked?;
        let mut survey = std::mem::take(&mut findings.survey);
        survey.opaque |= !self.watch_sockets(&survey);
        findings.survey.held.clone_from(&survey.held);
        findings.survey.maps_for_writing = survey.maps_for_writing;
        self.inspector.drained().events.insert(self.cgroup_id, Events::default());
        let is_settled = is_asleep && self.activity()? == before;
        if !is_settled {
            findings.stir.get_or_insert(Stir::Ran);
        }
        self.baseline = Some(Baseline { survey, activity: before, is_settled });
        Ok((findings, done, is_settled))
    }

    /// Call just before a freeze. From here on every task counts as a survivor.
    pub fn prepare(&mut self) -> io::Result<()> {
        self.start_period()?;
        let activity = self.activity()?;
        self.prepared = Waits::observe(&self.target).map(|waits| (waits, activity));
        Ok(())
    }

    /// Call while frozen.
    pub fn inspect(&mut self) -> io::Result<Findings> {
        let activity = self.activity()?;
        let undisturbed = self.prepared.take().filter(|(_, before)| *before == activity);
        let findings = self.findings(Depth::Whole, || self.activity())?;
        Ok(Findings { waits: undisturbed.map(|(waits, _)| waits), ..findings })
    }

    /// Makes what `findings` saw the baseline, and leaves them only their account of the turn.
    /// Call while frozen, and after any dump.
    pub fn reset(&mut self, findings: &mut Findings, image_is_of_this_cut: bool) -> io::Result<()> {
        self.baseline = None;
        let mut survey = std::mem::take(&mut findings.survey);
        survey.opaque |= !self.watch_sockets(&survey);
        self.start_period()?;
        self.inspector.drained().events.insert(self.cgroup_id, Events::default());
        let mut activity = self.activity()?;
        if !image_is_of_this_cut {
            // A timer's signal may have come during the freeze, and no image has it.
            activity.reached_ns = findings.activity.reached_ns;
        }
        self.baseline = Some(Baseline { survey, activity, is_settled: false });
        let began = self.last_reset.replace(Instant::now());
        self.sleepers =
            findings.waits.as_ref().and_then(|waits| waits.sleepers(&self.target, began));
        Ok(())
    }

    /// Call just after the thaw, before any command may start.
    pub fn settle(&mut self, image_is_of_this_cut: bool) {
        let Some(sleepers) = self.sleepers.take().filter(|sleepers| !sleepers.is_empty()) else {
            return;
        };
        let settled = || sleepers::settled(&sleepers, image_is_of_this_cut);
        // The second look shows that the stamp is from the stir, and not from a run after it.
        let (true, Ok(now), true) = (settled(), self.activity(), settled()) else { return };
        let mut shared = self.inspector.drained();
        if let (Some(baseline), Some(events)) =
            (&mut self.baseline, shared.events.get_mut(&self.cgroup_id))
            && (Activity { ran_ns: now.ran_ns, ..baseline.activity }) == now
            && events.net(&BTreeSet::new()) == Probed::Silent
        {
            (baseline.activity, baseline.is_settled) = (now, true);
            events.ran.clear();
            drop(shared);
            // A failure costs only the names of the processes that run next.
            let _ = self.start_period();
        }
    }

    /// `activity` is asked for last, and must hold for all of the look.
    fn findings(
        &self,
        depth: Depth,
        activity: impl FnOnce() -> io::Result<Activity>,
    ) -> io::Result<Findings> {
        let survey = Survey::take(&self.site, depth)?;
        let events =
            self.inspector.drained().events.get(&self.cgroup_id).cloned().unwrap_or_default();
        let activity = activity()?;
        let whole = |baseline: &&Baseline| baseline.activity.lost_ns == activity.lost_ns;
        let files = match self.baseline.as_ref().filter(whole) {
            Some(_) if self.inspector.sees_files() => events.net(&survey.unnamed),
            _ => Probed::Unknown,
        };
        let (stir, processes) = match &self.baseline {
            Some(baseline) => {
                let changes = changes(&baseline.survey, &survey, &events);
                let watched = self.inspector.sees_processes().then_some(activity);
                (stir(baseline, &survey, watched, &changes), changes)
            }
            None => (Some(Stir::Unwatched), Vec::new()),
        };
        let stranger = survey.stranger(self.target.init_pid).map(|process| process.name.clone());
        let has_lost_a_bound_file =
            self.baseline.as_ref().is_some_and(|it| !it.survey.bound.is_subset(&survey.bound));
        Ok(Findings {
            has_lost_a_bound_file,
            files,
            stir,
            processes,
            waits: None,
            stranger,
            survey,
            events,
            activity,
        })
    }

    /// Stamps are only ever compared for equality. A probe that was skipped might have moved any.
    fn activity(&self) -> io::Result<Activity> {
        let stamps = self.inspector.shared().activity.get(&self.cgroup_id, 0);
        let (mut activity, skipped) =
            (stamps.map_err(io::Error::other)?, self.inspector.skipped_runs()?);
        let Activity { spawned_ns, ran_ns, reached_ns, lost_ns } = &mut activity;
        [spawned_ns, ran_ns, reached_ns, lost_ns].into_iter().for_each(|stamp| *stamp += skipped);
        Ok(activity)
    }

    /// Tasks that exist now become survivors, and events that were sent once are sent again.
    fn start_period(&self) -> io::Result<()> {
        let watch =
            Watch { volume: self.target.volume, cut_ns: kernel_time_ns(), ..Watch::default() };
        self.inspector.shared().watches.insert(self.cgroup_id, watch, 0).map_err(io::Error::other)
    }

    /// Returns whether there was room for all.
    fn watch_sockets(&mut self, survey: &Survey) -> bool {
        self.forget_sockets();
        let mut shared = self.inspector.shared();
        for (&socket, &pid) in &survey.sockets {
            let owner = SocketOwner { cgroup: self.cgroup_id, pid: pid.into() };
            if survey.sockets.len() > MAX_SOCKETS
                || shared.sockets.insert(socket, owner, 0).is_err()
            {
                shared.socket_limits_reached += 1;
                return false;
            }
            self.sockets.push(socket);
        }
        true
    }

    fn forget_sockets(&mut self) {
        let mut shared = self.inspector.shared();
        self.sockets.drain(..).for_each(|socket| _ = shared.sockets.remove(&socket));
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.forget_sockets();
        self.inspector.shared().remove(self.cgroup_id, self.restartable_id);
    }
}

/// The clock that the probes read, which no time namespace shifts.
fn kernel_time_ns() -> u64 {
    let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let offset =
        offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let offset_ns = offset
        .split_whitespace()
        .flat_map(str::parse::<i64>)
        .fold(0, |sum, part| sum * 1_000_000_000 + part);
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec - offset_ns) as u64
}
