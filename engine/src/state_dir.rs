//! The state directory, which only root may read, and only one daemon may serve.
//!
//! ```text
//! turnpoint.lock           marks the directory as ours, and is locked by the daemon
//! turnpoint.sock           the API
//! catalog.db               sandboxes, manifests and journals
//! catalog.reserve          space that lets a sandbox be removed from a full disk
//! fleet.json               which host it is, in which fleet, if its catalog is PostgreSQL
//! proxy.key                what the proxy's addresses are derived from
//! pool/, pool.img          trees and snapshots
//! pool.zfs                 the dataset that has them instead
//! images/IMAGE/            process images, in chunks
//! blobs/SANDBOX/DIGEST     agents' states, sessions and jobs
//! layers/TENANT/DIGEST     the cache of OCI layers
//! guests/                  microVMs that have only booted, and the memory that others map
//! instances/INSTANCE/      a shim's sockets and logs
//! ```

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    str::FromStr,
};

use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};
use turnpoint_model::{Digest, HostId, InstanceId, Name, SandboxId, Tenant};
use turnpoint_shim::Cgroup;

use crate::{Context, Error, Result};

const LOCK: &str = "turnpoint.lock";
pub const IMAGES: &str = "images";
pub const BLOBS: &str = "blobs";
pub const LAYERS: &str = "layers";
pub const GUESTS: &str = "guests";
pub const INSTANCES: &str = "instances";
const BERTHS: &str = "berths";
const CATALOG: [&str; 3] = ["catalog.db", "catalog.db-wal", "catalog.db-shm"];
const MEMBERSHIP: &str = "fleet.json";
/// The catalog that it had before it joined a fleet.
const OLD_CATALOG: &str = "catalog.old.db";
const RESERVE: &str = "catalog.reserve";
const RESERVE_BYTES: u64 = 16 << 20;
/// In a directory without the mark, these are somebody else's, and must not be purged.
const RESERVED: [&str; 12] = [
    MEMBERSHIP,
    BERTHS,
    IMAGES,
    BLOBS,
    LAYERS,
    GUESTS,
    INSTANCES,
    CATALOG[0],
    "pool",
    "pool.img",
    "pool.zfs",
    "proxy.key",
];

pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub host: HostId,
    /// The id in its catalog. Another catalog would know of none of its sandboxes, and have them removed.
    pub fleet: String,
    pub joined_unix_ms: u64,
}

impl StateDir {
    /// Makes it if need be.
    pub fn lock(path: &Path) -> Result<Self> {
        let action = || format!("make the state directory {}", path.display());
        let make = |path: &Path| fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
        path.parent()
            .map(fs::create_dir_all)
            .transpose()
            .and_then(|_| make(path))
            .context(action())?;
        if fs::metadata(path).context(action())?.permissions().mode() & 0o002 != 0 {
            return Err(Error::Exposed(path.to_owned()));
        }
        // A directory that exists keeps its mode, so each thing in it is closed by itself.
        let state = Self::lock_to_empty(path)?;
        for name in [IMAGES, BLOBS, INSTANCES] {
            make(&path.join(name)).context(action())?;
        }
        open_private(&state.catalog()).context(action())?;
        sync(path).context(action())?;
        Ok(state)
    }

    pub(crate) fn lock_to_empty(path: &Path) -> Result<Self> {
        let action = || format!("lock the state directory {}", path.display());
        if !path.join(LOCK).exists() && RESERVED.iter().any(|name| path.join(name).exists()) {
            return Err(Error::Foreign(path.to_owned()));
        }
        let path = path.canonicalize().context(action())?;
        let lock = open_private(&path.join(LOCK)).context(action())?;
        // A daemon that has just been killed may have a child that has not yet run its program.
        for _ in 0..100 {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, _lock: lock }),
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(std::time::Duration::from_millis(10))
                }
                Err(TryLockError::Error(cause)) => return Err(cause).context(action()),
            }
        }
        Err(Error::Locked(path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn catalog(&self) -> PathBuf {
        self.path.join(CATALOG[0])
    }

    pub fn membership(&self) -> Result<Option<Membership>> {
        let path = self.path.join(MEMBERSHIP);
        let read = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        read.context(format!("read {}", path.display()))
    }

    /// Durably. With `None` it is a single host's again.
    pub fn set_membership(&self, membership: Option<&Membership>) -> Result<()> {
        let (path, draft) = (self.path.join(MEMBERSHIP), self.path.join(BLOBS).join(MEMBERSHIP));
        let write = |membership| {
            fs::write(&draft, serde_json::to_vec(membership)?)?;
            fs::set_permissions(&draft, fs::Permissions::from_mode(0o600))?;
            sync(&draft).and_then(|()| fs::rename(&draft, &path))
        };
        let written = membership.map_or_else(|| fs::remove_file(&path), write);
        written.and_then(|()| sync(&self.path)).context(format!("write {}", path.display()))
    }

    /// Whether SQLite has ever been given its catalog.
    pub fn has_catalog(&self) -> bool {
        fs::metadata(self.catalog()).is_ok_and(|it| it.len() > 0)
    }

    /// Call with the catalog closed.
    pub fn retire_catalog(&self) -> Result<()> {
        let renamed = fs::rename(self.catalog(), self.path.join(OLD_CATALOG));
        renamed.and_then(|()| sync(&self.path)).context("put the old catalog aside")?;
        CATALOG.iter().try_for_each(|name| remove(&self.path.join(name)))
    }

    /// Where a container of containerd's says what it gives that sandbox.
    pub fn berth(&self, tenant: &Tenant, name: &Name) -> PathBuf {
        self.path.join(BERTHS).join(tenant.0.as_str()).join(name.as_str())
    }

    /// Sets space aside, if there is any.
    pub fn keep_reserve(&self) {
        if let Ok(file) = open_private(&self.path.join(RESERVE)) {
            let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES);
        }
    }

    /// Even a removal has to be written to the catalog before it frees anything.
    pub fn spend_reserve(&self) -> Result<()> {
        remove(&self.path.join(RESERVE))
    }

    pub(crate) fn blobs(&self, sandbox: SandboxId) -> PathBuf {
        self.path.join(BLOBS).join(sandbox.to_string())
    }

    pub fn instance(&self, instance: InstanceId) -> PathBuf {
        self.path.join(INSTANCES).join(instance.to_string())
    }

    /// The ids that name entries of one of the folders.
    pub(crate) fn list<Id: FromStr>(&self, folder: &str) -> Result<Vec<Id>> {
        let entries = fs::read_dir(self.path.join(folder)).context(format!("list {folder}"))?;
        Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    /// The parent of its instances' cgroups.
    pub(crate) fn cgroup(&self) -> Result<Cgroup> {
        let digest = Digest::of(self.path.as_os_str().as_bytes());
        Ok(Cgroup::named(&format!("turnpoint-{:.12}", digest.to_string()))?)
    }

    pub(crate) fn empty(self) -> Result<()> {
        let names = [
            &[BERTHS, IMAGES, BLOBS, LAYERS, GUESTS, INSTANCES][..],
            &CATALOG,
            &[OLD_CATALOG, MEMBERSHIP, RESERVE, "turnpoint.sock", LOCK],
        ]
        .concat();
        names.into_iter().try_for_each(|name| remove(&self.path.join(name)))
    }
}

fn open_private(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

/// Removes a file or a whole directory. Succeeds if it is gone already.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.context(format!("remove {}", path.display())),
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
