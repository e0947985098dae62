//! A command's process and streams, from its start until nothing holds its output.

use std::{collections::VecDeque, os::fd::OwnedFd};

use rustix::{
    buffer::spare_capacity,
    io::{Errno, ioctl_fionread, read, write},
    process::{Pid, WaitStatus},
    termios::{SpecialCodeIndex, Winsize, tcgetattr, tcsetwinsize},
};
use turnpoint_wire::init::{FromInit, Stream, TerminalSize};

use crate::session::Session;

const READ_BYTES: usize = 64 << 10;

/// Init's ends of a command's streams. None of them blocks.
pub struct Ends {
    pub input: Option<OwnedFd>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    pub terminal: bool,
}

pub struct Job {
    command: u64,
    /// Also its process group.
    pid: Pid,
    running: bool,
    pub paused: bool,
    ends: Ends,
    pending: VecDeque<Input>,
    session: Option<Session>,
}

struct Input {
    token: u64,
    data: Vec<u8>,
    written: usize,
    close: bool,
}

impl Job {
    pub fn new(command: u64, pid: Pid, ends: Ends, session: Option<Session>) -> Self {
        Self { command, pid, running: true, paused: false, ends, pending: VecDeque::new(), session }
    }

    pub fn runs_as(&self, pid: Pid) -> bool {
        self.running && self.pid == pid
    }

    pub fn is_closed(&self) -> bool {
        !self.running && self.outputs().next().is_none()
    }

    pub fn outputs(&self) -> impl Iterator<Item = (Stream, &OwnedFd)> {
        [(Stream::Stdout, &self.ends.stdout), (Stream::Stderr, &self.ends.stderr)]
            .into_iter()
            .filter_map(|(stream, end)| Some((stream, end.as_ref()?)))
    }

    pub fn waiting_input(&self) -> Option<&OwnedFd> {
        self.ends.input.as_ref().filter(|_| !self.pending.is_empty())
    }

    /// Reads once, and returns how much.
    pub fn read(&mut self, stream: Stream, news: &mut Vec<FromInit>) -> usize {
        let end = match stream {
            Stream::Stdout => &mut self.ends.stdout,
            Stream::Stderr => &mut self.ends.stderr,
        };
        // Not on the stack, which nothing wipes.
        let mut data = Vec::with_capacity(READ_BYTES);
        match end.as_ref().map(|fd| read(fd, spare_capacity(&mut data))) {
            Some(Ok(length @ 1..)) => {
                data.shrink_to_fit();
                news.push(FromInit::Output { command: self.command, stream, data: data.into() });
                return length;
            }
            Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            _ => *end = None,
        }
        0
    }

    /// Reads what has been written so far, but does not chase a writer that keeps on.
    pub fn drain(&mut self, news: &mut Vec<FromInit>) {
        let backlog = |fd| ioctl_fionread(fd).unwrap_or(0) as usize;
        // A terminal holds more than it reports, so each stream gets one buffer's grace.
        let budgets: Vec<_> = self.outputs().map(|(s, fd)| (s, backlog(fd) + READ_BYTES)).collect();
        for (stream, mut budget) in budgets {
            while budget > 0
                && let length @ 1.. = self.read(stream, news)
            {
                budget = budget.saturating_sub(length);
            }
        }
    }

    pub fn queue_input(
        &mut self,
        token: u64,
        mut data: Vec<u8>,
        close: bool,
        news: &mut Vec<FromInit>,
    ) {
        if let (true, true, Some(terminal)) = (close, self.ends.terminal, &self.ends.input)
            && let Ok(settings) = tcgetattr(terminal)
        {
            // A terminal has no end but this key, which first has to finish any open line.
            let presses = if data.last().is_some_and(|&last| last != b'\n') { 2 } else { 1 };
            data.extend(std::iter::repeat_n(
                settings.special_codes[SpecialCodeIndex::VEOF],
                presses,
            ));
        }
        self.pending.push_back(Input { token, data, written: 0, close });
        self.feed(news);
    }

    /// Writes as much pending input as fits.
    pub fn feed(&mut self, news: &mut Vec<FromInit>) {
        while let Some(input) = self.pending.front_mut() {
            let rest = &input.data[input.written..];
            let accepted = match self.ends.input.as_ref().map(|fd| write(fd, rest)) {
                Some(Ok(length)) if length < rest.len() => return input.written += length,
                Some(Err(Errno::AGAIN | Errno::INTR)) if self.ends.stdout.is_some() => return,
                Some(Err(Errno::AGAIN | Errno::INTR)) if !self.ends.terminal => return,
                Some(Ok(_)) => true,
                Some(Err(_)) | None => false,
            };
            if !accepted || input.close && !self.ends.terminal {
                self.ends.input = None;
            }
            news.push(FromInit::InputTaken { token: input.token, accepted });
            self.pending.pop_front();
        }
    }

    pub fn signal(&self, signal: i32) {
        let pid = self.pid.as_raw_pid();
        // SAFETY: `kill` takes no pointers.
        unsafe {
            // Just after the fork, the child has no group of its own yet.
            if libc::kill(-pid, signal) != 0 && self.running {
                libc::kill(pid, signal);
            }
        }
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Some(terminal) = &self.ends.stdout {
            let _ = tcsetwinsize(terminal, winsize(size));
        }
    }

    pub fn exited(&mut self, status: WaitStatus, news: &mut Vec<FromInit>) {
        self.running = false;
        self.drain(news);
        self.ends.input = None;
        self.feed(news);
        let command = self.command;
        let session_record = self.session.take().and_then(|session| {
            session.saved_record().unwrap_or_else(|error| {
                let data = format!("turnpoint: the session was not saved: {error}\n").into_bytes();
                news.push(FromInit::Output { command, stream: Stream::Stderr, data: data.into() });
                None
            })
        });
        let signal = status.terminating_signal();
        let code = status.exit_status().unwrap_or(128 + signal.unwrap_or(0));
        news.push(FromInit::Exited { command, code, signal, session_record });
    }
}

pub fn winsize(size: TerminalSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}
