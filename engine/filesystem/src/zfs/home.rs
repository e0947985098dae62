//! The one dataset that a state directory makes under the user's, and the record that ties the two:
//!
//! ```text
//! <state>/pool.zfs    {"format": 1, "dataset": "tank/agents/turnpoint-0123456789ab"}
//! ```
//!
//! The dataset names its state directory in turn, so a copy of that cannot claim it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use turnpoint_model::excerpt;

use super::helper::{Helpers, zfs};
use crate::{
    Error, Result,
    context::{Context, shown, unless_missing},
};

const RECORD: &str = "pool.zfs";
/// The dataset may not have been made yet.
const PARTIAL_RECORD: &str = "pool.zfs.partial";
const FORMAT: u32 = 1;
const OWNER: &str = "turnpoint:state";
/// ZFS allows 255 bytes, and the longest that is added to this takes 145.
const MAX_PARENT_BYTES: usize = 100;
/// The first with id-mapped mounts, and a count of each dataset's log records.
const OLDEST_VERSION: [u32; 2] = [2, 2];
/// What must not be inherited. All else is, such as compression and encryption.
const PROPERTIES: [&str; 12] = [
    "mountpoint=legacy",
    "atime=off",
    "sync=standard",
    "xattr=sa",
    "acltype=posix",
    "readonly=off",
    "exec=on",
    "setuid=on",
    "casesensitivity=sensitive",
    "normalization=none",
    "utf8only=off",
    "com.sun:auto-snapshot=false",
];

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    #[serde(default)]
    dataset: String,
}

pub struct Home {
    pub dataset: String,
    pub helpers: Helpers,
}

/// The dataset under which a state directory keeps its files, if it keeps them on ZFS.
pub fn chosen_dataset(state_dir: &Path) -> Result<Option<String>> {
    Ok(find(state_dir)?.and_then(|(_, it)| Some(it.rsplit_once('/')?.0.into())))
}

/// Whether this host could keep files under `parent`. Returns the version of OpenZFS.
pub fn check(parent: &str) -> Result<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.: /".contains(c);
    if parent.len() > MAX_PARENT_BYTES
        || !parent.starts_with(|c: char| c.is_ascii_alphabetic())
        || !parent.chars().all(is_allowed)
        || parent.split('/').any(|part| matches!(part, "" | "." | ".."))
    {
        return Err(Error::Unfit(format!(
            "\"{}\" is not the name of a ZFS dataset; give one such as tank/agents, of up to \
             {MAX_PARENT_BYTES} bytes",
            excerpt(parent.as_bytes(), 120)
        )));
    }
    let version = fs::read_to_string("/sys/module/zfs/version").map_err(|_| {
        Error::Unfit("ZFS is not loaded; install OpenZFS, and run `modprobe zfs`".into())
    })?;
    let version = version.trim();
    if version.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).lt(OLDEST_VERSION) {
        return Err(Error::Unfit(format!("OpenZFS is {version}; install 2.2 or later")));
    }
    match Helpers::new(parent, None).get(parent, ["type"]) {
        Ok([kind]) if kind == "filesystem" => {}
        Ok(_) => return Err(Error::Unfit(format!("{parent} is a volume; choose a filesystem"))),
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            return Err(Error::Unfit(format!(
                "there is no dataset {parent}; import its pool, or run `zfs create {parent}`"
            )));
        }
        Err(cause) => return Err(cause).doing(|| format!("reach {parent}")),
    }
    zfs(&["version"]).doing(|| "use ZFS".into())?;
    Ok(version.into())
}

impl Home {
    /// Makes it if there is none.
    pub fn open(state_dir: &Path, parent: &str) -> Result<Self> {
        check(parent)?;
        let [record, partial] = [RECORD, PARTIAL_RECORD].map(|name| state_dir.join(name));
        let (path, dataset) = match find(state_dir)? {
            Some(found) => found,
            None => {
                let dataset = format!("{parent}/turnpoint-{:012x}", fastrand::u64(..) >> 16);
                write(&partial, &dataset).on("write", &partial)?;
                (partial.clone(), dataset)
            }
        };
        let home = Self::at(&path, dataset)?;
        if !home.exists(state_dir)? {
            if path == record {
                return Err(Error::Unfit(format!(
                    "the dataset {}, which had every checkpoint's files, is gone; bring it back, or \
                     start afresh with `turnpoint purge --yes`",
                    home.dataset
                )));
            }
            let owner = format!("{OWNER}={}", shown(state_dir));
            let options = PROPERTIES.into_iter().chain([&*owner]).flat_map(|it| ["-o", it]);
            let made = zfs(&[&["create"], &*Vec::from_iter(options), &[&home.dataset]].concat());
            made.inspect_err(|_| _ = fs::remove_file(&partial))
                .doing(|| format!("make a dataset under {parent}"))?;
        }
        if path == record {
            return Ok(home);
        }
        fs::rename(&partial, &record)
            .and_then(|()| File::open(state_dir)?.sync_all())
            .on("write", &record)?;
        drop(home.helpers);
        Self::at(&record, home.dataset)
    }

    /// `None` if the state directory has no dataset, or that is gone from its pool.
    pub fn existing(state_dir: &Path) -> Result<Option<Self>> {
        let Some((path, dataset)) = find(state_dir)? else { return Ok(None) };
        check(dataset.split('/').next().unwrap_or_default())?;
        let home = Self::at(&path, dataset)?;
        Ok(home.exists(state_dir)?.then_some(home))
    }

    pub fn forget(state_dir: &Path) -> Result<()> {
        let paths = [RECORD, PARTIAL_RECORD].map(|name| state_dir.join(name));
        paths.iter().try_for_each(|path| unless_missing(fs::remove_file(path)).on("remove", path))
    }

    /// Waits for what an earlier daemon's helpers are still doing.
    fn at(record: &Path, dataset: String) -> Result<Self> {
        let file = File::open(record).on("open", record)?;
        file.lock().and_then(|()| file.unlock()).on("lock", record)?;
        Ok(Self { helpers: Helpers::new(&dataset, Some(record.into())), dataset })
    }

    fn exists(&self, state_dir: &Path) -> Result<bool> {
        let (dataset, ours) = (&self.dataset, shown(state_dir));
        match self.helpers.get(dataset, [OWNER]) {
            Ok([owner]) if owner == ours => Ok(true),
            Ok([owner]) => Err(Error::Unfit(format!(
                "the dataset {dataset} belongs to the state directory \"{owner}\"; if that was moved \
                 here, run `zfs set {OWNER}={ours} {dataset}`"
            ))),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            Err(cause) => Err(cause).doing(|| format!("reach {dataset}")),
        }
    }
}

/// The record's path, and its dataset.
fn find(state_dir: &Path) -> Result<Option<(PathBuf, String)>> {
    for name in [RECORD, PARTIAL_RECORD] {
        let path = state_dir.join(name);
        let record = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            other => serde_json::from_slice(&other.on("read", &path)?),
        };
        // A partial one that cannot be read was cut short before anything was made.
        if record.is_err() && name == PARTIAL_RECORD {
            continue;
        }
        let Record { format, dataset } = record.on("read", &path)?;
        if format > FORMAT {
            let path = shown(&path);
            return Err(Error::Unfit(format!(
                "{path} is from a newer Turnpoint; upgrade to use it"
            )));
        }
        return Ok(Some((path, dataset)));
    }
    Ok(None)
}

fn write(path: &Path, dataset: &str) -> io::Result<()> {
    let file = File::create(path)?;
    serde_json::to_writer(&file, &Record { format: FORMAT, dataset: dataset.into() })?;
    file.sync_all()?;
    path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}
