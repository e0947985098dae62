//! Makes a system call in a task that CRIU is restoring, and that is waiting for its next stage.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use libc::user_regs_struct;
use nix::{
    sys::{
        ptrace::{self, Options},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

const PATIENCE: Duration = Duration::from_secs(10);
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
/// Well past the red zone.
const SCRATCH_BYTES: u64 = 512;

pub struct Tracee {
    pid: Pid,
    /// With these it makes its interrupted call afresh.
    resume: user_regs_struct,
}

impl Tracee {
    pub fn stop(pid: i32) -> io::Result<Self> {
        let (pid, start) = (Pid::from_raw(pid), Instant::now());
        loop {
            ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD)?;
            ptrace::interrupt(pid)?;
            waitpid(pid, Some(WaitPidFlag::__WALL))?;
            let stopped = ptrace::getregs(pid)?;
            // Waiting again is harmless, and the call shows where there is an instruction to use.
            if stopped.orig_rax == libc::SYS_futex as u64 {
                let (rip, rax) = (stopped.rip - SYSCALL_INSTRUCTION_BYTES, stopped.orig_rax);
                return Ok(Self {
                    pid,
                    resume: user_regs_struct { rip, rax, orig_rax: !0, ..stopped },
                });
            }
            ptrace::detach(pid, None)?;
            if start.elapsed() > PATIENCE {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// The address of a few free bytes on its stack.
    pub fn scratch(&self) -> u64 {
        self.resume.rsp - SCRATCH_BYTES
    }

    /// Puts a few bytes there, and returns their address.
    pub fn lend(&mut self, bytes: &[u8]) -> io::Result<u64> {
        self.memory()?.write_all_at(bytes, self.scratch()).map(|()| self.scratch())
    }

    pub fn read_int(&self, address: u64) -> io::Result<i32> {
        let mut bytes = [0; 4];
        self.memory()?.read_exact_at(&mut bytes, address).map(|()| i32::from_ne_bytes(bytes))
    }

    fn memory(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(format!("/proc/{}/mem", self.pid))
    }

    pub fn call(&mut self, call: i64, arguments: &[u64]) -> io::Result<u64> {
        let [rdi, rsi, rdx, r10] = std::array::from_fn(|at| *arguments.get(at).unwrap_or(&0));
        ptrace::setregs(
            self.pid,
            user_regs_struct { rax: call as u64, rdi, rsi, rdx, r10, ..self.resume },
        )?;
        for _entry_and_exit in 0..2 {
            ptrace::syscall(self.pid, None)?;
            match waitpid(self.pid, Some(WaitPidFlag::__WALL))? {
                WaitStatus::PtraceSyscall(_) => {}
                other => return Err(io::Error::other(format!("it was disturbed: {other:?}"))),
            }
        }
        match ptrace::getregs(self.pid)?.rax as i64 {
            errno @ -4095..0 => Err(io::Error::from_raw_os_error(-errno as i32)),
            result => Ok(result as u64),
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // Either fails only if the task has died, which CRIU reports.
        let _ =
            ptrace::setregs(self.pid, self.resume).and_then(|()| ptrace::detach(self.pid, None));
    }
}
