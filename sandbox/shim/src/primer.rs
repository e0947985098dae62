//! The first move of a process between cgroups waits for an RCU grace period, which can take 30 ms,
//! and those that follow closely do not. So a child makes that first move while the instance's files
//! are prepared, and repeats it until init has been moved. It moves a second child, since recent
//! kernels let a process move itself with no such wait, and so with no such effect.

use std::{fs::File, io, thread::sleep, time::Duration};

use crate::{Cgroup, child::Child};

const PERIOD: Duration = Duration::from_millis(2);
/// A launch that takes longer would hardly notice the wait.
const MOVES: u32 = 50;

/// Dropping it ends the children.
pub struct Primer([Child; 2]);

impl Primer {
    pub fn start(cgroup: &Cgroup) -> io::Result<Self> {
        let members = cgroup.restartable().path().join("cgroup.procs");
        let members = File::options().write(true).open(members)?;
        let moved = Child::fork(|| sleep(PERIOD * MOVES))?;
        let pid = moved.pid().as_raw_nonzero().to_string();
        let mover = Child::fork(|| {
            for _ in 0..MOVES {
                let _ = rustix::io::write(&members, pid.as_bytes());
                sleep(PERIOD);
            }
        })?;
        Ok(Self([mover, moved]))
    }
}

impl Drop for Primer {
    fn drop(&mut self) {
        self.0.iter().for_each(Child::kill);
    }
}
