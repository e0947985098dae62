//! The one `bpf(2)` call that aya does not offer.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use aya_obj::generated::{bpf_attr, bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, bpf_prog_info};

pub fn recursion_misses(program: BorrowedFd) -> io::Result<u64> {
    // SAFETY: both hold only integers.
    let (mut info, mut request): (bpf_prog_info, bpf_attr) = unsafe { std::mem::zeroed() };
    request.info.bpf_fd = program.as_raw_fd() as u32;
    request.info.info_len = size_of_val(&info) as u32;
    request.info.info = (&raw mut info).expose_provenance() as u64;
    let (command, size) = (BPF_OBJ_GET_INFO_BY_FD as libc::c_long, size_of_val(&request));
    // SAFETY: the kernel writes only to `request` and `info`, within the sizes that it is given.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut request, size) } {
        0 => Ok(info.recursion_misses),
        _ => Err(io::Error::last_os_error()),
    }
}
