//! Reads kernel structures at the offsets that the loader found.

use aya_ebpf::helpers::{bpf_get_current_task, bpf_probe_read_kernel};
use turnpoint_inspector_common::Layout;

#[unsafe(no_mangle)]
pub static LAYOUT: Layout =
    // SAFETY: a `Layout` is all integers.
    unsafe { core::mem::zeroed() };

/// The loader's value of one field of [`LAYOUT`].
macro_rules! offset {
    ($field:ident) => {
        $crate::kernel::loaded(&$crate::kernel::LAYOUT.$field)
    };
}
pub(crate) use offset;

#[inline(always)]
pub fn loaded(field: &'static u64) -> u64 {
    // SAFETY: it is a reference. Volatile, since the compiler believes that the value is zero.
    unsafe { core::ptr::read_volatile(field) }
}

/// `None` if `base` is null or cannot be read.
#[inline(always)]
pub fn read<T>(base: u64, offset: u64) -> Option<T> {
    if base == 0 {
        return None;
    }
    // SAFETY: the helper checks the address, and `T` is always an integer.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset) as *const T) }.ok()
}

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task() })
    }

    /// Its cgroup v2 id. A sandbox cannot make cgroups, so there are no children to consider.
    #[inline(always)]
    pub fn cgroup(self) -> Option<u64> {
        let set = read(self.0, offset!(task_cgroups))?;
        let cgroup = read(set, offset!(css_set_dfl_cgrp))?;
        read(read(cgroup, offset!(cgroup_kn))?, offset!(kernfs_node_id))
    }

    /// Its process's pid in its own pid namespace.
    #[inline(always)]
    pub fn inner_pid(self) -> Option<u32> {
        let leader = read(self.0, offset!(task_group_leader))?;
        let pid = read(leader, offset!(task_thread_pid))?;
        let level: u32 = read(pid, offset!(pid_level))?;
        read(pid, offset!(pid_numbers).wrapping_add(offset!(upid_size).wrapping_mul(level.into())))
    }
}
