//! The kernel's `userfaultfd`, for the address space of another process.

use std::{
    fs::File,
    io,
    mem::MaybeUninit,
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use rustix::{
    io::Errno,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use crate::{mend::tracee::Tracee, pages::PAGE};

pub const DEVICE: &str = "/dev/userfaultfd";

const NEW: u64 = 0xAA00;
const API: u64 = 0xC018_AA3F;
const REGISTER: u64 = 0xC020_AA00;
const WAKE: u64 = 0x8010_AA02;
const COPY: u64 = 0xC028_AA03;
const ZERO: u64 = 0xC020_AA04;
const VERSION: u64 = 0xAA;
/// Fork, remap, remove and unmap.
const EVENTS: u64 = 1 << 1 | 1 << 2 | 1 << 3 | 1 << 6;
const MISSING: u64 = 1;

pub struct Uffd(OwnedFd);

pub enum Event {
    Fault(u64),
    Fork(Uffd),
    Moved {
        from: Range<u64>,
        to: u64,
    },
    /// It was unmapped, or its content was given up.
    Dropped(Range<u64>),
}

impl Uffd {
    /// Only a process itself can make one, so it is lent the device, and then closes all that it got.
    /// It must be waiting for CRIU, with none of its own code running.
    pub fn of(pid: i32) -> io::Result<Self> {
        let process = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let take = |fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty());
        let mut task = Tracee::stop(pid)?;
        let at = task.scratch();
        task.call(libc::SYS_socketpair, &[libc::AF_UNIX as u64, libc::SOCK_DGRAM as u64, 0, at])?;
        let (ours, theirs) = (task.read_int(at)?, task.read_int(at + 4)?);
        send_descriptor(take(ours)?, File::options().read(true).write(true).open(DEVICE)?)?;

        // A `msghdr` of seven words with no data, and then room for one descriptor's `cmsghdr`.
        let (control, words) = (at + 56, [0, 0, 0, 0, at + 56, 24, 0, 0, 0, u64::MAX]);
        task.lend(words.map(u64::to_ne_bytes).as_flattened())?;
        task.call(libc::SYS_recvmsg, &[theirs as u64, at, libc::MSG_DONTWAIT as u64])?;
        let device = task.read_int(control + 16)?;
        let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK) as u64;
        let made = task.call(libc::SYS_ioctl, &[device as u64, NEW, flags])? as i32;
        let uffd = Self(take(made)?);
        for fd in [ours, theirs, device, made] {
            task.call(libc::SYS_close, &[fd as u64])?;
        }
        uffd.ask(API, &mut [VERSION, EVENTS, 0])?;
        Ok(uffd)
    }

    pub fn register(&self, range: &Range<u64>) -> io::Result<()> {
        Ok(self.ask(REGISTER, &mut [range.start, range.end - range.start, MISSING, 0])?)
    }

    /// Returns how many of the bytes went in, and wakes whoever waited for those.
    pub fn copy(&self, address: u64, pages: &[u8]) -> Result<u64, Errno> {
        let mut words = [address, pages.as_ptr() as u64, pages.len() as u64, 0, 0];
        let outcome = self.ask(COPY, &mut words);
        if words[4].cast_signed() > 0 { Ok(words[4]) } else { outcome.map(|()| 0) }
    }

    pub fn zero(&self, address: u64) -> Result<(), Errno> {
        self.ask(ZERO, &mut [address, PAGE, 0, 0])
    }

    /// Whoever waits for the page tries again.
    pub fn wake(&self, address: u64) {
        let _ = self.ask(WAKE, &mut [address, PAGE]);
    }

    /// Whether some change to its mappings has begun whose event has not been read, or only just.
    /// The kernel says that before it finds fault with a request.
    pub fn is_changing(&self) -> bool {
        self.ask(ZERO, &mut [0; 4]) == Err(Errno::AGAIN)
    }

    pub fn next_event(&self) -> io::Result<Option<Event>> {
        let mut message = [[0; 8]; 4];
        match rustix::io::retry_on_intr(|| rustix::io::read(self, message.as_flattened_mut())) {
            Err(Errno::AGAIN) => return Ok(None),
            other => other?,
        };
        let [_, first, second, third] = message.map(u64::from_ne_bytes);
        Ok(Some(match message[0][0] {
            0x12 => Event::Fault(second / PAGE * PAGE),
            // SAFETY: the kernel has just opened that descriptor for this process.
            0x13 => Event::Fork(Self(unsafe { OwnedFd::from_raw_fd(first as i32) })),
            0x14 => Event::Moved { from: first..first + third, to: second },
            0x15 | 0x16 => Event::Dropped(first..second),
            other => return Err(io::Error::other(format!("the kernel sent event {other}"))),
        }))
    }

    fn ask(&self, request: u64, words: &mut [u64]) -> Result<(), Errno> {
        // SAFETY: each request's struct is the words that its caller gives, and the only pointer
        // among them that is into this process is to the bytes which `copy` has borrowed.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, words.as_mut_ptr()) } {
            0.. => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn send_descriptor(socket: impl AsFd, descriptor: impl AsFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (descriptors, flags) = ([descriptor.as_fd()], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[io::IoSlice::new(&[0])], &mut control, flags)?;
    Ok(())
}
