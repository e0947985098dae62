//! Kills a process just before its Nth step, where a step is a system call that changes the disk,
//! starts a program, or speaks to a shim. It finds them by `ptrace`, so none can be forgotten.

use std::{
    collections::HashSet,
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::JoinHandle,
    time::Duration,
};

use libc::*;

pub struct Tripwire {
    is_over: Arc<AtomicBool>,
    tracer: JoinHandle<Option<i64>>,
}

impl Tripwire {
    /// The first step is 0.
    pub fn set(pid: i32, step: usize) -> Self {
        let (is_over, (ready, is_ready)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let flag = is_over.clone();
        let tracer = std::thread::spawn(move || {
            seize_all(pid);
            ready.send(()).unwrap();
            follow(pid, step, &flag)
        });
        is_ready.recv().unwrap();
        Self { is_over, tracer }
    }

    /// Kills the process in any case. Returns the call that it was about to make, if it had tripped.
    pub fn finish(self) -> Option<i64> {
        self.is_over.store(true, Ordering::Relaxed);
        self.tracer.join().unwrap()
    }
}

fn trace(request: u32, thread: i32, data: usize) -> bool {
    // SAFETY: only `PTRACE_GETREGS` takes a pointer, and it is given one to its registers.
    unsafe { ptrace(request, thread, 0, data) == 0 }
}

fn seize_all(pid: i32) {
    let mut seen = HashSet::new();
    loop {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let threads = threads.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap());
        let new: Vec<i32> = threads.filter(|&thread| seen.insert(thread)).collect();
        if new.is_empty() {
            return;
        }
        for thread in new {
            trace(PTRACE_SEIZE, thread, (PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE) as usize);
            trace(PTRACE_INTERRUPT, thread, 0);
        }
    }
}

fn follow(pid: i32, mut steps_left: usize, is_over: &AtomicBool) -> Option<i64> {
    let (mut tripped, mut is_killed) = (None, false);
    loop {
        if !is_killed && (tripped.is_some() || is_over.load(Ordering::Relaxed)) {
            // SAFETY: the call takes no pointers.
            is_killed = unsafe { kill(pid, SIGKILL) } == 0;
        }
        // SAFETY: it is all integers, and the call fills it in.
        let (thread, ended) = unsafe {
            let mut info: siginfo_t = std::mem::zeroed();
            let flags = WEXITED | WSTOPPED | WNOHANG | WNOWAIT | __WALL | __WNOTHREAD;
            waitid(P_ALL, 0, &mut info, flags);
            (info.si_pid(), info.si_code != CLD_TRAPPED)
        };
        match thread {
            0 => std::thread::sleep(Duration::from_micros(50)),
            // Its parent reaps it.
            _ if thread == pid && ended => return tripped,
            _ => {
                let mut status = 0;
                // SAFETY: `status` outlives the call.
                unsafe { waitpid(thread, &mut status, __WALL) };
                let is_call = WSTOPSIG(status) == SIGTRAP | 0x80;
                if let Some(call) = is_call.then(|| step(thread)).flatten() {
                    match steps_left.checked_sub(1) {
                        Some(left) => steps_left = left,
                        None => tripped = tripped.or(Some(call)),
                    }
                }
                let signal = if is_call || status >> 16 != 0 { 0 } else { WSTOPSIG(status) };
                if tripped.is_none() {
                    trace(PTRACE_SYSCALL, thread, signal as usize);
                }
            }
        }
    }
}

/// The call that a thread is entering, if that is a step.
#[allow(non_upper_case_globals, reason = "libc's names for system calls")]
fn step(thread: i32) -> Option<i64> {
    /// To make a snapshot, and to destroy a subvolume in two ways.
    const BTRFS: [u64; 3] = [0x9417, 0x940f, 0x943f];
    // SAFETY: it is all integers.
    let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
    trace(PTRACE_GETREGS, thread, (&raw mut registers).expose_provenance());
    let is_step = match registers.orig_rax as i64 {
        SYS_fsync | SYS_fdatasync | SYS_syncfs | SYS_rename | SYS_renameat | SYS_renameat2
        | SYS_mkdir | SYS_mkdirat | SYS_rmdir | SYS_link | SYS_linkat | SYS_unlink
        | SYS_unlinkat | SYS_connect | SYS_sendto | SYS_socketpair | SYS_vfork => true,
        SYS_ioctl => BTRFS.contains(&(registers.rsi & 0xffff)),
        _ => false,
    };
    (is_step && registers.rax as i64 == -ENOSYS as i64).then_some(registers.orig_rax as i64)
}
