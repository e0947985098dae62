//! Files that processes have in shared folders. Those are the host's: they change without us, and
//! neither a dump nor a restore may write to them.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

use prost::{
    Message,
    encoding::{DecodeContext, decode_key, skip_field},
};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};
use turnpoint_model::excerpt;
use turnpoint_wire::shim::Share;

use super::{
    Descriptor,
    locks::Lock,
    remap::{Details, FileEntry},
    tasks,
};
use crate::{Error, Result, container::share_path, criu::describe_process};

/// Of an entry for a path: its size, and its mode and what else CRIU would compare.
const COMPARED_FIELDS: [u32; 6] = [8, 10, 11, 12, 13, 14];

/// With each one's path in the sandbox.
#[derive(Default, Serialize, Deserialize)]
pub struct Shared(Vec<(Vec<u8>, Need)>);

#[derive(Default, Serialize, Deserialize)]
struct Need {
    /// If it is a program or a library, whose pages the image does not have: its size and mtime.
    content: Option<(u64, i64, i64)>,
    locks: Vec<Lock>,
}

/// Which share a path in the sandbox is in, and where in that.
pub fn locate<'a>(shares: &[Share], path: &'a Path) -> Option<(usize, &'a Path)> {
    shares
        .iter()
        .enumerate()
        .find_map(|(index, it)| Some((index, path.strip_prefix(&it.path).ok()?)))
}

impl Shared {
    /// The inner error says what could not be restored.
    pub fn read(
        cgroup: &Path,
        descriptors: &[Descriptor],
        shares: &[Share],
    ) -> io::Result<std::result::Result<Self, String>> {
        if shares.is_empty() {
            return Ok(Ok(Self::default()));
        }
        let mut links = Vec::new();
        for &pid in tasks::processes(cgroup)?.values() {
            let link = |name: &str| PathBuf::from(format!("/proc/{pid}/{name}"));
            links.extend(["cwd", "root"].map(|name| (pid, link(name), false, None)));
            for line in String::from_utf8_lossy(&fs::read(link("maps"))?).lines() {
                let hex = |text| u64::from_str_radix(text, 16).ok();
                let range = line.split_once(' ').and_then(|(range, _)| range.split_once('-'));
                let Some((Some(start), Some(end))) = range.map(|(a, b)| (hex(a), hex(b))) else {
                    continue;
                };
                let is_private = line.split(' ').nth(1).is_some_and(|access| access.ends_with('p'));
                links.push((pid, link(&format!("map_files/{start:x}-{end:x}")), is_private, None));
            }
        }
        let opened = descriptors.iter();
        links.extend(opened.map(|it| {
            (it.pid, format!("/proc/{}/fd/{}", it.pid, it.place.1).into(), false, Some(it))
        }));

        let mut needs = BTreeMap::<_, Need>::new();
        for (pid, link, is_private, descriptor) in links {
            let path = fs::read_link(&link).unwrap_or_default();
            let Some((index, below)) = locate(shares, &path) else { continue };
            let held = fs::metadata(&link)?;
            if !is_same(open(index, below).and_then(|it| it.metadata()), &held) {
                let (process, path) = (describe_process(pid).unwrap_or_default(), shown(&path));
                return Ok(Err(format!(
                    "{process} holds {path}, which is gone from its shared folder"
                )));
            }
            let need = needs.entry(path.into_os_string().into_encoded_bytes()).or_default();
            need.content = need.content.or(is_private.then(|| content(&held)));
            let info = descriptor.map(Descriptor::whole_info).transpose()?.unwrap_or_default();
            need.locks.extend(info.lines().filter_map(Lock::parse));
        }
        Ok(Ok(Self(needs.into_iter().collect())))
    }

    /// Refuses an image that no longer fits the shared folders.
    pub fn check(&self, shares: &[Share]) -> Result<()> {
        for (path, need) in &self.0 {
            let path = Path::new(OsStr::from_bytes(path));
            let Some((index, below)) = locate(shares, path) else { continue };
            let why = match open(index, below).and_then(|file| Ok((file.metadata()?, file))) {
                Err(_) => "is gone",
                Ok((now, _)) if need.content.is_some_and(|then| then != content(&now)) => {
                    "has changed since it was loaded"
                }
                // CRIU would wait for ever.
                Ok((_, file))
                    if need.locks.iter().any(|lock| lock.is_blocked(&reopening(&file))) =>
                {
                    "is locked by another process (if that is this sandbox's own, `kill` it first)"
                }
                Ok(_) => continue,
            };
            let why = format!(
                "one needs {}, in a shared folder, which {why}; put that right, or restore with `--files-only`",
                shown(path)
            );
            return Err(Error::new("restore the processes", why));
        }
        Ok(())
    }
}

/// An entry of the image's list of files that takes a shared file as it now is; `None` for any other.
pub fn fit(entry: &[u8], shares: &[Share]) -> io::Result<Option<Vec<u8>>> {
    let mut entry = FileEntry::decode(entry)?;
    let name = Details::decode(&entry.details[..])?.name;
    if locate(shares, Path::new(OsStr::from_bytes(&name))).is_none() {
        return Ok(None);
    }
    let (mut rest, mut kept) = (&entry.details[..], Vec::new());
    while !rest.is_empty() {
        let field = rest;
        let (number, kind) = decode_key(&mut rest)?;
        skip_field(kind, number, &mut rest, DecodeContext::default())?;
        if !COMPARED_FIELDS.contains(&number) {
            kept.extend(&field[..field.len() - rest.len()]);
        }
    }
    entry.details = kept;
    Ok(Some(entry.encode_to_vec()))
}

fn open(index: usize, below: &Path) -> io::Result<File> {
    beneath(&File::open(share_path(index))?, below)
}

fn beneath(folder: &File, path: &Path) -> io::Result<File> {
    let (flags, resolve) = (
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    );
    Ok(openat2(folder, Path::new(".").join(path), flags, Mode::empty(), resolve)?.into())
}

fn reopening(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn is_same(one: io::Result<Metadata>, other: &Metadata) -> bool {
    one.is_ok_and(|one| (one.dev(), one.ino()) == (other.dev(), other.ino()))
}

fn content(file: &Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

fn shown(path: &Path) -> String {
    excerpt(path.as_os_str().as_bytes(), 200)
}
