//! Takes connections from the host, and from nobody else.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr,
};

use libc::{AF_VSOCK, VMADDR_CID_ANY, VMADDR_CID_HOST, sockaddr_vm, socklen_t};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

const ADDRESS_BYTES: socklen_t = size_of::<sockaddr_vm>() as socklen_t;

pub struct Listener(OwnedFd);

impl Listener {
    pub fn on(port: u32) -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // SAFETY: the address is as long as the call is told.
        if unsafe {
            libc::bind(socket.as_raw_fd(), ptr::from_ref(&address(port)).cast(), ADDRESS_BYTES)
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(Self(socket))
    }

    pub fn accept(&self) -> io::Result<File> {
        let (mut peer, mut length) = (address(0), ADDRESS_BYTES);
        // SAFETY: the address is as long as the call is told, and the new descriptor has no other owner.
        let connection = unsafe {
            match libc::accept4(
                self.0.as_raw_fd(),
                (&raw mut peer).cast(),
                &mut length,
                libc::SOCK_CLOEXEC,
            ) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        (peer.svm_cid == VMADDR_CID_HOST)
            .then_some(connection)
            .ok_or(io::ErrorKind::PermissionDenied.into())
    }
}

/// A snapshot resets a connection only in the guest. Closing that one would leave the host waiting.
pub fn hang_up(host: &File) {
    let _ = net::shutdown(host, net::Shutdown::Both);
}

fn address(port: u32) -> sockaddr_vm {
    // SAFETY: the struct holds only integers.
    let blank = unsafe { std::mem::zeroed() };
    sockaddr_vm { svm_family: AF_VSOCK as _, svm_port: port, svm_cid: VMADDR_CID_ANY, ..blank }
}
