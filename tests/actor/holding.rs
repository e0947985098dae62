//! Descriptors and mappings that outlast a step.

use std::{
    fs::File,
    io::{Read, Result, Seek, SeekFrom, Write},
    os::fd::AsRawFd,
};

use libc::*;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{call, state::*};

pub const VERBS: &[(&str, Action)] = &[
    ("open", |it, a, b| it.hold(open_file(place(a)?, O_CREAT | one_of([0, O_APPEND], b))?)),
    ("open-to-read", |it, a, b| {
        let flags = O_NONBLOCK | one_of([0, 0, O_PATH], b);
        it.hold(rustix::fs::open(
            existing(a)?,
            rustix::fs::OFlags::from_bits_retain(flags as u32),
            0.into(),
        )?)
    }),
    ("open-existing", |it, a, _| it.hold(open_file(existing(a)?, 0)?)),
    ("open-unnamed", |it, a, _| it.hold(filled(open_file("/w", O_TMPFILE)?, a)?)),
    ("memfd", |it, a, _| {
        it.hold(filled(memfd_create("kept", MemfdFlags::ALLOW_SEALING)?.into(), a)?)
    }),
    ("dup", |it, a, _| it.hold(it.file(a)?.try_clone()?)),
    ("close", |it, a, _| {
        it.files.remove(choose(0..it.files.len(), a)?);
        Ok(())
    }),
    ("put", |it, a, b| it.file(a)?.write(&data(b)).map(drop)),
    ("get", |it, a, b| it.file(a)?.read(&mut vec![0; one_of([3, 200, 9000], b)]).map(drop)),
    ("seek", |it, a, b| it.regular_file(a)?.seek(SeekFrom::Start(b as u64)).map(drop)),
    ("flock", |it, a, b| {
        let how = one_of([LOCK_SH, LOCK_EX, LOCK_UN], b) | LOCK_NB;
        call!(SYS_flock, it.regular_file(a)?.as_raw_fd(), how).map(drop)
    }),
    ("lock-range", |it, a, b| {
        let range = [one_of([F_RDLCK, F_WRLCK, F_WRLCK, F_UNLCK], b) as usize, b % 9, b % 5, 0];
        let family = one_of([F_SETLK, F_OFD_SETLK], b / 4);
        call!(SYS_fcntl, it.regular_file(a)?.as_raw_fd(), family, range.as_ptr()).map(drop)
    }),
    ("map", |it, a, b| {
        map(it, it.regular_file(a)?.as_raw_fd(), one_of([MAP_SHARED, MAP_PRIVATE], b))
    }),
    ("map-memory", |it, a, _| map(it, -1, MAP_ANONYMOUS | one_of([MAP_SHARED, MAP_PRIVATE], a))),
    ("unmap", |it, a, _| {
        let address = it.mappings.remove(choose(0..it.mappings.len(), a)?);
        call!(SYS_munmap, address, MAPPING_BYTES).map(drop)
    }),
    ("store", |it, a, b| {
        let page = choose(&it.mappings, a)? + b % 2 * 4096;
        // This fails where a store would kill it: past the end of the file.
        call!(SYS_madvise, page, 1, MADV_POPULATE_READ)?;
        // SAFETY: it is within one of its own mappings.
        unsafe { ((page + b % 3) as *mut u8).write_volatile(b as u8) };
        Ok(())
    }),
    ("advise", |it, a, b| {
        let advice = one_of([MADV_DONTNEED, MADV_DONTFORK, MADV_DONTDUMP, MADV_WIPEONFORK], b);
        call!(SYS_madvise, *choose(&it.mappings, a)?, MAPPING_BYTES, advice).map(drop)
    }),
];

fn filled(mut file: File, number: usize) -> Result<File> {
    file.write_all(&data(number)).map(|()| file)
}

fn map(state: &mut State, descriptor: i32, flags: i32) -> Result<()> {
    state.mappings.push(call!(
        SYS_mmap,
        0,
        MAPPING_BYTES,
        PROT_READ | PROT_WRITE,
        flags,
        descriptor
    )?);
    Ok(())
}
