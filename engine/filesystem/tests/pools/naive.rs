//! A second opinion on a tree, from a plain walk that knows nothing of btrfs.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{
        ffi::OsStringExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use turnpoint_model::Digest;

/// All that a checkpoint promises to keep of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exact {
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: Option<(i64, i64)>,
    pub link_count: u64,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    pub content: Option<Digest>,
}

/// An inode number, and the birth time that tells its users apart.
pub type Identity = (u64, Option<SystemTime>);

#[derive(Clone, Debug)]
pub struct Found {
    pub identity: Identity,
    pub is_directory: bool,
    pub exact: Exact,
}

/// By path, with `root` as `/`.
pub fn walk(root: &Path) -> BTreeMap<PathBuf, Found> {
    let mut found = BTreeMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let file = inspect(&root.join(&path));
        if file.is_directory {
            let entries = fs::read_dir(root.join(&path)).unwrap();
            pending.extend(entries.map(|entry| path.join(entry.unwrap().file_name())));
        }
        found.insert(Path::new("/").join(path), file);
    }
    found
}

pub fn exact(root: &Path) -> BTreeMap<PathBuf, Exact> {
    walk(root).into_iter().map(|(path, file)| (path, file.exact)).collect()
}

fn inspect(path: &Path) -> Found {
    let metadata = fs::symlink_metadata(path).unwrap();
    let kind = metadata.file_type();
    let content = if kind.is_file() {
        Some(fs::read(path).unwrap())
    } else {
        fs::read_link(path).ok().map(|target| target.into_os_string().into_vec())
    };
    let exact = Exact {
        mode: metadata.mode(),
        owner: (metadata.uid(), metadata.gid()),
        mtime: (!kind.is_dir() && !kind.is_fifo())
            .then_some((metadata.mtime(), metadata.mtime_nsec())),
        link_count: if kind.is_dir() { 1 } else { metadata.nlink() },
        xattrs: xattrs(path),
        content: content.map(|bytes| Digest::of(&bytes)),
    };
    let identity = (metadata.ino(), metadata.created().ok());
    Found { identity, is_directory: kind.is_dir(), exact }
}

fn xattrs(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut buffer = [0_u8; 16 << 10];
    let length = rustix::fs::llistxattr(path, &mut buffer[..]).unwrap();
    let names = buffer[..length].to_vec();
    // A label is the host's doing.
    let names =
        names.split(|byte| *byte == 0).filter(|name| !matches!(*name, b"" | b"security.selinux"));
    names
        .map(|name| {
            let length = rustix::fs::lgetxattr(path, name, &mut buffer[..]).unwrap();
            (name.to_vec(), buffer[..length].to_vec())
        })
        .collect()
}
