//! A container's processes and threads, and those of their settings that CRIU leaves out.

use std::{collections::BTreeMap, fs, io, path::Path};

use rustix::{
    io::Errno,
    process::{Pid, getpriority_process, setpriority_process},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use serde::{Deserialize, Serialize};

/// By each thread's id in the sandbox.
#[derive(Default, Serialize, Deserialize)]
pub struct Tasks(BTreeMap<i32, Settings>);

#[derive(Serialize, Deserialize)]
struct Settings {
    /// `None` if it may use all that the host gives, which may be others after a restore.
    processors: Option<Vec<usize>>,
    /// CRIU starts a thread with its leader's, and in a user namespace cannot make them better.
    policy: (i32, i32),
    nice: i32,
    disk_priority: i64,
    coredump_filter: String,
}

const IOPRIO_WHO_PROCESS: i32 = 1;

impl Tasks {
    pub fn read(cgroup: &Path) -> io::Result<Self> {
        let all = sched_getaffinity(None)?;
        let read = |(inner_id, thread): (i32, i32)| {
            let own = sched_getaffinity(Pid::from_raw(thread))?;
            let listed = || (0..CpuSet::MAX_CPU).filter(|&cpu| own.is_set(cpu)).collect();
            let coredump_filter = fs::read_to_string(format!("/proc/{thread}/coredump_filter"))?;
            let (processors, disk_priority) = ((own != all).then(listed), disk_priority(thread));
            let (policy, nice) = (policy(thread), getpriority_process(Pid::from_raw(thread))?);
            Ok((inner_id, Settings { processors, policy, nice, disk_priority, coredump_filter }))
        };
        listed(cgroup, "cgroup.threads")?.into_iter().map(read).collect::<io::Result<_>>().map(Self)
    }

    pub fn apply(&self, cgroup: &Path) -> io::Result<()> {
        for (inner_id, thread) in listed(cgroup, "cgroup.threads")? {
            let Some(settings) = self.0.get(&inner_id) else { continue };
            if let Some(processors) = &settings.processors {
                let mut set = CpuSet::new();
                processors.iter().for_each(|&cpu| set.set(cpu));
                match sched_setaffinity(Pid::from_raw(thread), &set) {
                    // This host has none of them.
                    Err(Errno::INVAL) => {}
                    other => other?,
                }
            }
            if settings.policy != policy(thread) {
                set_policy(thread, settings.policy)?;
            }
            if settings.nice != getpriority_process(Pid::from_raw(thread))? {
                setpriority_process(Pid::from_raw(thread), settings.nice)?;
            }
            let priority = settings.disk_priority;
            // SAFETY: the call takes no pointers.
            let set = || unsafe {
                libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, thread, priority)
            };
            if priority != disk_priority(thread) && set() != 0 {
                return Err(io::Error::last_os_error());
            }
            let filter = format!("0x{}", settings.coredump_filter.trim());
            fs::write(format!("/proc/{thread}/coredump_filter"), filter)?;
        }
        Ok(())
    }
}

/// With its real-time priority.
fn policy(thread: i32) -> (i32, i32) {
    let mut parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the only pointer is to a structure of the kind that its call fills.
    unsafe {
        libc::sched_getparam(thread, &mut parameters);
        (libc::sched_getscheduler(thread), parameters.sched_priority)
    }
}

fn set_policy(thread: i32, (policy, sched_priority): (i32, i32)) -> io::Result<()> {
    // SAFETY: the call only reads the structure.
    match unsafe { libc::sched_setscheduler(thread, policy, &libc::sched_param { sched_priority }) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn disk_priority(thread: i32) -> i64 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, thread) }
}

/// Names a process that CRIU could not dump, or would dump and then fail to restore.
pub fn unsaveable(cgroup: &Path) -> io::Result<Option<String>> {
    Ok(processes(cgroup)?.into_iter().find_map(|(inner_pid, pid)| {
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let why = if status(pid, "State:")?.starts_with('Z') {
            "runs on though its main thread has ended"
        } else if program.as_os_str().as_encoded_bytes().starts_with(b"/memfd:") {
            "runs a program that is only in memory"
        } else {
            return None;
        };
        Some(format!("{} (pid {inner_pid}) {why}", status(pid, "Name:").unwrap_or_default()))
    }))
}

/// Each one's pid on the host, by its pid in the sandbox.
pub fn processes(cgroup: &Path) -> io::Result<BTreeMap<i32, i32>> {
    listed(cgroup, "cgroup.procs")
}

fn listed(cgroup: &Path, list: &str) -> io::Result<BTreeMap<i32, i32>> {
    let pair = |id: &str| {
        let id = id.parse().ok()?;
        Some((status(id, "NSpid:")?.parse().ok()?, id))
    };
    Ok(fs::read_to_string(cgroup.join(list))?.lines().filter_map(pair).collect())
}

/// The last column of a row of its `status`.
pub fn status(task: i32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{task}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.rsplit('\t').next()?.to_owned()))
}
