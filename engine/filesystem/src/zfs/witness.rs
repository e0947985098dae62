//! The second witness, without syncing the pool.
//!
//! A change is either on disk, where the dataset's `written` shows it, or in an open transaction
//! group. Then it has a record waiting for the dataset's intent log, which `syncfs` commits by
//! itself, and counts. A record is dropped uncounted only once its group is on disk, so `written` is
//! read last. No manual promises this, so it is tried on each pool, and a sync serves where the trial
//! fails.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{XattrFlags, fsetxattr, fstatvfs, syncfs};
use turnpoint_zfs::Request;

use super::helper::Helpers;

/// A group may reach the disk by itself, and spoil one.
const TRIALS: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct Witness {
    /// What `written` is when only the log's header has changed. Any file's change adds to that.
    floor_bytes: u64,
    log_is_whole: bool,
}

/// A mounted dataset, and ZFS's running counts for it.
pub struct Gauge {
    files: PathBuf,
    counts: PathBuf,
}

#[derive(Clone, Copy)]
pub struct Counts {
    commits: u64,
    records: u64,
    pub bytes: u64,
}

impl Gauge {
    pub fn of(helpers: &Helpers, dataset: &str, files: PathBuf) -> io::Result<Self> {
        let (pool, id) = (dataset.split('/').next(), helpers.number(dataset, "objsetid")?);
        let counts = format!("/proc/spl/kstat/zfs/{}/objset-{id:#x}", pool.unwrap_or_default());
        Ok(Self { files, counts: counts.into() })
    }

    pub fn files(&self) -> &Path {
        &self.files
    }

    pub fn read(&self) -> Option<Counts> {
        let table = fs::read_to_string(&self.counts).ok()?;
        let count = |name| {
            let mut rows = table.lines().map(|row| row.split_whitespace());
            rows.find_map(|mut row| (row.next()? == name).then(|| row.last()?.parse().ok())?)
        };
        let [commits, records, bytes] =
            ["zil_commit_count", "zil_itx_count", "nwritten"].map(count);
        Some(Counts { commits: commits?, records: records?, bytes: bytes? })
    }

    /// Hands mapped pages to ZFS, which a snapshot would otherwise lack, and commits the log. The
    /// first commit after a mount starts that log, and waits for the pool.
    ///
    /// It fails if the dataset is full, since ZFS then passes over those pages without a word.
    pub fn commit(&self) -> io::Result<Option<Counts>> {
        let files = File::open(&self.files)?;
        let has_room = || fstatvfs(&files).map(|space| space.f_bavail > 0);
        if !has_room()? || !syncfs(&files).and_then(|()| has_room())? {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(self.read())
    }
}

impl Witness {
    /// On a dataset that is fresh from `snapshot`, and is of no use afterwards.
    pub fn try_on(
        helpers: &Helpers,
        gauge: &Gauge,
        [dataset, snapshot]: [&str; 2],
    ) -> io::Result<Self> {
        let written = || {
            helpers.run(Request::Sync)?;
            helpers.number(dataset, &format!("written@{snapshot}"))
        };
        let floor_bytes = gauge.commit().and_then(|_| written())?;
        fs::set_permissions(&gauge.files, Permissions::from_mode(0o700))?;
        if written()? <= floor_bytes {
            return Ok(Self::default());
        }
        let file = File::create(gauge.files.join("trial"))?;
        let changes: [&dyn Fn(u8) -> io::Result<()>; 3] = [
            &|byte| file.write_all_at(&[byte], 0),
            &|byte| file.set_permissions(Permissions::from_mode(byte.into())),
            // Only a pool with the feature `zilsaxattr` logs these.
            &|byte| Ok(fsetxattr(&file, "user.trial", &[byte], XattrFlags::empty())?),
        ];
        let is_logged = |change: &dyn Fn(u8) -> io::Result<()>, byte| {
            let records = || gauge.commit().ok()?.map(|counts| counts.records);
            let (before, changed, after) = (records(), change(byte), records());
            changed.is_ok() && before.is_some() && after > before
        };
        let log_is_whole =
            changes.into_iter().all(|change| (0..TRIALS).any(|it| is_logged(change, it as u8)));
        Ok(Self { floor_bytes, log_is_whole })
    }

    pub fn needs_no_sync(&self) -> bool {
        self.log_is_whole
    }

    /// `baseline` is a commit's counts from before `snapshot` was taken, or from when the tree was last
    /// found to be like it. One that is missing is filled in.
    pub fn has_moved(
        &self,
        helpers: &Helpers,
        (gauge, baseline): (&Gauge, &mut Option<Counts>),
        [dataset, snapshot]: [&str; 2],
    ) -> io::Result<bool> {
        let differs = |now: Option<Counts>| {
            now.zip(*baseline)
                .is_some_and(|(now, then)| (now.records, now.bytes) != (then.records, then.bytes))
        };
        let before = gauge.read();
        if differs(before) {
            return Ok(true);
        }
        let after = match gauge.commit() {
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull => return Ok(true),
            other => other?,
        };
        if differs(after) {
            return Ok(true);
        }
        // With `sync=disabled` there is no commit.
        let has_committed =
            before.zip(after).is_some_and(|(before, after)| after.commits > before.commits);
        if !(self.log_is_whole && has_committed && baseline.is_some()) {
            helpers.run(Request::Sync)?;
        }
        let has_moved = helpers.number(dataset, &format!("written@{snapshot}"))? > self.floor_bytes;
        if !has_moved {
            *baseline = after;
        }
        Ok(has_moved)
    }
}
