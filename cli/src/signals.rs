//! The signals that ask this process to stop.

use std::{fmt, future::poll_fn, io, mem::MaybeUninit, ptr, task::Poll};

use nix::{libc, sys::signal::Signal};
use tokio::signal::unix::{self, SignalKind};

/// The work was given up because of this signal.
#[derive(Debug)]
pub struct Interrupted(pub Signal);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "interrupted by {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

/// Once this is made, SIGINT, SIGTERM and SIGHUP no longer end the process.
pub struct Interrupts(Vec<(Signal, unix::Signal)>);

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter();
        let listen = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        signals.filter(|&s| !is_ignored(s)).map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|cx| {
            let mut listeners = self.0.iter_mut();
            let arrived = listeners.find_map(|(s, l)| l.poll_recv(cx).is_ready().then_some(*s));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `work` unless a signal comes first, in which case it is dropped.
    pub async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        tokio::select! {
            result = work => Ok(result),
            signal = self.next() => Err(Interrupted(signal)),
        }
    }
}

/// A signal that the parent chose to ignore, as `nohup` does, stays ignored.
fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes the old one, to memory of the right type,
    // and all zeros are a valid `sigaction` should it write nothing.
    let action = unsafe {
        libc::sigaction(signal as i32, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}
