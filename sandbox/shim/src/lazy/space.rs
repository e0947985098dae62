//! One address space, whose missing pages move, go and are inherited as its process works.
//!
//! Threads may report their changes out of order. So all that is heard between two moments with no
//! change under way is taken together, and if the order could matter, the restore fails.

use std::{
    io,
    ops::Range,
    time::{Duration, Instant},
};

use rustix::io::Errno;
use turnpoint_chunks::{FileId, OpenImage};

use super::{
    guard::Guard,
    uffd::{Event, Uffd},
};
use crate::pages::{PAGE, Run, Runs};

const FAULT_BYTES: u64 = 8 * PAGE;
const STEP_BYTES: u64 = 64 * PAGE;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Space {
    uffd: Uffd,
    /// On the host. The kernel does not give a child's.
    pid: Option<i32>,
    file: FileId,
    pending: Runs,
    /// Pages that threads are waiting for.
    wanted: Vec<u64>,
}

impl Space {
    pub fn new(uffd: Uffd, pid: Option<i32>, file: FileId, pending: Runs) -> Self {
        Self { uffd, pid, file, pending, wanted: Vec::new() }
    }

    pub fn is_whole(&self) -> bool {
        self.pending.is_empty()
    }

    /// Takes in what has happened, and returns the spaces of any new children.
    pub fn listen(&mut self, guard: &Guard) -> io::Result<Vec<Self>> {
        let (mut children, mut arrived) = (Vec::new(), Vec::<Range<u64>>::new());
        let (start, mut is_unsure, mut has_dropped) = (Instant::now(), false, false);
        loop {
            let has_arrived = |range: &Range<u64>| {
                arrived.iter().any(|it| it.start < range.end && range.start < it.end)
            };
            match self.uffd.next_event()? {
                Some(Event::Fault(address)) => self.wanted.push(address),
                Some(Event::Fork(uffd)) => {
                    guard.hold(&uffd)?;
                    children.push(Self::new(uffd, None, self.file, self.pending.clone()));
                }
                Some(Event::Dropped(range)) => {
                    is_unsure |= has_arrived(&range);
                    has_dropped |= !self.pending.take(&range).is_empty();
                }
                Some(Event::Moved { from, to }) => {
                    let (runs, place) =
                        (self.pending.take(&from), to..to + (from.end - from.start));
                    is_unsure |= has_arrived(&from) | !self.pending.take(&place).is_empty();
                    arrived.extend((!runs.is_empty()).then_some(place));
                    for run in runs {
                        self.pending.insert(Run { address: run.address - from.start + to, ..run });
                    }
                }
                None if !self.uffd.is_changing() => break,
                None if start.elapsed() > PATIENCE => return Err(io::ErrorKind::TimedOut.into()),
                None => std::thread::yield_now(),
            }
        }
        is_unsure |= (has_dropped || !arrived.is_empty()) && !children.is_empty();
        if is_unsure && !self.has_one_thread() {
            return Err(io::Error::other("threads moved memory in an order that is not known"));
        }
        Ok(children)
    }

    /// Serves the threads that are waiting.
    pub fn answer(&mut self, image: &mut OpenImage, buffer: &mut Vec<u8>) -> io::Result<()> {
        for address in std::mem::take(&mut self.wanted) {
            match self.pending.first_within(&(address..address + FAULT_BYTES)) {
                Some(run) if run.address == address => self.copy(run, image, buffer)?,
                // After any failure the thread faults again, or finds that it need not.
                _ => _ = self.uffd.zero(address),
            }
            self.uffd.wake(address);
        }
        Ok(())
    }

    /// Fills in a few more pages.
    pub fn step(&mut self, image: &mut OpenImage, buffer: &mut Vec<u8>) -> io::Result<()> {
        let next = self.pending.runs().next();
        let next = next.and_then(|run| run.within(&(run.address..run.address + STEP_BYTES)));
        next.map_or(Ok(()), |run| self.copy(run, image, buffer))
    }

    fn copy(&mut self, run: Run, image: &mut OpenImage, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.clear();
        image
            .read(self.file, run.chunk..run.chunk + run.pages, buffer)
            .map_err(io::Error::other)?;
        let copied = match self.uffd.copy(run.address, buffer) {
            // They may be in two mappings by now.
            Err(Errno::NOENT) => self.uffd.copy(run.address, &buffer[..PAGE as usize]),
            other => other,
        };
        let bytes = match copied {
            Ok(bytes) => bytes,
            // A child that was forked as its parent unmapped the page, or had it copied.
            Err(Errno::NOENT) if !self.uffd.is_changing() => PAGE,
            Err(Errno::EXIST) if self.pid.is_none() => PAGE,
            Err(Errno::AGAIN | Errno::NOENT | Errno::INTR) => 0,
            // It has exited, or runs another program.
            Err(Errno::SRCH) => u64::MAX / PAGE * PAGE - run.address,
            Err(other) => return Err(other.into()),
        };
        self.pending.take(&(run.address..run.address + bytes));
        Ok(())
    }

    fn has_one_thread(&self) -> bool {
        let threads = |pid| std::fs::read_dir(format!("/proc/{pid}/task")).map(Iterator::count);
        self.pid.is_some_and(|pid| threads(pid).is_ok_and(|count| count == 1))
    }
}

impl std::os::fd::AsFd for Space {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.uffd.as_fd()
    }
}
