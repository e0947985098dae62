//! Looks files up in one snapshot. Its mount is attached nowhere, and so ends with this, or with the
//! daemon. No link is followed, and only directories and regular files are ever opened for reading.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString},
    fs::File,
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, SeekFrom, StatxAttributes, StatxFlags, openat},
    io::Errno,
    mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags},
};

use crate::{sys, zfs::mounts::ROOT};

const PATIENCE: Duration = Duration::from_secs(30);
/// The kernel's limit, for a value and for the list of names.
const XATTR_BYTES: usize = 64 << 10;

/// The same file has the same one in every snapshot and clone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub number: u64,
    /// Tells a file from a later one with its number.
    pub generation: u32,
}

pub struct View {
    pub name: String,
    /// The tree's root, which is below the dataset's.
    pub root: Id,
    pub top_number: u64,
    top: OwnedFd,
    _mount: OwnedFd,
}

pub struct Node {
    file: File,
    pub kind: FileType,
    pub link_count: u32,
    pub ctime: (i64, u32),
    kept: Kept,
}

/// What else a checkpoint keeps of an inode.
#[derive(PartialEq)]
struct Kept {
    mode: u16,
    owner: (u32, u32),
    flags: StatxAttributes,
    size_and_links: Option<(u64, u32)>,
    mtime: Option<(i64, u32)>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Entry {
    pub number: u64,
    pub kind: FileType,
}

impl View {
    /// ZFS refuses a mount while another of the same snapshot is being made or undone, as when forks
    /// are compared with their source.
    pub fn mount(snapshot: &str) -> io::Result<Self> {
        let start = Instant::now();
        loop {
            match Self::try_to_mount(snapshot) {
                Err(error)
                    if error.kind() == io::ErrorKind::ResourceBusy
                        && start.elapsed() < PATIENCE =>
                {
                    std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 16);
                }
                other => return other,
            }
        }
    }

    fn try_to_mount(snapshot: &str) -> io::Result<Self> {
        let context = mount::fsopen("zfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", snapshot)?;
        mount::fsconfig_set_flag(&context, "ro")?;
        mount::fsconfig_create(&context)?;
        let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NODEV;
        let mount = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        let top = read_directory(&mount)?;
        let root = identify(&top, &CString::new(ROOT)?)?;
        let top_number = rustix::fs::fstat(&top)?.st_ino;
        Ok(Self { name: snapshot.into(), root, top_number, top, _mount: mount })
    }

    /// `None` also for a file that has no name, and for those in which ZFS keeps large attributes.
    pub fn node(&self, id: Id) -> io::Result<Option<Node>> {
        let file = match sys::zfs::open_object(&self.top, id.number, id.generation) {
            // The kernel says this for every failure but a lack of memory.
            Err(error) if error.raw_os_error() == Some(libc::ESTALE) => return Ok(None),
            other => other?,
        };
        let found = rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?;
        let kind = FileType::from_raw_mode(found.stx_mode.into());
        let kept = Kept {
            mode: found.stx_mode,
            owner: (found.stx_uid, found.stx_gid),
            flags: found.stx_attributes,
            size_and_links: (kind != FileType::Directory)
                .then_some((found.stx_size, found.stx_nlink)),
            mtime: crate::keeps_mtime(kind)
                .then_some((found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec)),
        };
        let (link_count, ctime) =
            (found.stx_nlink, (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec));
        Ok((link_count > 0).then_some(Node { file, kind, link_count, ctime, kept }))
    }

    pub fn open_root(&self) -> io::Result<File> {
        Ok(openat(&self.top, ROOT, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn directory(&self, id: Id) -> io::Result<Node> {
        self.node(id)?.ok_or_else(|| io::Error::other("a directory in use is missing"))
    }
}

impl Node {
    /// In all but its data, entries and names.
    pub fn is_like(&self, other: &Self) -> io::Result<bool> {
        Ok(self.kept == other.kept && self.xattrs()? == other.xattrs()?)
    }

    pub fn entries(&self) -> io::Result<BTreeMap<CString, Entry>> {
        let mut entries = BTreeMap::new();
        for entry in Dir::new(read_directory(&self.file)?)? {
            let entry = entry?;
            if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
                entries.insert(
                    entry.file_name().into(),
                    Entry { number: entry.ino(), kind: entry.file_type() },
                );
            }
        }
        Ok(entries)
    }

    pub fn child(&self, name: &CStr) -> io::Result<Id> {
        identify(&self.file, name)
    }

    /// For a regular file.
    pub fn has_data_in(&self, ranges: &[Range<u64>]) -> io::Result<bool> {
        if ranges.is_empty() {
            return Ok(false);
        }
        let file = File::open(self.link())?;
        for range in ranges {
            match rustix::fs::seek(&file, SeekFrom::Data(range.start)) {
                Ok(data) if data < range.end => return Ok(true),
                Ok(_) | Err(Errno::NXIO) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(false)
    }

    fn xattrs(&self) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let link = self.link();
        if rustix::fs::listxattr_query(&link)? == 0 {
            return Ok(BTreeMap::new());
        }
        let (mut names, mut value) = (vec![0_u8; XATTR_BYTES], vec![0_u8; XATTR_BYTES]);
        let length = rustix::fs::listxattr(&link, &mut names[..])?;
        let read = |name: &[u8]| {
            let length = rustix::fs::getxattr(&link, name, &mut value[..])?;
            Ok((name.into(), value[..length].into()))
        };
        names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
    }

    /// It leads to this very inode, even if that is a symlink.
    fn link(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }
}

fn identify(directory: impl std::os::fd::AsFd, name: &CStr) -> io::Result<Id> {
    sys::zfs::identify(directory, name).map(|(number, generation)| Id { number, generation })
}

fn read_directory(directory: impl std::os::fd::AsFd) -> io::Result<OwnedFd> {
    Ok(openat(directory, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
