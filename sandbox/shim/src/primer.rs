//! The first move of a process between cgroups waits for an RCU grace period, which can take 30 ms,
//! and those that follow closely do not. So a child makes that first move while the instance's files
//! are prepared, and repeats it until init has been moved. It moves a second child, since recent
//! kernels let a process move itself with no such wait, and so with no such effect.

use std::{fs::File, io};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::Cgroup;

const PERIOD_US: u32 = 2_000;
/// A launch that takes longer would hardly notice the wait.
const MOVES: u32 = 50;

/// Dropping it ends the children.
pub struct Primer {
    _mover: Child,
    _moved: Child,
}

struct Child(Pid);

impl Primer {
    pub fn start(cgroup: &Cgroup) -> io::Result<Self> {
        let members = cgroup.restartable().path().join("cgroup.procs");
        let members = File::options().write(true).open(members)?;
        let moved = Child::repeat(|| ())?;
        let pid = moved.0.as_raw_nonzero().to_string();
        let mover = Child::repeat(|| _ = rustix::io::write(&members, pid.as_bytes()))?;
        Ok(Self { _mover: mover, _moved: moved })
    }
}

impl Child {
    fn repeat(step: impl Fn()) -> io::Result<Self> {
        // SAFETY: the shim has one thread, and the child leaves without running any destructor.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                // The daemon learns of the shim's death from this socket.
                libc::close(0);
                for _ in 0..MOVES {
                    step();
                    libc::usleep(PERIOD_US);
                }
                libc::_exit(0);
            }
            pid
        };
        Pid::from_raw(pid.max(0)).map(Self).ok_or_else(io::Error::last_os_error)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
    }
}
