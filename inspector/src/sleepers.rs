//! Tells the stir that a freeze gives every sleeper from a real run.
//!
//! Without this each checkpoint would cause the next. A thread is excused if it slept at the cut,
//! and after the thaw went straight back into the same wait, with nothing read or written.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{Target, survey::procfs};

/// How long after a thaw the sleepers have to lie down again.
const PATIENCE: Duration = Duration::from_millis(100);
/// A program may round its timeout up, and so be due a little before its wait is.
const ROUNDING: Duration = Duration::from_millis(10);
const RESTART_SYSCALL: i64 = 219;

/// Where each thread slept, by its id within the sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waits(BTreeMap<u32, Wait>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wait {
    call: i64,
    arguments: Vec<u64>,
    stack: u64,
    code: u64,
}

/// A frozen thread, and what its excuse will be checked against.
pub struct Sleeper {
    thread: u32,
    wait: Wait,
    switches: u64,
    traffic: String,
    /// The time that it had left, or its deadline.
    timer: Option<[u8; 16]>,
    /// The earliest that its wait can have been due to end.
    due: Option<Instant>,
}

/// How a wait can end by itself.
#[derive(Debug, PartialEq)]
enum Timeout {
    Never,
    /// The kernel keeps the time left, or the deadline, at this address.
    At(u64),
    /// A freeze ends it, and the program works out the time left by itself.
    After(Duration),
    Unknown,
}

impl Waits {
    /// `None` unless every thread but init is asleep.
    pub(crate) fn observe(target: &Target) -> Option<Self> {
        let waits = threads(target)?.into_iter().map(|thread| {
            let status = procfs::read(thread, "status").ok().filter(|status| is_asleep(status))?;
            Some((procfs::last_number(&status, "NSpid:").ok()?, Wait::of(thread)?))
        });
        waits.collect::<Option<_>>().map(Self)
    }

    /// Call while frozen. `None` if some thread has no wait on record. No wait that a freeze ends
    /// is older than `began`.
    pub(crate) fn sleepers(&self, target: &Target, began: Option<Instant>) -> Option<Vec<Sleeper>> {
        let sleeper = |thread| {
            let status = procfs::read(thread, "status").ok().filter(|it| !is_signalled(it))?;
            let wait = self.0.get(&procfs::last_number(&status, "NSpid:").ok()?)?.clone();
            let (switches, timer) = (switches(&status)?, wait.timer(thread));
            let due = match wait.timeout() {
                Timeout::After(span) => began.map(|began| began + span),
                _ => None,
            };
            Some(Sleeper { thread, wait, switches, traffic: traffic(thread)?, timer, due })
        };
        threads(target)?.into_iter().map(sleeper).collect()
    }
}

/// Whether all have gone back to sleep as they were.
///
/// A timer may have run out during the freeze. If the saved image is of this very cut, a restored
/// copy meets that moment too. An older image is still far from it, so then each thread must show
/// that its timer is the one that it had.
pub fn settled(sleepers: &[Sleeper], image_is_of_this_cut: bool) -> bool {
    let start = Instant::now();
    sleepers.iter().all(|sleeper| {
        loop {
            let Ok(status) = procfs::read(sleeper.thread, "status") else { return false };
            if is_asleep(&status) {
                return sleeper.is_back(&status, image_is_of_this_cut).unwrap_or(false);
            }
            if start.elapsed() > PATIENCE {
                return false;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    })
}

impl Sleeper {
    fn is_back(&self, status: &str, image_is_of_this_cut: bool) -> Option<bool> {
        let now = Wait::of(self.thread)?;
        let same_timer = match now.timeout() {
            Timeout::Never => true,
            Timeout::At(_) => self.timer.is_some() && now.timer(self.thread) == self.timer,
            Timeout::After(_) => self.due.is_some_and(|due| Instant::now() + ROUNDING < due),
            // The kernel resumes some waits by itself, and the thread's own code never runs.
            Timeout::Unknown => now.call == RESTART_SYSCALL,
        };
        // Read last, so that it covers what was read before it.
        let status_after = procfs::read(self.thread, "status").ok()?;
        let slept_once =
            [status, &status_after].map(switches).iter().all(|now| *now <= Some(self.switches + 1));
        let quiet = slept_once && traffic(self.thread)? == self.traffic;
        Some(quiet && self.wait.is_same(&now) && (same_timer || image_is_of_this_cut))
    }
}

impl Wait {
    fn of(thread: u32) -> Option<Self> {
        Self::parse(&procfs::read(thread, "syscall").ok()?)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let call = words.next()?.parse().ok()?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let mut arguments: Vec<_> = words.map(hex).collect::<Option<_>>()?;
        let (code, stack) = (arguments.pop()?, arguments.pop()?);
        Some(Self { call, arguments, stack, code })
    }

    /// Later arguments may differ, since a wait that is taken up again has less time left.
    fn is_same(&self, other: &Self) -> bool {
        let place = |wait: &Self| (wait.stack, wait.code, wait.arguments.first().copied());
        let calls = [self.call, other.call];
        place(self) == place(other) && (calls[0] == calls[1] || calls.contains(&RESTART_SYSCALL))
    }

    fn timeout(&self) -> Timeout {
        use libc::*;

        let argument = |index: usize| self.arguments.get(index).copied().unwrap_or(1);
        let never_if = |never| if never { Timeout::Never } else { Timeout::Unknown };
        let pointer = |index| {
            if argument(index) == 0 { Timeout::Never } else { Timeout::At(argument(index)) }
        };
        #[allow(non_upper_case_globals, reason = "libc's names for system calls")]
        match self.call {
            // -1 is a thread that was stopped outside any call.
            -1 | SYS_read | SYS_readv | SYS_write | SYS_open | SYS_openat | SYS_accept
            | SYS_accept4 | SYS_recvfrom | SYS_recvmsg | SYS_wait4 | SYS_waitid | SYS_pause
            | SYS_rt_sigsuspend | SYS_flock | SYS_fcntl | SYS_semop | SYS_msgrcv => Timeout::Never,
            SYS_poll => never_if((argument(2) as i32) < 0),
            SYS_epoll_wait | SYS_epoll_pwait => u64::try_from(argument(3) as i32)
                .map_or(Timeout::Never, |ms| Timeout::After(Duration::from_millis(ms))),
            SYS_futex | SYS_epoll_pwait2 => never_if(argument(3) == 0),
            SYS_rt_sigtimedwait => never_if(argument(2) == 0),
            SYS_select | SYS_pselect6 => pointer(4),
            SYS_ppoll => pointer(2),
            SYS_clock_nanosleep if argument(1) & TIMER_ABSTIME as u64 != 0 => pointer(2),
            _ => Timeout::Unknown,
        }
    }

    fn timer(&self, thread: u32) -> Option<[u8; 16]> {
        let Timeout::At(address) = self.timeout() else { return None };
        let mut time = [0; 16];
        File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut time, address).ok()?;
        Some(time)
    }
}

fn threads(target: &Target) -> Option<Vec<u32>> {
    let listing = fs::read_to_string(target.cgroup.join("cgroup.threads")).ok()?;
    Some(
        procfs::numbers(&listing)
            .filter(|&thread| thread != target.init_pid || target.is_foreign())
            .collect(),
    )
}

fn is_asleep(status: &str) -> bool {
    procfs::field(status, "State:").is_ok_and(|state| state.starts_with(['S', 'T']))
}

/// Whether a signal will be delivered at the thaw.
fn is_signalled(status: &str) -> bool {
    let mask = |name| u64::from_str_radix(procfs::field(status, name).ok()?, 16).ok();
    let deliverable = || Some((mask("SigPnd:")? | mask("ShdPnd:")?) & !mask("SigBlk:")?);
    deliverable() != Some(0)
}

fn switches(status: &str) -> Option<u64> {
    procfs::last_number(status, "voluntary_ctxt_switches:").ok()
}

/// How many bytes the thread has read and written.
fn traffic(thread: u32) -> Option<String> {
    Some(procfs::read(thread, &format!("task/{thread}/io")).ok()?.lines().take(2).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(call: i64, arguments: &str) -> Wait {
        Wait::parse(&format!("{call} {arguments} 0x7ff0 0x4010\n")).unwrap()
    }

    #[test]
    fn a_wait_is_known_by_its_place() {
        let epoll = wait(232, "0x3 0x10 0x1 0x64 0x0 0x0");
        assert!(epoll.is_same(&wait(232, "0x3 0x10 0x1 0x50 0x0 0x0")));
        assert!(!epoll.is_same(&wait(232, "0x4 0x10 0x1 0x64 0x0 0x0")));
        assert!(!epoll.is_same(&Wait { stack: 0, ..epoll.clone() }));
        assert_eq!(Wait::parse("running\n"), None);
    }

    #[test]
    fn only_known_waits_are_free_of_timers() {
        for (call, arguments, timeout) in [
            (288, "0x3 0x0 0x0 0x0 0x0 0x0", Timeout::Never),
            (232, "0x3 0x10 0x1 0xffffffff 0x0 0x0", Timeout::Never),
            (232, "0x3 0x10 0x1 0x64 0x0 0x0", Timeout::After(Duration::from_millis(100))),
            (230, "0x1 0x1 0x20 0x0 0x0 0x0", Timeout::At(0x20)),
            (230, "0x1 0x0 0x20 0x0 0x0 0x0", Timeout::Unknown),
            (999, "0x0 0x0 0x0 0x0 0x0 0x0", Timeout::Unknown),
        ] {
            assert_eq!(wait(call, arguments).timeout(), timeout, "{call} {arguments}");
        }
    }
}
