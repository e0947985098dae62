//! Finds a foreign container's cgroup, and refuses one whose insides cannot be seen.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use turnpoint_model::excerpt;
use turnpoint_shim::Cgroup;

use crate::{Context, Error, Result};

/// How the names start of programs that run a kernel of their own, or serve one.
const OWN_KERNELS: [&str; 9] = [
    "runsc",
    "gvisor",
    "containerd-shim-runsc",
    "containerd-shim-kata",
    "qemu-system",
    "cloud-hypervisor",
    "firecracker",
    "stratovirt",
    "virtiofsd",
];
const SHORT_ID_CHARACTERS: usize = 12;

pub enum Subject {
    Cgroup(String),
    Process(u32),
    Container(String),
}

impl Subject {
    pub(super) fn cgroup(&self) -> Result<PathBuf> {
        let root = Cgroup::unified_root()?;
        let below = |path: &str| root.join(path.trim_start_matches('/'));
        let found = match self {
            Self::Cgroup(path) if Path::new(path).starts_with(&root) => path.into(),
            Self::Cgroup(path) => below(path),
            Self::Process(pid) => {
                let listed = fs::read_to_string(format!("/proc/{pid}/cgroup"))
                    .map_err(|_| unfit(format!("there is no process {pid}")))?;
                below(listed.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default())
            }
            Self::Container(id) => match &named_after(id, &root)[..] {
                [one] => one.clone(),
                all => {
                    let id = excerpt(id.as_bytes(), 80);
                    return Err(unfit(format!(
                        "{} cgroups are named after \"{id}\"; give `--pid`",
                        all.len()
                    )));
                }
            },
        };
        let real = found
            .canonicalize()
            .ok()
            .filter(|it| it.starts_with(&root) && it.join("cgroup.events").exists());
        real.ok_or_else(|| {
            unfit(format!(
                "{:.300} is no container's cgroup in the v2 tree",
                found.display().to_string()
            ))
        })
    }
}

fn named_after(id: &str, folder: &Path) -> Vec<PathBuf> {
    let is_it = |name: &str| {
        let is_start = |word: &str| id.len() >= SHORT_ID_CHARACTERS && word.starts_with(id);
        name == id || !name.contains("conmon") && name.split(['-', '.', ':', '_']).any(is_start)
    };
    let found = children(folder).map(|child| {
        match is_it(&child.file_name().unwrap_or_default().to_string_lossy()) {
            true => vec![child],
            false => named_after(id, &child),
        }
    });
    found.flatten().collect()
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path())
}

/// Its pid 1, or else its lowest. Fails unless the probes and a listing of its root would see all that it does.
pub fn first_process(cgroup: &Path) -> Result<u32> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).context("list its processes")?;
    let members = Vec::from_iter(listed.lines().flat_map(str::parse::<u32>));
    if members.iter().any(|&pid| has_a_kernel(pid)) {
        return Err(unfit(
            "it runs a kernel of its own, as gVisor and Kata do, and the probes cannot see into that",
        ));
    }
    let is_populated = |it: PathBuf| {
        fs::read_to_string(it.join("cgroup.events")).is_ok_and(|it| it.contains("populated 1"))
    };
    if children(cgroup).any(is_populated) {
        return Err(unfit(
            "it has processes in cgroups below its own; name one container, and not a pod",
        ));
    }
    let is_first = |pid: u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
    };
    let first = members.iter().copied().min_by_key(|&pid| (!is_first(pid), pid));
    let first = first.ok_or_else(|| unfit("it has no process"))?;
    let identity = |path: String| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    if identity(format!("/proc/{first}/root")) == identity("/".into()) {
        return Err(unfit("its root is the host's, so its files cannot be told from others"));
    }
    if fs::read_link(format!("/proc/{first}/root")).is_ok_and(|it| it != Path::new("/")) {
        return Err(unfit(
            "its first process is in a chroot, and the files outside that cannot be seen",
        ));
    }
    let mounts = |pid| identity(format!("/proc/{pid}/ns/mnt"));
    match members.iter().filter_map(|&pid| mounts(pid)).all(|it| Some(it) == mounts(first)) {
        true => Ok(first),
        false => Err(unfit("its processes do not all have the same mounts")),
    }
}

fn has_a_kernel(pid: u32) -> bool {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let called = PathBuf::from(&*String::from_utf8_lossy(
        line.split(|&byte| byte == 0).next().unwrap_or_default(),
    ));
    let is_known = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        OWN_KERNELS.iter().any(|it| name.starts_with(it))
    };
    let opened = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    fs::read_link(format!("/proc/{pid}/exe")).iter().chain([&called]).any(is_known)
        || opened
            .flat_map(|it| fs::read_link(it.path()))
            .any(|it| it.as_os_str() == "anon_inode:kvm-vm")
}

fn unfit(why: impl Into<String>) -> Error {
    Error::Unfit(why.into())
}
