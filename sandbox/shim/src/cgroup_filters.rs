//! Two cgroup BPF programs, each small enough to write as instructions. They act only on the
//! cgroup that they are attached to.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

/// Character devices, as major and minor: null, zero, full, random, urandom, tty, ptmx, and pts/*.
const DEVICES: [(i32, Option<i32>); 8] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
];

// From linux/bpf.h.
const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const LINK_CREATE: i32 = 28;
const TYPE_CGROUP_SKB: u32 = 8;
const TYPE_CGROUP_DEVICE: u32 = 15;
const AT_INET_INGRESS: u32 = 0;
const AT_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: i32 = 2;

/// An opcode, the source and destination registers, an offset and an immediate.
#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction(u8, u8, i16, i32);

const EXIT: Instruction = Instruction(0x95, 0, 0, 0);

const fn answer(allow: bool) -> Instruction {
    Instruction(0xb7, 0, 0, allow as i32)
}

/// Loads the 32-bit field at `offset` of the program's argument.
const fn load(register: u8, offset: i16) -> Instruction {
    Instruction(0x61, 1 << 4 | register, offset, 0)
}

const fn and(register: u8, mask: i32) -> Instruction {
    Instruction(0x57, register, 0, mask)
}

const fn skip_unless(register: u8, equals: i32, count: i16) -> Instruction {
    Instruction(0x55, register, count, equals)
}

/// Refuses every device but [`DEVICES`], for as long as the cgroup exists.
pub fn filter_devices(cgroup: &Path) -> io::Result<()> {
    let (kind, major, minor) = (2, 3, 4);
    let mut allowed = vec![answer(true)];
    for device in DEVICES {
        allowed.push(skip_unless(major, device.0, 1 + i16::from(device.1.is_some())));
        allowed.extend(device.1.map(|number| skip_unless(minor, number, 1)));
        allowed.push(EXIT);
    }
    let start = [load(kind, 0), and(kind, 0xffff), load(major, 4), load(minor, 8)];
    let others = [skip_unless(kind, CHARACTER_DEVICE, allowed.len() as i16)];
    let code = [&start[..], &others, &allowed, &[answer(false), EXIT]].concat();
    let (program, cgroup) = (compile(TYPE_CGROUP_DEVICE, &code)?, File::open(cgroup)?);
    bpf(PROG_ATTACH, &[number(&cgroup), number(&program), AT_DEVICE, ALLOW_MULTI]).map(drop)
}

/// Drops every packet bound for the cgroup's sockets, until the result is closed.
///
/// A frozen sandbox's TCP timers still fire. A segment that crossed between the dumps of a
/// connection's two ends would be in neither, and one that arrived in mid-restore would reset it.
pub fn hold_packets(cgroup: &Path) -> io::Result<OwnedFd> {
    let (program, cgroup) =
        (compile(TYPE_CGROUP_SKB, &[answer(false), EXIT])?, File::open(cgroup)?);
    bpf(LINK_CREATE, &[number(&program), number(&cgroup), AT_INET_INGRESS]).map(own)
}

fn compile(kind: u32, code: &[Instruction]) -> io::Result<OwnedFd> {
    let halves = |address: usize| [address as u32, (address >> 32) as u32];
    let (start, license) = (code.as_ptr().expose_provenance(), c"".as_ptr().expose_provenance());
    bpf(PROG_LOAD, &[[kind, code.len() as u32], halves(start), halves(license)].concat()).map(own)
}

fn number(fd: &impl AsRawFd) -> u32 {
    fd.as_raw_fd() as u32
}

fn own(fd: i32) -> OwnedFd {
    // SAFETY: it is called only on a descriptor that the kernel has just made.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

fn bpf(command: i32, attributes: &[u32]) -> io::Result<i32> {
    // SAFETY: these commands only read the attributes, and the memory that they point to.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
