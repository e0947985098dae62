//! Pools, mounts and trees that clean up after themselves, even in a failing test.

use std::{
    ffi::CString,
    fs::{self, File},
    ops::Deref,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    ptr, thread,
};

use rustix::{
    fs::XattrFlags,
    mm::{MapFlags, ProtFlags},
    mount::{MountFlags, UnmountFlags},
};
use tempfile::TempDir;
use turnpoint_filesystem::{
    Btrfs, Error, Filesystem, PoolOptions, Progress, Result, Zfs, is_btrfs, purge,
};
use turnpoint_model::{Inode, InstanceId, SnapshotId, Tenant};

pub const MIB: u64 = 1 << 20;
pub const SMALL: PoolOptions = PoolOptions { initial_bytes: 256 * MIB, max_bytes: None };

pub struct Mount(pub PathBuf);

impl Mount {
    pub fn tmpfs(at: PathBuf, size_bytes: u64) -> Self {
        fs::create_dir_all(&at).unwrap();
        let options = CString::new(format!("size={size_bytes}")).unwrap();
        rustix::mount::mount("tmpfs", &at, "tmpfs", MountFlags::empty(), &*options).unwrap();
        Self(at)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// A state directory, and a scratch directory beside it.
pub struct Host {
    pub state: PathBuf,
    _disk: Option<Mount>,
    pub scratch: TempDir,
}

impl Host {
    /// Its state directory is never on btrfs, so its pool is an image.
    pub fn new() -> Self {
        Self::with_disk(is_btrfs(&std::env::temp_dir()).then_some(2048 * MIB))
    }

    pub fn with_disk(size_bytes: Option<u64>) -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "these tests need root: use `cargo xtask test`"
        );
        let scratch = TempDir::new().unwrap();
        let disk = scratch.path().join("disk");
        let _disk = size_bytes.map(|size_bytes| Mount::tmpfs(disk.clone(), size_bytes));
        Self { state: disk.join("state"), _disk, scratch }
    }

    pub fn open(self, options: PoolOptions) -> Pool {
        let files: Box<dyn Filesystem> = match zfs() {
            Some(dataset) => Box::new(Zfs::open(&self.state, &dataset).unwrap()),
            None => Box::new(Btrfs::open(&self.state, options).unwrap()),
        };
        Pool { files, host: self }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let purged = purge(&self.state);
        assert!(purged.is_ok() || thread::panicking(), "{purged:?}");
    }
}

pub struct Pool {
    pub files: Box<dyn Filesystem>,
    pub host: Host,
}

impl Deref for Pool {
    type Target = dyn Filesystem;

    fn deref(&self) -> &Self::Target {
        &*self.files
    }
}

impl Pool {
    pub fn new() -> Self {
        Host::new().open(SMALL)
    }

    /// A new directory outside the pool, filled by a script.
    pub fn source(&self, script: &str) -> PathBuf {
        let source = self.host.scratch.path().join(new_id::<SnapshotId>().to_string());
        fs::create_dir(&source).unwrap();
        sh(&source, script);
        source
    }

    pub fn try_import(&self, source: &Path) -> Result<SnapshotId> {
        let snapshot = new_id();
        self.import(&Tenant::default(), source, snapshot, &Progress::default()).map(|_| snapshot)
    }

    /// The message of a `BadRoot` that left nothing behind.
    pub fn refusal(&self, source: &Path) -> String {
        let before = (self.bases(), self.snapshots().unwrap());
        let result = self.try_import(source);
        assert_eq!((self.bases(), self.snapshots().unwrap()), before, "{result:?}");
        match result {
            Err(Error::BadRoot(message)) => message,
            other => panic!("{source:?} gave {other:?}"),
        }
    }

    pub fn bases(&self) -> usize {
        fs::read_dir(self.host.state.join("pool/bases")).unwrap().count()
    }

    pub fn path_of(&self, snapshot: SnapshotId) -> PathBuf {
        match zfs() {
            Some(_) => self.start(snapshot).path,
            None => self.host.state.join(format!("pool/snapshots/{snapshot}")),
        }
    }

    pub fn start(&self, from: SnapshotId) -> Instance<'_> {
        Instance::start(&**self, from)
    }

    /// A snapshot of a root tree that a script filled.
    pub fn seed(&self, script: &str) -> SnapshotId {
        let instance = self.start(self.try_import(&self.source("mkdir etc")).unwrap());
        instance.sh(script);
        instance.save()
    }
}

pub struct Instance<'a> {
    files: &'a dyn Filesystem,
    pub id: InstanceId,
    pub path: PathBuf,
}

impl<'a> Instance<'a> {
    pub fn start(files: &'a dyn Filesystem, from: SnapshotId) -> Self {
        let id = new_id();
        Self { files, id, path: files.clone_tree(from, id).unwrap().path }
    }

    pub fn sh(&self, script: &str) -> String {
        sh(&self.path, script)
    }

    pub fn save(&self) -> SnapshotId {
        let snapshot = new_id();
        self.files.snapshot(self.id, snapshot).unwrap();
        snapshot
    }

    pub fn inode(&self, path: &str) -> Inode {
        Inode(fs::symlink_metadata(self.path.join(path)).unwrap().ino())
    }

    pub fn open(&self, path: &str) -> File {
        File::options().read(true).write(true).open(self.path.join(path)).unwrap()
    }
}

/// The first byte of a file, mapped shared.
pub struct Mapping(*mut u8);

impl Mapping {
    pub fn of(file: &File) -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let address =
            unsafe { rustix::mm::mmap(ptr::null_mut(), 1, access, MapFlags::SHARED, file, 0) };
        Self(address.unwrap().cast())
    }

    pub fn store(&self, byte: u8) {
        // SAFETY: the byte is mapped writable until `self` is dropped.
        unsafe { self.0.write_volatile(byte) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made, and nothing points into it.
        let _ = unsafe { rustix::mm::munmap(self.0.cast(), 1) };
    }
}

pub fn zfs() -> Option<String> {
    std::env::var("TURNPOINT_TEST_ZFS").ok()
}

/// ZFS is tested under emulation, where each snapshot takes a good part of a second.
pub fn count(usual: usize, on_zfs: usize) -> usize {
    if zfs().is_some() { on_zfs } else { usual }
}

pub fn new_id<T: From<[u8; 12]>>() -> T {
    std::array::from_fn(|_| fastrand::u8(..)).into()
}

pub fn set_xattr(path: &Path, name: &str, value: &[u8]) {
    rustix::fs::lsetxattr(path, name, value, XattrFlags::empty()).unwrap();
}

pub fn sh(directory: &Path, script: &str) -> String {
    let output =
        Command::new("bash").args(["-euc", script]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| message.contains(part)),
        "{message:?} should mention {parts:?}"
    );
}
