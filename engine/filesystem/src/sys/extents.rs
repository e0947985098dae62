//! The ioctl of `linux/fiemap.h`.

use std::{fs::File, io, mem};

use linux_raw_sys::ioctl::FS_IOC_FIEMAP;

use super::ioctl;

const AT_ONCE: usize = 256;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Extent {
    pub logical: u64,
    pub physical: u64,
    pub length: u64,
    _reserved: [u64; 2],
    pub flags: u32,
    _also_reserved: [u32; 3],
}

#[repr(C)]
struct Map {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; AT_ONCE],
}

/// Some of those that end after an offset, in order. There are none only at the file's end.
pub fn after(file: &File, start: u64) -> io::Result<Vec<Extent>> {
    // SAFETY: the struct holds only integers.
    let mut map: Map = unsafe { mem::zeroed() };
    (map.start, map.length, map.room) = (start, u64::MAX - start, AT_ONCE as u32);
    // SAFETY: the request updates the header, and writes at most `room` extents after it.
    unsafe { ioctl(file, FS_IOC_FIEMAP, (&raw mut map).cast()) }?;
    Ok(map.extents[..map.found as usize].into())
}
