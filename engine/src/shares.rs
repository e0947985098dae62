//! Finds what has changed in a sandbox's writable shared folders, which no restore undoes.
//!
//! A change is known by its change time, so the host's own are found too. A removal has none, so
//! the names in each folder are remembered from one look to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::time::{ClockId, clock_getres};
use turnpoint_model::{PathChange, PathChangeKind, Share};

const MAX_NAMES: usize = 1_000_000;
const MAX_REMOVALS: usize = 100_000;
const MAX_LISTED: usize = 1000;
/// A folder that changed this shortly before it was read may change again with the same time.
const SETTLING: Duration = Duration::from_secs(2);

/// Each path here is the host's.
#[derive(Default)]
pub struct Shares {
    folders: BTreeMap<PathBuf, Folder>,
    /// With a time that is no earlier than the removal.
    removed: BTreeMap<PathBuf, SystemTime>,
    is_partial: bool,
    /// Nothing is known of removals before this.
    first_look: Option<SystemTime>,
}

struct Folder {
    changed: SystemTime,
    is_settled: bool,
    /// With whether each is a folder.
    names: BTreeMap<OsString, bool>,
}

#[derive(Default)]
pub struct SharedChanges {
    /// By their paths in the sandbox.
    pub paths: Vec<PathChange>,
    pub has_more: bool,
}

impl Shares {
    /// It reads only the folders that have changed since the last look.
    pub fn look(&mut self, shares: &[Share]) {
        let (mut known, mut count) = (std::mem::take(&mut self.folders), 0);
        let mut pending = Vec::from_iter(writable(shares).map(|share| PathBuf::from(&share.host)));
        self.is_partial = false;
        self.first_look.get_or_insert_with(SystemTime::now);
        while let Some(path) = pending.pop() {
            let Some(folder) = self.read(&path, known.remove(&path)) else { continue };
            count += folder.names.len();
            if count > MAX_NAMES {
                self.is_partial = true;
                return;
            }
            pending.extend(folder.names.iter().filter(|it| *it.1).map(|(name, _)| path.join(name)));
            self.folders.insert(path, folder);
        }
    }

    pub fn changes_since(&mut self, shares: &[Share], unix_ms: u64) -> SharedChanges {
        self.look(shares);
        // A file's times may be a tick behind the clock.
        let tick = Duration::from_nanos(clock_getres(ClockId::RealtimeCoarse).tv_nsec as u64);
        let since = UNIX_EPOCH + Duration::from_millis(unix_ms).saturating_sub(tick);
        let removed = self.removed.iter().filter(|(_, time)| **time >= since);
        let mut found =
            BTreeMap::from_iter(removed.map(|(path, _)| (path.clone(), PathChangeKind::Removed)));
        let entries =
            self.folders.iter().flat_map(|(path, it)| it.names.keys().map(|name| path.join(name)));
        let mut folders = Vec::new();
        for path in entries.chain(writable(shares).map(|share| PathBuf::from(&share.host))) {
            let Some(file) = fs::symlink_metadata(&path).ok().filter(|it| changed(it) >= since)
            else {
                continue;
            };
            let is_new = file.created().is_ok_and(|born| born >= since);
            folders.extend((file.is_dir() && !is_new).then(|| path.clone()));
            found.insert(
                path,
                if is_new { PathChangeKind::Added } else { PathChangeKind::Modified },
            );
        }
        // A folder is named unless entries that came or went explain its time, and no removal from it
        // can have been missed.
        let saw_all = self.removed.len() < MAX_REMOVALS
            && self.first_look.is_some_and(|first| first <= since + tick);
        let explaining =
            found.iter().filter(|(_, kind)| saw_all && **kind != PathChangeKind::Modified);
        let explained =
            BTreeSet::from_iter(explaining.filter_map(|(it, _)| Some(it.parent()?.to_owned())));
        folders.iter().filter(|it| explained.contains(*it)).for_each(|it| _ = found.remove(it));

        let inside = found.iter().filter_map(|(path, &kind)| {
            let inside =
                |it: &Share| Some(Path::new(&it.path).join(path.strip_prefix(&it.host).ok()?));
            let path = writable(shares).find_map(inside)?.into_os_string().into_encoded_bytes();
            Some(PathChange { path, kind })
        });
        let has_more = self.is_partial || found.len() > MAX_LISTED;
        SharedChanges { paths: inside.take(MAX_LISTED).collect(), has_more }
    }

    fn read(&mut self, path: &Path, known: Option<Folder>) -> Option<Folder> {
        let now = SystemTime::now();
        let changed = changed(&fs::symlink_metadata(path).ok().filter(Metadata::is_dir)?);
        if known.as_ref().is_some_and(|known| known.is_settled && known.changed == changed) {
            return known;
        }
        let entries = fs::read_dir(path).inspect_err(|_| self.is_partial = true).ok()?.flatten();
        let entries =
            entries.map(|it| (it.file_name(), it.file_type().is_ok_and(|it| it.is_dir())));
        let names = BTreeMap::from_iter(entries.take(MAX_NAMES + 1));
        let latest = fs::symlink_metadata(path).map_or(now, |after| self::changed(&after));
        for (name, _) in known.into_iter().flat_map(|known| known.names) {
            // One that there is no room for still shows as a change to its folder.
            if !names.contains_key(&name) && self.removed.len() < MAX_REMOVALS {
                self.removed.insert(path.join(name), latest);
            }
        }
        Some(Folder { changed, is_settled: changed + SETTLING < now, names })
    }
}

fn writable(shares: &[Share]) -> impl Iterator<Item = &Share> {
    shares.iter().filter(|share| !share.read_only)
}

fn changed(file: &Metadata) -> SystemTime {
    UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
}
