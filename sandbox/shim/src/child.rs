//! Work that goes on beside a launch, during which the shim may have no second thread.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// Dropping it waits for its end.
pub struct Child(Pid);

impl Child {
    /// The shim must have one thread.
    pub fn fork(work: impl FnOnce()) -> io::Result<Self> {
        // SAFETY: there is no other thread, and the child leaves without running any destructor.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                // The daemon learns of the shim's death from this socket.
                libc::close(0);
                let _ = catch_unwind(AssertUnwindSafe(work));
                libc::_exit(0);
            }
            pid
        };
        Pid::from_raw(pid.max(0)).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub fn pid(&self) -> Pid {
        self.0
    }

    pub fn kill(&self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
    }
}
