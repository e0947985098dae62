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
    for stream in [&one, &other] {
        let _ = (stream.set_nodelay(true), sockopt::set_socket_keepalive(stream, true));
    }
    let is_broken = AtomicBool::new(false);
    if tokio::try_join!(pump(&one, &other, &is_broken), pump(&other, &one, &is_broken)).is_err() {
        [one, other].iter().for_each(reset);
    }
}

/// Makes closing it send a reset.
pub fn reset(stream: &TcpStream) {
    let _ = sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

async fn pump(from: &TcpStream, to: &TcpStream, is_broken: &AtomicBool) -> io::Result<()> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let _ = fcntl_setpipe_size(&inlet, PIPE_BYTES);
    loop {
        let fill = || Ok(splice(from, None, &inlet, None, PIPE_BYTES, SpliceFlags::NONBLOCK)?);
        let mut waiting = from.async_io(Interest::READABLE, fill).await?;
        if waiting == 0 {
            // A write may have taken the error that this read would have had.
            if is_broken.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            let _ = shutdown(to, Shutdown::Write);
            return Ok(());
        }
        while waiting > 0 {
            let drain = || Ok(splice(&outlet, None, to, None, waiting, SpliceFlags::NONBLOCK)?);
            match to.async_io(Interest::WRITABLE, drain).await {
                Ok(sent) => waiting -= sent,
                // What that end had sent before it went is still to be passed on.
                Err(error) => {
                    is_broken.store(error.kind() != io::ErrorKind::BrokenPipe, Ordering::Relaxed);
                    return Ok(());
                }
            }
        }
    }
}
