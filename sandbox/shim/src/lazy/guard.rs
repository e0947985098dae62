//! Once the last descriptor of a `userfaultfd` is closed, missing pages read as zeros. So a second
//! process keeps each one open, and kills the instance if the shim dies.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::uffd::{Uffd, send_descriptor};
use crate::Cgroup;

/// Room for tens of thousands of descriptors.
const QUEUE_BYTES: usize = 32 << 20;

/// Dropping it kills the instance.
pub struct Guard {
    /// The guard never reads its end, so what is sent here stays open for as long as it lives.
    socket: UnixStream,
    pid: Pid,
}

impl Guard {
    pub fn start(cgroup: &Cgroup) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, QUEUE_BYTES);
        let kill = File::options().write(true).open(cgroup.path().join("cgroup.kill"))?;
        // SAFETY: the child makes only system calls, on descriptors and memory that it has inherited.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::dup2(theirs.as_raw_fd(), 0);
                libc::dup2(kill.as_raw_fd(), 1);
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
                let mut hangup = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
                while libc::poll(&mut hangup, 1, -1) < 1 {}
                libc::write(1, c"1".as_ptr().cast(), 1);
                // A task in a system call may read a page before it notices that it was killed.
                libc::sleep(1);
                libc::_exit(0);
            }
            pid
        };
        Ok(Self { pid: Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?, socket })
    }

    pub fn hold(&self, uffd: &Uffd) -> io::Result<()> {
        send_descriptor(&self.socket, uffd)
    }

    pub fn dismiss(self) {
        let _ = kill_process(self.pid, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
    }
}
