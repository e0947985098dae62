//! Follows fork, exec, exit, and who ran.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};

use crate::{
    kernel::{Task, offset, read},
    watch::Sandbox,
};

/// `JOBCTL_TRAP_FREEZE`: the task's cgroup is freezing, so it cannot get back to user space.
const FREEZING: u64 = 1 << 23;

/// On fork and exec.
#[raw_tracepoint]
fn spawned(_: RawTracePointContext) -> i32 {
    if let Some(sandbox) = Sandbox::current() {
        sandbox.spawned();
    }
    0
}

#[raw_tracepoint]
fn exited(ctx: RawTracePointContext) -> i32 {
    if let Some((sandbox, pid)) = Sandbox::of_survivor(Task(ctx.arg(0))) {
        sandbox.ran(&ctx, pid);
    }
    0
}

/// A freeze wakes every sleeper to park it. That run executes none of its code, and is not counted.
#[raw_tracepoint]
fn woken(ctx: RawTracePointContext) -> i32 {
    let task = Task(ctx.arg(0));
    // Most are the kernel's own threads, which have no memory of their own.
    if read(task.0, offset!(task_mm)) != Some(0u64)
        && let Some((sandbox, pid)) = Sandbox::of_survivor(task)
        && read(task.0, offset!(task_jobctl)).unwrap_or(0u64) & FREEZING == 0
    {
        sandbox.ran(&ctx, pid);
    }
    0
}
