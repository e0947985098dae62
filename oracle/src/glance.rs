//! Tells what a freeze does to a sleeper from what a turn does.
//!
//! Most waits are taken up again by the kernel, and the process never knows. Those with a timeout
//! return to it or write to it, so its memory and registers at two cuts differ though nothing
//! happened between them. A glance just after one thaw and another just before the next freeze show
//! whether that is all.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use libc::*;

use crate::{
    Facts, Target,
    processes::{memory, registers},
    system::Task,
};

/// How long the sleepers have to lie down again.
const PATIENCE: Duration = Duration::from_millis(20);
/// Waits in which a freeze leaves no trace.
const SEAMLESS: [i64; 14] = [
    SYS_read,
    SYS_readv,
    SYS_write,
    SYS_open,
    SYS_openat,
    SYS_accept,
    SYS_accept4,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_wait4,
    SYS_waitid,
    SYS_pause,
    SYS_flock,
    SYS_fcntl,
];

/// For each process that a freeze would stir, its memory and its threads' waits.
#[derive(Clone, Default)]
pub struct Glance(BTreeMap<i32, String>);

impl Glance {
    /// It needs no freeze, and leaves out any process that does not keep still.
    pub fn take(target: &Target) -> Self {
        let start = Instant::now();
        // Each is looked at by itself, since any of them may be ending.
        let processes = Task::members(target).unwrap_or_default().into_iter();
        let sleepers = processes.filter(|process| process.0 != target.init).filter_map(|process| {
            let pid = process.inner_id().ok()?;
            let waits = loop {
                match waits(process).ok()? {
                    Some(waits) => break waits,
                    None if start.elapsed() > PATIENCE => return None,
                    None => std::thread::sleep(Duration::from_micros(200)),
                }
            };
            let call = |wait: &String| wait.split(' ').next()?.parse().ok();
            let is_stirred = waits.iter().filter_map(call).any(|call| !SEAMLESS.contains(&call));
            let memory = is_stirred.then(|| memory::digest(process))?.ok()?;
            Some((pid, waits.concat() + &memory))
        });
        Self(sleepers.collect())
    }

    /// Those that [`Self::covers`] excuses.
    pub fn pids(&self) -> Vec<i32> {
        self.0.keys().copied().collect()
    }

    /// One that excuses these, and knows nothing else of them.
    pub fn of_pids(pids: &[i32]) -> Self {
        Self(pids.iter().map(|&pid| (pid, String::new())).collect())
    }

    /// Only the sleepers that are as they were, if there is an earlier glance.
    pub fn unchanged_since(mut self, earlier: Option<&Self>) -> Self {
        self.0.retain(|pid, seen| earlier.is_none_or(|earlier| earlier.0.get(pid) == Some(seen)));
        self
    }

    /// Only the sleepers that `other` has too, however they differ.
    pub fn among(mut self, other: &Self) -> Self {
        self.0.retain(|pid, _| other.0.contains_key(pid));
        self
    }

    /// Whether a freeze may have altered this fact, in one of its sleepers.
    pub fn covers(&self, subject: &[u8]) -> bool {
        match subject.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] {
            [b"process", pid, part, b"at", _] if part == memory::SUBJECT.as_bytes() => {
                self.has(pid)
            }
            [b"process", pid, b"thread", _, part] if part == registers::SUBJECT.as_bytes() => {
                self.has(pid)
            }
            _ => false,
        }
    }

    /// What can be expected of an image that was taken some freezes earlier.
    pub fn blur(&self, mut processes: Facts) -> Facts {
        processes.forget(|subject| self.covers(subject));
        processes
    }

    fn has(&self, pid: &[u8]) -> bool {
        String::from_utf8_lossy(pid).parse().is_ok_and(|pid| self.0.contains_key(&pid))
    }
}

/// `None` while a thread is running.
fn waits(process: Task) -> io::Result<Option<Vec<String>>> {
    let threads = process.threads()?.into_iter();
    let waits =
        threads.map(|(_, thread)| thread.text("syscall")).collect::<io::Result<Vec<_>>>()?;
    Ok((!waits.iter().any(|wait| wait.starts_with("running"))).then_some(waits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_has_just_ended_hides_no_sleeper() {
        let start = |seconds| std::process::Command::new("sleep").arg(seconds).spawn().unwrap();
        let (cgroup, mut sleeper, mut ended) =
            (tempfile::tempdir().unwrap(), start("999"), start("0"));
        ended.wait().unwrap();
        let members = format!("{}\n{}\n", ended.id(), sleeper.id());
        std::fs::write(cgroup.path().join("cgroup.procs"), members).unwrap();
        let target = Target { init: std::process::id() as i32, cgroup: cgroup.path() };
        let is_seen = (0..6000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            !Glance::take(&target).0.is_empty()
        });
        sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
        assert!(is_seen);
    }
}
