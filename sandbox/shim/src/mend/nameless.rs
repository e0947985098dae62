//! The attributes of what is open but in no snapshot: deleted files, pipes and files in memory.
//! CRIU rounds their times, and drops their extended attributes and some of their modes.

use std::{
    collections::HashSet,
    fs::{self, Metadata, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::Path,
};

use rustix::fs::{
    AtFlags, CWD, Timespec, Timestamps, XattrFlags, getxattr, listxattr, setxattr, utimensat,
};
use serde::{Deserialize, Serialize};

use super::{Descriptor, tasks};

/// The most that the kernel allows for a value, and for a list of names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Nameless(Vec<Attributes>);

#[derive(Serialize, Deserialize)]
struct Attributes {
    /// In the sandbox.
    pid: i32,
    way: Way,
    mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

/// How a process has it.
#[derive(Serialize, Deserialize)]
enum Way {
    /// Below its folder in `/proc`.
    Link(String),
    /// The kernel may join or split mappings, so only an address in one is kept.
    Mapping(u64),
}

impl Nameless {
    pub fn read(cgroup: &Path, descriptors: &[Descriptor]) -> io::Result<Self> {
        let mut ways = Vec::new();
        for open in descriptors {
            let name = open.target.as_os_str().as_encoded_bytes();
            if open.is("pipe:") || open.is("/dev/pts/") || name.ends_with(b" (deleted)") {
                ways.push((open.place.0, open.pid, Way::Link(format!("fd/{}", open.place.1))));
            }
        }
        for (inner_pid, pid) in tasks::processes(cgroup)? {
            ways.push((inner_pid, pid, Way::Link("cwd".into())));
            let deleted = deleted_mappings(pid)?.into_iter();
            ways.extend(deleted.map(|(start, _)| (inner_pid, pid, Way::Mapping(start))));
        }
        let (mut met, mut all) = (HashSet::new(), Vec::new());
        for (pid, host_pid, way) in ways {
            let path = way.path(host_pid)?;
            let file = fs::metadata(&path)?;
            let has_no_name = file.nlink() == 0 || is_pipe_or_terminal(&file, &path);
            if has_no_name && met.insert((file.dev(), file.ino())) {
                let (owner, mtime) = ((file.uid(), file.gid()), (file.mtime(), file.mtime_nsec()));
                let (mode, extended) = (file.mode(), extended(&path)?);
                all.push(Attributes { pid, way, mode, owner, mtime, extended });
            }
        }
        Ok(Self(all))
    }

    pub fn apply(&self, cgroup: &Path) -> io::Result<()> {
        let processes = tasks::processes(cgroup)?;
        for Attributes { pid, way, mode, owner, mtime, extended } in &self.0 {
            let path = way.path(*processes.get(pid).ok_or(io::ErrorKind::NotFound)?)?;
            let file = fs::metadata(&path)?;
            if (file.uid(), file.gid()) != *owner {
                std::os::unix::fs::chown(&path, Some(owner.0), Some(owner.1))?;
            }
            for (name, value) in extended {
                setxattr(&path, &name[..], value, XattrFlags::empty())?;
            }
            if fs::metadata(&path)?.mode() != *mode {
                fs::set_permissions(&path, Permissions::from_mode(*mode))?;
            }
            if file.is_file() {
                let time = Timespec { tv_sec: mtime.0, tv_nsec: mtime.1 };
                let times = Timestamps { last_access: time, last_modification: time };
                utimensat(CWD, &path, &times, AtFlags::empty())?;
            }
        }
        Ok(())
    }
}

impl Way {
    fn path(&self, pid: i32) -> io::Result<String> {
        let address = match self {
            Self::Link(link) => return Ok(format!("/proc/{pid}/{link}")),
            Self::Mapping(address) => *address,
        };
        let around = deleted_mappings(pid)?.into_iter().find(|it| (it.0..it.1).contains(&address));
        let (start, end) = around.ok_or(io::ErrorKind::NotFound)?;
        Ok(format!("/proc/{pid}/map_files/{start:x}-{end:x}"))
    }
}

fn is_pipe_or_terminal(file: &Metadata, path: &str) -> bool {
    let is_named = || fs::read_link(path).is_ok_and(|target| target.is_absolute());
    file.file_type().is_char_device() || file.file_type().is_fifo() && !is_named()
}

/// Shared memory reads as deleted too, but has no attributes that a program could ask for.
fn deleted_mappings(pid: i32) -> io::Result<Vec<(u64, u64)>> {
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    let range = |line: &str| {
        let mut words = line.strip_suffix(" (deleted)")?.split_whitespace();
        let (start, end) = words.next()?.split_once('-')?;
        let name = words.nth(4)?;
        let range = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
        let is_memory = ["/SYSV", "/dev/zero", "/memfd:/dev/zero", "/[aio]"]
            .iter()
            .any(|it| name.starts_with(it));
        (!is_memory).then_some(range)
    };
    Ok(String::from_utf8_lossy(&maps).lines().filter_map(range).collect())
}

fn extended(path: &str) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = vec![0; MAX_ATTRIBUTE_BYTES];
    let length = listxattr(path, &mut names[..]).unwrap_or(0);
    // The host's security module labels each file by itself.
    let is_kept =
        |name: &&[u8]| name.starts_with(b"user.") || name.starts_with(b"system.posix_acl");
    let read = |name: &[u8]| {
        let mut value = vec![0; MAX_ATTRIBUTE_BYTES];
        let length = getxattr(path, name, &mut value[..])?;
        Ok((name.to_vec(), value[..length].to_vec()))
    };
    names[..length].split(|&byte| byte == 0).filter(is_kept).map(read).collect()
}
