//! What `/proc` shows of a container: its processes, all about them that another process could
//! alter without waking them, and the files that they depend on.

mod descriptors;
mod ipc;
pub mod procfs;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::MetadataExt,
};

use blake3::Hasher;
use turnpoint_model::{Digest, HeldFile, Inode, excerpt};

use crate::Target;

#[derive(Default)]
pub struct Survey {
    /// All but init, by host pid.
    pub processes: BTreeMap<u32, Process>,
    /// What init passes on to every command.
    pub inherited: Option<Digest>,
    /// `None` when there are no System V objects.
    pub ipc: Option<Digest>,
    /// Something may have been altered in a way that no fingerprint would show.
    pub opaque: bool,
    pub held: BTreeSet<HeldFile>,
    /// Descriptors are in flight in a socket, so `held` is not the whole story.
    pub holds_unknown: bool,
    /// Files in the tree that are deleted but still open.
    pub unnamed: BTreeSet<Inode>,
    /// Each socket's inode number, and the inner pid of a process that has it.
    pub sockets: BTreeMap<u64, u32>,
}

pub struct Process {
    pub inner_pid: u32,
    pub name: String,
    pub parent: u32,
    /// With its pid, this identifies it.
    pub start_ticks: u64,
    pub threads: Vec<u32>,
    pub fingerprint: Digest,
}

/// How the tree's files are recognised. `stat` gives each subvolume a device of its own, while
/// `/proc` names the whole filesystem.
struct Devices {
    tree: u64,
    filesystem: (u32, u32),
}

impl Survey {
    /// Exact if the container is frozen. If not, it fails when a process goes away meanwhile.
    pub fn take(target: &Target) -> io::Result<Self> {
        let init = target.init_pid;
        let root = fs::metadata(format!("/proc/{init}/root"))?;
        let devices = Devices { tree: root.dev(), filesystem: procfs::root_device(init)? };
        let ipc = ipc::objects(init)?;
        let mut survey = Self { ipc, opaque: ipc.is_some(), ..Self::default() };
        // An image records the mode of each process's root, init's too.
        survey.hold(root.ino(), false);

        let mut hasher = Hasher::new();
        attributes(init, &[init], &mut hasher)?;
        survey.inherited = Some(finish(&hasher));
        for pid in procfs::numbers(&fs::read_to_string(target.cgroup.join("cgroup.procs"))?) {
            if pid != init {
                let process = survey.visit(pid, &devices)?;
                survey.processes.insert(pid, process);
            }
        }
        Ok(survey)
    }

    fn visit(&mut self, pid: u32, devices: &Devices) -> io::Result<Process> {
        let (status, stat) = (procfs::read(pid, "status")?, procfs::read(pid, "stat")?);
        let inner_pid = procfs::last_number(&status, "NSpid:")?;
        let threads = procfs::numbered_entries(pid, "task")?;
        let mut hasher = Hasher::new();
        attributes(pid, &threads, &mut hasher)?;
        for name in ["State:", "ShdPnd:", "NSpgid:", "NSsid:", "PPid:"] {
            // A sleeper's state differs in a freeze, but not whether it is stopped.
            let value = procfs::field(&status, name)?;
            let stopped = [value.starts_with('T').into()];
            hasher.update(if name == "State:" { &stopped } else { value.as_bytes() });
        }

        for link in ["cwd", "root", "exe"] {
            let file = fs::metadata(format!("/proc/{pid}/{link}"))?;
            if file.dev() == devices.tree {
                self.hold(file.ino(), false);
            }
        }
        for (device, inode) in procfs::read(pid, "maps")?.lines().filter_map(procfs::mapped_file) {
            if device == devices.filesystem {
                self.hold(inode, false);
            }
        }
        self.visit_descriptors(pid, inner_pid, devices, &mut hasher)?;

        Ok(Process {
            inner_pid,
            name: excerpt(procfs::field(&status, "Name:")?.as_bytes(), 64),
            parent: procfs::last_number(&status, "PPid:")?,
            start_ticks: procfs::stat_field(&stat, 22)?.parse().map_err(io::Error::other)?,
            threads,
            fingerprint: finish(&hasher),
        })
    }

    fn hold(&mut self, inode: u64, watched: bool) {
        self.held.insert(HeldFile { inode: Inode(inode), watched });
    }

    /// A process that was put in from outside. CRIU would leave it out without a word.
    pub fn stranger(&self, init_pid: u32) -> Option<&Process> {
        let is_inside = |pid| pid == init_pid || self.processes.contains_key(&pid);
        self.processes.values().find(|process| !is_inside(process.parent))
    }
}

/// What `prlimit`, `renice`, `chrt`, `taskset`, `ionice` and writes to `/proc` can set.
fn attributes(pid: u32, threads: &[u32], hasher: &mut Hasher) -> io::Result<()> {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    for name in ["limits", "oom_score_adj", "coredump_filter"] {
        hasher.update(procfs::read(pid, name)?.as_bytes());
    }
    for &thread in threads {
        let (status, stat) = (procfs::read(thread, "status")?, procfs::read(thread, "stat")?);
        // Nice, real-time priority and policy.
        for index in [19, 40, 41] {
            hasher.update(procfs::stat_field(&stat, index)?.as_bytes()).update(b" ");
        }
        for name in ["NSpid:", "SigPnd:", "Cpus_allowed:"] {
            hasher.update(
                procfs::field(&status, name)?.rsplit('\t').next().unwrap_or_default().as_bytes(),
            );
        }
        // SAFETY: the call takes no pointers.
        let priority = unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, thread) };
        hasher.update(&priority.to_le_bytes());
    }
    Ok(())
}

fn finish(hasher: &Hasher) -> Digest {
    <[u8; 32]>::from(hasher.finalize()).into()
}
