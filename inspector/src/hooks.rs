//! What the probes have to see, and the hooks that a kernel may offer for each. No I/O.

/// What a hook is a witness to. Without one, the inspector says "unknown" of that subject.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Files(Filesystem),
    Processes,
}

/// What the sandboxes' trees are on.
#[derive(Clone, Copy, PartialEq)]
pub enum Filesystem {
    Btrfs,
    Zfs,
}

/// A raw tracepoint or `kprobe:FUNCTION`, and its program.
pub type Hook = (&'static str, &'static str);

pub struct Need {
    pub subject: Subject,
    /// The first set that can be attached whole is used.
    pub choices: &'static [&'static [Hook]],
}

const CURRENT_TIME: Hook = ("kprobe:current_time", "time_asked");

pub const NEEDS: [Need; 12] = [
    btrfs(&[
        // Linux 6.13 and later. The first is silent for an inode's second change in one tick.
        &[("ctime_ns_xchg", "ctime_set"), ("inode_set_ctime_to_ts", "ctime_set")],
        // From 6.6, which may have `current_time` inlined in the other.
        &[CURRENT_TIME, ("kprobe:inode_set_ctime_current", "time_asked")],
        &[CURRENT_TIME],
    ]),
    // A new inode's change time is no sign of it: its memory may have had that time already.
    btrfs(&[&[("btrfs_inode_new", "inode_born")]]),
    btrfs(&[&[("btrfs_inode_evict", "inode_evicted")]]),
    Need {
        subject: Subject::Files(Filesystem::Zfs),
        choices: &[&[("kprobe:dmu_tx_assign", "zfs_changing")]],
    },
    processes(&[&[("sched_process_fork", "spawned")]]),
    processes(&[&[("sched_process_exec", "spawned")]]),
    processes(&[&[("sched_process_exit", "exited")]]),
    processes(&[&[("sched_wakeup", "woken")]]),
    processes(&[&[("signal_generate", "signalled")]]),
    // The tracepoint came in 6.3.
    processes(&[
        &[("sk_data_ready", "socket_changed")],
        &[("kprobe:sock_def_readable", "socket_readable")],
    ]),
    processes(&[&[("inet_sock_set_state", "socket_changed")]]),
    // The tracepoint fires far more often, and older kernels spell out a cgroup's path each time.
    processes(&[
        &[("kprobe:mm_access", "memory_opened")],
        &[("mmap_lock_start_locking", "memory_locked")],
    ]),
];

const fn btrfs(choices: &'static [&'static [Hook]]) -> Need {
    Need { subject: Subject::Files(Filesystem::Btrfs), choices }
}

const fn processes(choices: &'static [&'static [Hook]]) -> Need {
    Need { subject: Subject::Processes, choices }
}

impl Need {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.choices.iter().copied().flatten().map(|hook| hook.0)
    }

    /// What to tell a user who has none of its choices: the tracepoints, if it has any.
    pub fn preferred(&self) -> impl Iterator<Item = &'static str> {
        let is_tracepoint = |name: &&str| function(name).is_none();
        let has_none = !self.names().any(|name| is_tracepoint(&name));
        self.names().filter(move |name| has_none || is_tracepoint(name))
    }
}

/// The kernel function that a hook is on, if it is a kprobe.
pub fn function(hook: &str) -> Option<&str> {
    hook.strip_prefix("kprobe:")
}
