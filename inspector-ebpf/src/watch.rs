//! The maps, and how a probe finds a watched sandbox and reports on it.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_F_NO_PREALLOC, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::{bpf_get_current_cgroup_id, bpf_ktime_get_ns},
    macros::map,
    maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf},
};
use aya_log_ebpf::warn;
use turnpoint_inspector_common::{
    Activity, Event, FEW_EVENTS, FILTER_SLOTS, FOREIGN, MAX_EVENTS, MAX_WATCHES, RING_BYTES, Watch,
    counter, kind,
};

use crate::kernel::{Task, offset, read};

/// It turns away the rest of the host far faster than a lookup by hash would.
#[map]
static FILTER: Array<u32> = Array::with_max_entries(FILTER_SLOTS, 0);
#[map]
static WATCHES: HashMap<u64, Watch> = HashMap::with_max_entries(2 * MAX_WATCHES, BPF_F_NO_PREALLOC);
#[map]
static ACTIVITY: HashMap<u64, Activity> = HashMap::with_max_entries(MAX_WATCHES, BPF_F_NO_PREALLOC);
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(2, 0);
/// Events sent lately. Forgetting one costs only a repeat.
#[map]
static SENT: LruHashMap<Event, u8> = LruHashMap::with_max_entries(1 << 15, 0);

#[derive(Clone, Copy)]
pub struct Sandbox {
    cgroup: u64,
    watch: *mut Watch,
}

impl Sandbox {
    #[inline(always)]
    pub fn find(cgroup: u64) -> Option<Self> {
        FILTER.get(cgroup as u32 % FILTER_SLOTS).filter(|count| **count > 0)?;
        Some(Self { cgroup, watch: WATCHES.get_ptr_mut(cgroup)? })
    }

    #[inline(always)]
    pub fn current() -> Option<Self> {
        // SAFETY: the helper has no preconditions.
        let found = Self::find(unsafe { bpf_get_current_cgroup_id() })?;
        // SAFETY: the pointer is to a map's value.
        match unsafe { (*found.watch).owner } {
            0 => Some(found),
            owner => Self::find(owner),
        }
    }

    /// The sandbox and pid of a task that was alive at the last cut, unless it is init or
    /// restartable. What cannot be read is taken for a survivor.
    #[inline(always)]
    pub fn of_survivor(task: Task) -> Option<(Self, u64)> {
        let sandbox = Self::find(task.cgroup()?)?;
        // SAFETY: the pointer is to a map's value.
        let Watch { cut_ns, owner, volume, .. } = unsafe { *sandbox.watch };
        if owner != 0 || read(task.0, offset!(task_start_time)).unwrap_or(0u64) > cut_ns {
            return None;
        }
        let pid = task.inner_pid().unwrap_or(0);
        (pid != 1 || volume == FOREIGN).then_some((sandbox, pid.into()))
    }

    #[inline(always)]
    pub fn spawned(&self) {
        self.stamp(|activity| &mut activity.spawned_ns);
    }

    #[inline(always)]
    pub fn ran(&self, ctx: &impl EbpfContext, pid: u64) {
        self.stamp(|activity| &mut activity.ran_ns);
        self.send(ctx, kind::SURVIVOR_RAN, pid);
    }

    #[inline(always)]
    pub fn reached(&self, ctx: &impl EbpfContext, pid: u64) {
        self.stamp(|activity| &mut activity.reached_ns);
        self.send(ctx, kind::SURVIVOR_REACHED, pid);
    }

    #[inline(always)]
    pub fn volume(&self) -> u64 {
        // SAFETY: the pointer is to a map's value.
        unsafe { (*self.watch).volume }
    }

    #[inline(always)]
    pub fn may_send(&self) -> bool {
        // SAFETY: the pointer is to a map's value.
        unsafe { (*self.watch).sent < MAX_EVENTS }
    }

    #[inline(always)]
    pub fn send(&self, ctx: &impl EbpfContext, kind: u64, subject: u64) {
        // SAFETY: the pointer is to a map's value.
        let Watch { cut_ns, sent, .. } = unsafe { *self.watch };
        let event = Event { cgroup: self.cgroup, cut_ns, kind, subject };
        if sent >= MAX_EVENTS || SENT.get_ptr(event).is_some() {
            return;
        }
        // A verdict drains the ring itself, so the reader is woken only to make room.
        let waiting = EVENTS.query(BPF_RB_AVAIL_DATA.into());
        let wakeup = if waiting > u64::from(RING_BYTES / 8) {
            BPF_RB_FORCE_WAKEUP
        } else {
            BPF_RB_NO_WAKEUP
        };
        let has_room = sent < FEW_EVENTS || waiting < u64::from(RING_BYTES / 2);
        if !has_room || EVENTS.output::<Event>(event, wakeup.into()).is_err() {
            if self.lose(counter::EVENTS_LOST) <= cut_ns {
                warn!(ctx, "the ring is full: cgroup {} loses events until it drains", self.cgroup);
            }
            return;
        }
        let _ = SENT.insert(event, 0, 0);
        // The loss is on record before any probe can see the limit and keep silent.
        if sent + 1 == MAX_EVENTS {
            self.lose(counter::LIMITS_REACHED);
        }
        // SAFETY: the pointer is to a map's value.
        unsafe { (*self.watch).sent = sent + 1 }
    }

    /// Returns when the last loss was.
    #[inline(always)]
    fn lose(&self, counter: u32) -> u64 {
        if let Some(count) = COUNTERS.get_ptr_mut(counter) {
            // SAFETY: the pointer is to this CPU's own value.
            unsafe { *count += 1 }
        }
        self.stamp(|activity| &mut activity.lost_ns)
    }

    /// Sets a time to now, and returns what it was.
    #[inline(always)]
    fn stamp(&self, time: impl Fn(&mut Activity) -> &mut u64) -> u64 {
        let Some(activity) = ACTIVITY.get_ptr_mut(self.cgroup) else { return 0 };
        // SAFETY: the pointer is to a map's value.
        unsafe { core::mem::replace(time(&mut *activity), bpf_ktime_get_ns()) }
    }
}
