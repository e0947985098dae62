//! Joins two connections. The bytes go through a pipe in the kernel, and are never copied.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use rustix::{
    net::{Shutdown, shutdown, sockopt},
    pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice},
};
use tokio::{io::Interest, net::TcpStream};

const PIPE_BYTES: usize = 256 << 10;

/// An end is passed on as an end, and a reset as a reset: a download that was cut short must not
/// look whole.
pub async fn both_ways(one: TcpStream, other: TcpStream) {
    [&one, &other].into_iter().for_each(tune);
    let ending = Ending::default();
    if tokio::try_join!(pump(&one, &other, &ending), pump(&other, &one, &ending)).is_err() {
        [one, other].iter().for_each(reset);
    }
}

/// What the two directions of a connection know of each other.
#[derive(Default)]
pub struct Ending {
    is_broken: AtomicBool,
    /// The gateway answers the client itself, so the server's end is not passed on.
    pub is_taken: AtomicBool,
}

impl Ending {
    /// What that end had sent before it went is still to be passed on.
    pub fn write_failed(&self, error: &io::Error) {
        self.is_broken.store(error.kind() != io::ErrorKind::BrokenPipe, Ordering::Relaxed);
    }

    /// Whether to pass an end on. A write may have taken the error that the read would have had.
    pub fn passes(&self) -> io::Result<bool> {
        match self.is_broken.load(Ordering::Relaxed) {
            true => Err(io::ErrorKind::ConnectionReset.into()),
            false => Ok(!self.is_taken.load(Ordering::Relaxed)),
        }
    }
}

pub fn tune(stream: &TcpStream) {
    let _ = (stream.set_nodelay(true), sockopt::set_socket_keepalive(stream, true));
}

/// Makes closing it send a reset.
pub fn reset(stream: &TcpStream) {
    let _ = sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

pub async fn pump(from: &TcpStream, to: &TcpStream, ending: &Ending) -> io::Result<()> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let _ = fcntl_setpipe_size(&inlet, PIPE_BYTES);
    loop {
        let fill = || Ok(splice(from, None, &inlet, None, PIPE_BYTES, SpliceFlags::NONBLOCK)?);
        let mut waiting = from.async_io(Interest::READABLE, fill).await?;
        if waiting == 0 {
            if ending.passes()? {
                let _ = shutdown(to, Shutdown::Write);
            }
            return Ok(());
        }
        while waiting > 0 {
            let drain = || Ok(splice(&outlet, None, to, None, waiting, SpliceFlags::NONBLOCK)?);
            match to.async_io(Interest::WRITABLE, drain).await {
                Ok(sent) => waiting -= sent,
                Err(error) => {
                    ending.write_failed(&error);
                    return Ok(());
                }
            }
        }
    }
}
