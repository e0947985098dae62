//! Socket options.

use std::{fs::File, io, os::fd::AsRawFd};

use libc::*;

use crate::system::checked;

/// Those that a program sets, and the kernel leaves alone.
const SHOWN: [(&str, i32, i32); 20] = [
    ("reuse address", SOL_SOCKET, SO_REUSEADDR),
    ("reuse port", SOL_SOCKET, SO_REUSEPORT),
    ("keep alive", SOL_SOCKET, SO_KEEPALIVE),
    ("broadcast", SOL_SOCKET, SO_BROADCAST),
    ("pass credentials", SOL_SOCKET, SO_PASSCRED),
    ("linger", SOL_SOCKET, SO_LINGER),
    ("receive timeout", SOL_SOCKET, SO_RCVTIMEO),
    ("send timeout", SOL_SOCKET, SO_SNDTIMEO),
    ("no delay", IPPROTO_TCP, TCP_NODELAY),
    ("cork", IPPROTO_TCP, TCP_CORK),
    ("idle time", IPPROTO_TCP, TCP_KEEPIDLE),
    ("deferred accept", IPPROTO_TCP, TCP_DEFER_ACCEPT),
    ("user timeout", IPPROTO_TCP, TCP_USER_TIMEOUT),
    ("low-water mark", SOL_SOCKET, SO_RCVLOWAT),
    ("timestamps", SOL_SOCKET, SO_TIMESTAMP),
    ("packet information", IPPROTO_IP, IP_PKTINFO),
    ("service type", IPPROTO_IP, IP_RECVTOS),
    ("path discovery", IPPROTO_IP, IP_MTU_DISCOVER),
    ("segment size", IPPROTO_UDP, UDP_SEGMENT),
    ("coalescing", IPPROTO_UDP, UDP_GRO),
];

pub trait Options {
    /// `None` if this kind of socket has no such option.
    fn words<const N: usize>(&self, level: i32, name: i32) -> Option<[i32; N]>;

    fn set(&self, level: i32, name: i32, value: i32) -> io::Result<()>;

    fn number(&self, level: i32, name: i32) -> Option<i32> {
        self.words(level, name).map(|[value]| value)
    }
}

impl Options for File {
    fn words<const N: usize>(&self, level: i32, name: i32) -> Option<[i32; N]> {
        let (mut value, mut length) = ([0; N], 4 * N as socklen_t);
        // SAFETY: `value` has room for `length` bytes.
        let result = unsafe {
            getsockopt(self.as_raw_fd(), level, name, (&raw mut value).cast(), &mut length)
        };
        checked(result).ok().map(|_| value)
    }

    fn set(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
        // SAFETY: the call reads four bytes.
        checked(unsafe { setsockopt(self.as_raw_fd(), level, name, (&raw const value).cast(), 4) })
            .map(drop)
    }
}

pub fn show(socket: &File) -> String {
    let set = SHOWN.into_iter().filter_map(|(label, level, name)| {
        let value = socket.words::<4>(level, name).filter(|value| *value != [0; 4])?;
        Some(format!("{label} {value:?}"))
    });
    set.collect::<Vec<_>>().join("; ")
}
