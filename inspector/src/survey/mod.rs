//! What `/proc` shows of a container: its processes, all about them that another process could
//! alter without waking them, and the files that they depend on.

mod descriptors;
mod foreign;
mod ipc;
pub mod procfs;
mod shares;
mod sharing;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
};

use blake3::Hasher;
use turnpoint_model::{Digest, HeldFile, Inode, Share, excerpt};

use crate::Target;

/// What `prlimit` and writes to `/proc` can set.
const SETTINGS: [&str; 3] = ["limits", "oom_score_adj", "coredump_filter"];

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
    pub has_restartable: bool,
    pub maps_for_writing: bool,
    pub held: BTreeSet<HeldFile>,
    /// Descriptors are in flight in a socket, so `held` is not the whole story.
    pub holds_unknown: bool,
    /// A shared folder that is no longer at this path, where a restore would put it.
    pub moved_share: Option<String>,
    /// Files in the tree that are deleted but still open.
    pub unnamed: BTreeSet<Inode>,
    /// The files that sockets are bound to, if they still have names.
    pub bound: BTreeSet<Inode>,
    /// Each socket's inode number, and the inner pid of a process that has it.
    pub sockets: BTreeMap<u64, u32>,
    /// By device and inode, whether the content was hashed through some descriptor.
    pipes: BTreeMap<(u64, u64), bool>,
}

pub struct Process {
    pub inner_pid: u32,
    pub name: String,
    pub parent: u32,
    /// With its pid, this identifies it. Only a whole survey has it.
    pub start_ticks: Option<u64>,
    /// Of its program and directories, if they are deleted. Only a whole survey has it, and a change
    /// to any moves the filesystem's counter.
    pub nameless: Option<Digest>,
    pub threads: Vec<u32>,
    pub fingerprint: Digest,
}

/// What stays the same from one survey of a container to the next.
pub struct Site {
    init: u32,
    init_settings: Vec<File>,
    members: File,
    /// `None` for a foreign container.
    restartable: Option<File>,
    ipc: ipc::Listings,
    root: u64,
    /// How the tree's files are recognised. `stat` gives each subvolume a device of its own, while
    /// `/proc` names the whole filesystem.
    tree: u64,
    filesystem: (u32, u32),
    shares: Vec<Share>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Enough to compare the processes with an earlier survey's, if none has ended since. It leaves
    /// out what they hold.
    Fingerprints,
    Whole,
}

impl Site {
    pub fn open(target: &Target) -> io::Result<Self> {
        let (init, members) = (target.init_pid, File::open(target.cgroup.join("cgroup.procs"))?);
        let root = fs::metadata(format!("/proc/{init}/root"))?;
        let (ipc, filesystem) = (ipc::Listings::open(init)?, procfs::root_device(init)?);
        let restartable = target
            .restartable
            .as_ref()
            .map(|it| File::open(it.join("cgroup.procs")))
            .transpose()?;
        let init_settings = SETTINGS.iter().map(|name| File::open(format!("/proc/{init}/{name}")));
        let init_settings = init_settings.collect::<io::Result<_>>()?;
        Ok(Self {
            init,
            init_settings,
            members,
            restartable,
            ipc,
            root: root.ino(),
            tree: root.dev(),
            filesystem,
            shares: target.shares.clone(),
        })
    }
}

impl Survey {
    /// Exact if the container is frozen.
    pub fn take(site: &Site, depth: Depth) -> io::Result<Self> {
        let ipc = site.ipc.digest()?;
        let jobs = site.restartable.as_ref().map_or(Ok(String::new()), procfs::read_again)?;
        let has_restartable = !jobs.is_empty();
        let mut survey = Self { ipc, has_restartable, opaque: ipc.is_some(), ..Self::default() };
        // An image records the mode of each process's root, init's too.
        survey.hold(site.root, false);
        survey.hold_mount_points(site);

        let mut hasher = Hasher::new();
        for file in &site.init_settings {
            hasher.update(procfs::read_whole(file)?.as_bytes());
        }
        priorities(site.init, &mut hasher)?;
        survey.inherited = Some(finish(&hasher));
        for pid in procfs::numbers(&procfs::read_again(&site.members)?) {
            if pid != site.init || site.restartable.is_none() {
                let process = match survey.visit(pid, site, depth) {
                    Err(_) if has_no_memory(pid) => survey.note_ending(pid, site),
                    visited => visited?,
                };
                survey.processes.insert(pid, process);
            }
        }
        survey.opaque |= survey.pipes.values().any(|is_hashed| !is_hashed);
        if has_restartable && depth == Depth::Whole {
            let survivors = survey.processes.keys().copied();
            survey.opaque |= sharing::share_an_open_file(survivors, procfs::numbers(&jobs));
        }
        Ok(survey)
    }

    fn visit(&mut self, pid: u32, site: &Site, depth: Depth) -> io::Result<Process> {
        let folder = procfs::Folder::of(pid)?;
        let status = folder.read("status")?;
        let inner_pid = procfs::last_number(&status, "NSpid:")?;
        let threads = match procfs::field(&status, "Threads:")? {
            "1" => vec![pid],
            _ => procfs::numbered_entries(pid, "task")?,
        };
        let mut hasher = Hasher::new();
        for name in SETTINGS {
            hasher.update(folder.read(name)?.as_bytes());
        }
        for &thread in &threads {
            let own = (thread != pid).then(|| procfs::read(thread, "status")).transpose()?;
            hasher.update(procfs::field(own.as_ref().unwrap_or(&status), "SigPnd:")?.as_bytes());
            priorities(thread, &mut hasher)?;
        }
        for name in ["State:", "ShdPnd:", "NSpgid:", "NSsid:", "PPid:"] {
            // A sleeper's state differs in a freeze, but not whether it is stopped.
            let value = procfs::field(&status, name)?;
            let stopped = [value.starts_with('T').into()];
            hasher.update(if name == "State:" { &stopped } else { value.as_bytes() });
        }
        let (mut start_ticks, mut nameless) = (None, None);
        if depth == Depth::Whole {
            let stat = folder.read("stat")?;
            start_ticks = Some(procfs::stat_field(&stat, 22)?.parse().map_err(io::Error::other)?);
            nameless = Some(self.visit_links_and_mappings(pid, site)?);
        }
        self.visit_descriptors(pid, inner_pid, site, depth, &mut hasher)?;
        shares::hash_held(pid, site, &mut hasher)?;
        if site.restartable.is_none() {
            self.visit_foreign(pid, &threads, &mut hasher)?;
        }

        Ok(Process {
            inner_pid,
            name: excerpt(procfs::field(&status, "Name:")?.as_bytes(), 64),
            parent: procfs::last_number(&status, "PPid:")?,
            start_ticks,
            nameless,
            threads,
            fingerprint: finish(&hasher),
        })
    }

    /// A freeze does not stop a fatal signal, and a main thread may have ended before the others.
    /// Such a process equals no other, and what it holds is not known.
    fn note_ending(&mut self, pid: u32, site: &Site) -> Process {
        (self.opaque, self.holds_unknown) = (true, true);
        let status = procfs::read(pid, "status").unwrap_or_default();
        Process {
            inner_pid: procfs::last_number(&status, "NSpid:").unwrap_or(0),
            name: excerpt(procfs::field(&status, "Name:").unwrap_or("").as_bytes(), 64),
            parent: site.init,
            start_ticks: None,
            nameless: None,
            threads: Vec::new(),
            fingerprint: Digest::of(b""),
        }
    }

    fn visit_links_and_mappings(&mut self, pid: u32, site: &Site) -> io::Result<Digest> {
        let mut nameless = Hasher::new();
        for link in ["cwd", "root", "exe"] {
            let file = fs::metadata(format!("/proc/{pid}/{link}"))?;
            if file.dev() == site.tree {
                self.hold(file.ino(), false);
            }
            if file.nlink() == 0 {
                nameless
                    .update(format!("{link} {} {}", file.ctime(), file.ctime_nsec()).as_bytes());
            }
        }
        for line in procfs::read(pid, "maps")?.lines() {
            self.opaque |= self.has_restartable && sharing::maps_a_nameless_file(line);
            if let Some((device, inode)) = procfs::mapped_file(line)
                && device == site.filesystem
            {
                self.hold(inode, false);
            }
        }
        Ok(finish(&nameless))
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

fn has_no_memory(pid: u32) -> bool {
    fs::metadata(format!("/proc/{pid}/exe"))
        .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)))
}

/// What `renice`, `chrt`, `taskset` and `ionice` can set.
fn priorities(thread: u32, hasher: &mut Hasher) -> io::Result<()> {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    /// Of a `sched_attr`: its size, policy, flags, nice value and real-time priority.
    const POLICY_BYTES: usize = 24;
    let (mut policy, mut processors) = ([0u8; 48], [0u8; 1024]);
    // SAFETY: each buffer is as long as its call is told.
    let results = unsafe {
        [
            libc::syscall(libc::SYS_sched_getattr, thread, &raw mut policy, policy.len(), 0),
            libc::syscall(
                libc::SYS_sched_getaffinity,
                thread,
                processors.len(),
                &raw mut processors,
            ),
            libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, thread),
        ]
    };
    let [0, length @ (0..), disk @ (0..)] = results else { return Err(io::Error::last_os_error()) };
    hasher.update(&policy[4..POLICY_BYTES]).update(&processors[..length as usize]);
    hasher.update(&disk.to_le_bytes());
    Ok(())
}

fn finish(hasher: &Hasher) -> Digest {
    <[u8; 32]>::from(hasher.finalize()).into()
}
