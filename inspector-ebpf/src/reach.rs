//! The ways to change a survivor without waking it that leave no trace in `/proc`.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_task_btf, bpf_task_pt_regs},
    macros::{kprobe, map, raw_tracepoint},
    maps::HashMap,
    programs::{ProbeContext, RawTracePointContext},
};
use turnpoint_inspector_common::{MAX_SOCKETS, SocketOwner};

use crate::{
    kernel::{Task, offset, read},
    watch::Sandbox,
};

#[map]
static SOCKETS: HashMap<u64, SocketOwner> =
    HashMap::with_max_entries(MAX_SOCKETS, BPF_F_NO_PREALLOC);

/// `TRACE_SIGNAL_IGNORED`: the signal was thrown away unqueued.
const IGNORED: u32 = 1;

#[raw_tracepoint]
fn signalled(ctx: RawTracePointContext) -> i32 {
    if ctx.arg::<u32>(4) != IGNORED
        && let Some((sandbox, pid)) = Sandbox::of_survivor(Task(ctx.arg(2)))
    {
        sandbox.reached(&ctx, pid);
    }
    0
}

/// On data or a connection arriving at a socket, and on a change in its TCP state.
#[raw_tracepoint]
fn socket_changed(ctx: RawTracePointContext) -> i32 {
    reach_owner(&ctx, ctx.arg(0));
    0
}

/// The first of those, where there is no tracepoint for it.
#[kprobe]
fn socket_readable(ctx: ProbeContext) -> u32 {
    reach_owner(&ctx, ctx.arg(0).unwrap_or(0));
    0
}

#[inline(always)]
fn reach_owner(ctx: &impl EbpfContext, sock: u64) {
    if let Some(owner) = owner(sock)
        && let Some(sandbox) = Sandbox::find(owner.cgroup)
    {
        sandbox.reached(ctx, owner.pid);
    }
}

#[inline(always)]
fn owner(sock: u64) -> Option<SocketOwner> {
    let file = read(read(sock, offset!(sock_socket))?, offset!(socket_file))?;
    let inode: u64 = read(read(file, offset!(file_inode))?, offset!(inode_ino))?;
    // SAFETY: a map's value stays valid while the program runs.
    unsafe { SOCKETS.get(inode) }.copied()
}

/// On a task asking for another's memory, in the mode that would let it write there.
#[kprobe]
fn memory_opened(ctx: ProbeContext) -> u32 {
    const PTRACE_MODE_ATTACH: u64 = 2;
    if Sandbox::current().is_some()
        && ctx.arg::<u64>(1).is_none_or(|mode| mode & PTRACE_MODE_ATTACH != 0)
        && let Some((sandbox, pid)) = ctx.arg(0).map(Task).and_then(Sandbox::of_survivor)
        && !only_reading()
    {
        sandbox.reached(&ctx, pid);
    }
    0
}

/// On a task taking the lock of an address space, as one does to get at another's memory.
#[raw_tracepoint]
fn memory_locked(ctx: RawTracePointContext) -> i32 {
    let mm: u64 = ctx.arg(0);
    if Sandbox::current().is_some()
        && read(Task::current().0, offset!(task_mm)) != Some(mm)
        && let Some(owner) = read(mm, offset!(mm_owner))
        && let Some((sandbox, pid)) = Sandbox::of_survivor(Task(owner))
        && !only_reading()
    {
        sandbox.reached(&ctx, pid);
    }
    0
}

/// Whether the current system call is one with which `ps` and its kind look at a process. None of
/// these numbers means a call that writes to another process in the 32-bit ABI either.
#[inline(always)]
fn only_reading() -> bool {
    const READ: u64 = 0;
    const PREAD64: u64 = 17;
    const READV: u64 = 19;
    const PROCESS_VM_READV: u64 = 310;
    // SAFETY: the second helper takes exactly what the first returns.
    let regs = unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) } as u64;
    matches!(read(regs, offset!(regs_syscall)), Some(READ | PREAD64 | READV | PROCESS_VM_READV))
}
