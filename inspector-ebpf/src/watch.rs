//! The maps, and how a probe finds a watched sandbox and reports on it.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::{bpf_get_current_cgroup_id, bpf_ktime_get_ns},
    macros::map,
    maps::{HashMap, LruHashMap, RingBuf},
    programs::RawTracePointContext,
};
use aya_log_ebpf::warn;
use turnpoint_inspector_common::{Activity, Event, MAX_WATCHES, RING_BYTES, Watch, kind};

use crate::kernel::{Task, offset, read};

#[map]
static WATCHES: HashMap<u64, Watch> = HashMap::with_max_entries(MAX_WATCHES, BPF_F_NO_PREALLOC);
#[map]
static ACTIVITY: HashMap<u64, Activity> = HashMap::with_max_entries(MAX_WATCHES, BPF_F_NO_PREALLOC);
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
/// Events sent lately. Forgetting one costs only a repeat.
#[map]
static SENT: LruHashMap<Event, u8> = LruHashMap::with_max_entries(1 << 15, 0);

#[derive(Clone, Copy)]
pub struct Sandbox {
    cgroup: u64,
    pub watch: Watch,
    activity: *mut Activity,
}

impl Sandbox {
    #[inline(always)]
    pub fn find(cgroup: u64) -> Option<Self> {
        // SAFETY: a map's value stays valid while the program runs.
        let watch = *unsafe { WATCHES.get(cgroup) }?;
        Some(Self { cgroup, watch, activity: ACTIVITY.get_ptr_mut(cgroup)? })
    }

    #[inline(always)]
    pub fn current() -> Option<Self> {
        // SAFETY: the helper has no preconditions.
        Self::find(unsafe { bpf_get_current_cgroup_id() })
    }

    /// The sandbox and pid of a task that was alive at the last cut, unless it is init. What cannot
    /// be read is taken for a survivor.
    #[inline(always)]
    pub fn of_survivor(task: Task) -> Option<(Self, u64)> {
        let sandbox = Self::find(task.cgroup()?)?;
        if read(task.0, offset!(task_start_time)).unwrap_or(0u64) > sandbox.watch.cut_ns {
            return None;
        }
        let pid = task.inner_pid().unwrap_or(0);
        (pid != 1).then_some((sandbox, pid.into()))
    }

    #[inline(always)]
    pub fn spawned(&self) {
        // SAFETY: the pointer is to a map's value.
        unsafe { (*self.activity).spawned_ns = bpf_ktime_get_ns() }
    }

    #[inline(always)]
    pub fn ran(&self, ctx: &RawTracePointContext, pid: u64) {
        // SAFETY: the pointer is to a map's value.
        unsafe { (*self.activity).ran_ns = bpf_ktime_get_ns() }
        self.send(ctx, kind::SURVIVOR_RAN, pid);
    }

    #[inline(always)]
    pub fn reached(&self, ctx: &RawTracePointContext, pid: u64) {
        // SAFETY: the pointer is to a map's value.
        unsafe { (*self.activity).reached_ns = bpf_ktime_get_ns() }
        self.send(ctx, kind::SURVIVOR_REACHED, pid);
    }

    #[inline(always)]
    pub fn send(&self, ctx: &RawTracePointContext, kind: u64, subject: u64) {
        let event = Event { cgroup: self.cgroup, cut_ns: self.watch.cut_ns, kind, subject };
        if SENT.get_ptr(event).is_some() {
            return;
        }
        // A verdict drains the ring itself, so the reader is woken only to make room.
        let filling = EVENTS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(RING_BYTES / 8);
        let wakeup = if filling { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        if EVENTS.output::<Event>(event, wakeup.into()).is_ok() {
            let _ = SENT.insert(event, 0, 0);
            return;
        }
        // SAFETY: the pointer is to a map's value.
        let lost_before_ns =
            unsafe { (&raw mut (*self.activity).lost_ns).replace(bpf_ktime_get_ns()) };
        if lost_before_ns <= self.watch.cut_ns {
            warn!(ctx, "the ring is full: cgroup {} loses events until it drains", self.cgroup);
        }
    }
}
