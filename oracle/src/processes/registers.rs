//! A frozen thread's registers, through `ptrace`.

use std::{ffi::c_void, fmt, io, mem::zeroed, ops::Range};

use libc::*;

use crate::{
    content,
    system::{Task, checked},
};

pub const SUBJECT: &str = "registers";
/// The errors with which the kernel notes that an interrupted call is to be made again.
const RESTARTS: [i64; 3] = [-512, -513, -514];
/// The same for a call that goes on with the time that it has left. That time is the kernel's own,
/// so in a restored copy the call returns `EINTR`.
const RESUMES: i64 = -516;
const NT_X86_XSTATE: usize = 0x202;
/// The x87 and SSE registers, and the upper halves of AVX's, in the `XSAVE` layout.
const VECTORS: [Range<usize>; 3] = [24..28, 32..416, 576..832];

pub struct Registers {
    general: user_regs_struct,
    vectors: String,
    pub blocked_signals: u64,
    /// Where the kernel tells the thread which processor it is on.
    rseq: u64,
}

impl Registers {
    pub fn of(thread: Task) -> io::Result<Self> {
        let request = |request, address: usize, data: *mut c_void| {
            // SAFETY: each use below passes what its request writes to, and the size if it takes one.
            checked(unsafe { ptrace(request, thread.0, address, data) })
        };
        let none = std::ptr::null_mut();
        request(PTRACE_SEIZE, 0, none)
            .map_err(|cause| io::Error::other(format!("cannot trace a thread: {cause}")))?;
        let read = || {
            request(PTRACE_INTERRUPT, 0, none)?;
            // SAFETY: the status is not asked for.
            checked(unsafe { waitpid(thread.0, none.cast(), __WALL) })?;
            // SAFETY: it is all integers.
            let mut general: user_regs_struct = unsafe { zeroed() };
            let (mut state, mut blocked_signals, mut rseq) = ([0u8; 832], 0u64, [0u64; 3]);
            let mut vector = iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
            request(PTRACE_GETREGS, 0, (&raw mut general).cast())?;
            request(PTRACE_GETREGSET, NT_X86_XSTATE, (&raw mut vector).cast())?;
            request(PTRACE_GETSIGMASK, 8, (&raw mut blocked_signals).cast())?;
            request(PTRACE_GET_RSEQ_CONFIGURATION, 24, (&raw mut rseq).cast())?;
            let vectors = content::of_bytes(&VECTORS.map(|range| &state[range]).concat());
            Ok(Self { general, vectors, blocked_signals, rseq: rseq[0] })
        };
        let registers = read();
        request(PTRACE_DETACH, 0, none).and(registers)
    }

    pub fn kernel_writes(&self) -> Option<Range<u64>> {
        (self.rseq != 0).then_some(self.rseq..self.rseq.saturating_add(32))
    }
}

/// A thread in an interrupted call reads like one that is about to make it, as a restored one is.
impl fmt::Display for Registers {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const ARITHMETIC_AND_DIRECTION: u64 = 0xcd5;
        let mut r = self.general;
        let in_call = r.orig_rax as i64 >= 0;
        if in_call && RESTARTS.contains(&(r.rax as i64)) {
            (r.rip, r.rax) = (r.rip.wrapping_sub(2), r.orig_rax);
        } else if in_call && r.rax as i64 == RESUMES {
            r.rax = -EINTR as u64;
        }
        let flags = r.eflags & ARITHMETIC_AND_DIRECTION;
        write!(out, "ip {:x}; sp {:x}; ax {:x}; flags {flags:x}; ", r.rip, r.rsp, r.rax)?;
        write!(out, "arguments {:x?}; ", [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9])?;
        write!(out, "others {:x?}; ", [r.rbx, r.rbp, r.rcx, r.r11, r.r12, r.r13, r.r14, r.r15])?;
        write!(out, "bases {:x?}; rseq {:x}; ", [r.fs_base, r.gs_base], self.rseq)?;
        write!(out, "vectors {}", self.vectors)
    }
}
