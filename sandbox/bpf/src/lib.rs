//! Loads BPF programs that are small enough to write as instructions. The numbers are from
//! `linux/bpf.h`.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const LINK_CREATE: i32 = 28;
const MAP_OF_SOCKETS: u32 = 15;
const ALLOW_MULTI: u32 = 2;

/// An opcode, the source and destination registers, an offset and an immediate.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instruction(u8, u8, i16, i32);

pub const EXIT: Instruction = Instruction(0x95, 0, 0, 0);
/// The register that points just past the stack.
pub const STACK: u8 = 10;

pub const fn answer(allow: bool) -> Instruction {
    set(0, allow as i32)
}

pub const fn set(register: u8, value: i32) -> Instruction {
    Instruction(0xb7, register, 0, value)
}

pub const fn copy(to: u8, from: u8) -> Instruction {
    Instruction(0xbf, from << 4 | to, 0, 0)
}

/// Loads the 32-bit field at `offset` of the program's argument.
pub const fn load(register: u8, offset: i16) -> Instruction {
    Instruction(0x61, 1 << 4 | register, offset, 0)
}

pub fn load_map(register: u8, map: &OwnedFd) -> [Instruction; 2] {
    [Instruction(0x18, 1 << 4 | register, 0, map.as_raw_fd()), Instruction(0, 0, 0, 0)]
}

/// Stores 32 bits where `register` points.
pub const fn store(register: u8, value: i32) -> Instruction {
    Instruction(0x62, register, 0, value)
}

pub const fn add(register: u8, value: i32) -> Instruction {
    Instruction(0x07, register, 0, value)
}

pub const fn and(register: u8, mask: i32) -> Instruction {
    Instruction(0x57, register, 0, mask)
}

pub const fn skip_if(register: u8, equals: i32, count: i16) -> Instruction {
    Instruction(0x15, register, count, equals)
}

pub const fn skip_unless(register: u8, equals: i32, count: i16) -> Instruction {
    Instruction(0x55, register, count, equals)
}

pub const fn call(helper: i32) -> Instruction {
    Instruction(0x85, 0, 0, helper)
}

/// A type of program, and where it attaches.
#[derive(Clone, Copy)]
pub struct Hook(u32, u32);

impl Hook {
    pub const CGROUP_INGRESS: Self = Self(8, 0);
    pub const CGROUP_DEVICE: Self = Self(15, 6);
    pub const SOCKET_LOOKUP: Self = Self(30, 36);

    /// The program stays for as long as its cgroup.
    pub fn attach(self, code: &[Instruction], cgroup: &impl AsRawFd) -> io::Result<()> {
        let program = self.compile(code)?;
        bpf(PROG_ATTACH, &[number(cgroup), number(&program), self.1, ALLOW_MULTI]).map(drop)
    }

    /// The program stays until the result is closed.
    pub fn link(self, code: &[Instruction], to: &impl AsRawFd) -> io::Result<OwnedFd> {
        let program = self.compile(code)?;
        bpf(LINK_CREATE, &[number(&program), number(to), self.1]).map(own)
    }

    fn compile(self, code: &[Instruction]) -> io::Result<OwnedFd> {
        let head = [[self.0, code.len() as u32], address(code.as_ptr()), address(c"".as_ptr())];
        bpf(PROG_LOAD, &[head.as_flattened(), &[0; 11], &[self.1]].concat()).map(own)
    }
}

/// A map that has `socket` under the key 0.
pub fn map_of(socket: &impl AsRawFd) -> io::Result<OwnedFd> {
    let (map, key, value) = (own(bpf(MAP_CREATE, &[MAP_OF_SOCKETS, 4, 4, 1])?), 0, number(socket));
    let entry = [[number(&map), 0], address::<u32>(&key), address(&value)];
    bpf(MAP_UPDATE, entry.as_flattened()).map(|_| map)
}

fn address<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance();
    [address as u32, (address >> 32) as u32]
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
