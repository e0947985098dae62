//! Types shared across the kernel boundary. All are plain data with no padding.
#![no_std]

/// Sandboxes that one daemon can watch at once.
pub const MAX_WATCHES: u32 = 8192;
/// Survivors' sockets that can be watched, over all sandboxes.
pub const MAX_SOCKETS: u32 = 1 << 18;
/// Of the table that counts watched cgroups by the end of their ids.
pub const FILTER_SLOTS: u32 = 1 << 14;
pub const RING_BYTES: u32 = 8 << 20;
/// How many events one sandbox may send between two cuts. After that the filesystem's own diff
/// decides, which is as exact, and the probes on files return at once.
pub const MAX_EVENTS: u64 = 4096;
/// The second half of the ring is kept for sandboxes that have sent no more than this.
pub const FEW_EVENTS: u64 = 256;

/// The `volume` of a container that another runtime started. Its pid 1 counts like any other process.
pub const FOREIGN: u64 = u64::MAX;

/// Where the running kernel keeps the fields that the probes read. Rust has no CO-RE, so the loader
/// finds these in the kernel's BTF. Each is a byte offset, named `structure_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub task_cgroups: u64,
    pub task_group_leader: u64,
    pub task_jobctl: u64,
    pub task_mm: u64,
    pub task_start_time: u64,
    pub task_thread_pid: u64,
    pub css_set_dfl_cgrp: u64,
    pub cgroup_kn: u64,
    pub kernfs_node_id: u64,
    pub pid_level: u64,
    pub pid_numbers: u64,
    pub upid_size: u64,
    pub mm_owner: u64,
    pub regs_syscall: u64,
    pub sock_socket: u64,
    pub socket_file: u64,
    pub file_inode: u64,
    pub inode_ino: u64,
    pub inode_mode: u64,
    pub inode_nlink: u64,
    pub inode_state: u64,
    pub inode_sb: u64,
    pub super_block_magic: u64,
    pub btrfs_inode_vfs_inode: u64,
    pub btrfs_inode_root: u64,
    pub btrfs_root_id: u64,
}

/// What to watch in one cgroup. User space writes it anew at each cut.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Watch {
    /// The btrfs subvolume that is the sandbox's tree.
    pub volume: u64,
    /// When tracking was last reset, on the kernel's monotonic clock. Older tasks are survivors.
    pub cut_ns: u64,
    /// Events since then. The probes count without atomics, so it may fall a little short.
    pub sent: u64,
    /// For the cgroup of a sandbox's restartable jobs: the sandbox's own. Otherwise 0.
    pub owner: u64,
}

/// When each kind of thing last happened in one cgroup. Only the probes write it.
///
/// Verdicts on processes rest on these and not on events, so a full ring cannot hide one. They are
/// times and not counts, so that two CPUs that race need no atomics to leave a new value.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Any fork or exec.
    pub spawned_ns: u64,
    /// A survivor was woken, or exited.
    pub ran_ns: u64,
    /// A survivor got a signal or data on a socket, or its memory was written from outside.
    pub reached_ns: u64,
    /// An event did not fit in the ring, or was the last that the sandbox may send.
    pub lost_ns: u64,
}

/// A survivor's socket, keyed by its inode number.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketOwner {
    pub cgroup: u64,
    pub pid: u64,
}

/// Sent once for each kind and subject between two cuts, as far as the kernel's cache remembers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Event {
    pub cgroup: u64,
    pub cut_ns: u64,
    /// One of [`kind`].
    pub kind: u64,
    /// An inode number, or a pid as the sandbox sees it.
    pub subject: u64,
}

/// Indices of the probes' own counters, which each CPU has a set of.
pub mod counter {
    pub const EVENTS_LOST: u32 = 0;
    pub const LIMITS_REACHED: u32 = 1;
}

pub mod kind {
    pub const INODE_BORN: u64 = 1;
    /// A regular file or symbolic link got a new change time.
    pub const FILE_TOUCHED: u64 = 2;
    /// Any other inode got one, as a directory does for a scratch file and a FIFO for a write.
    pub const OTHER_TOUCHED: u64 = 3;
    /// A file that is deleted but still open got one.
    pub const DELETED_TOUCHED: u64 = 4;
    /// An inode lost its last name and its last user.
    pub const INODE_GONE: u64 = 5;
    pub const SURVIVOR_RAN: u64 = 6;
    pub const SURVIVOR_REACHED: u64 = 7;
    /// ZFS was asked to change something. The subject is 0.
    pub const SOME_FILE_TOUCHED: u64 = 8;
}

#[cfg(feature = "user")]
mod pod {
    macro_rules! plain_data {
        ($($name:ident),*) => {$(
            // SAFETY: the type is `repr(C)` and holds only `u64`s, so any bytes are a valid value.
            unsafe impl aya::Pod for super::$name {}
        )*};
    }

    plain_data!(Layout, Watch, Activity, SocketOwner, Event);
}
