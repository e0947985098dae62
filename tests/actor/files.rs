//! Files, by path: what leaves them as they were, and every route to a change.

use std::{
    fs::{self, File, Permissions},
    io::{self, Result, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, PermissionsExt, lchown, symlink},
    },
};

use libc::{O_APPEND, O_CREAT, O_DIRECT, O_TMPFILE, O_TRUNC};
use rustix::fs::{self as raw, AtFlags, CWD, FallocateFlags as Fallocate, RenameFlags, XattrFlags};

use crate::{call, state::*};

pub const READS: &[(&str, Action)] = &[
    ("cat", |_, a, _| fs::read(regular(a)?).map(drop)),
    ("open-to-write", |_, a, _| open_file(regular(a)?, 0).map(drop)),
    ("map-to-read", |_, a, _| through_mapping(&open_file(regular(a)?, 0)?, None)),
    ("scratch-file", |_, a, _| fs::write("/w/.t", data(a)).and_then(|()| fs::remove_file("/w/.t"))),
    ("scratch-tree", |_, a, _| {
        fs::create_dir_all("/w/.d/e")?;
        fs::write("/w/.d/e/f", data(a))?;
        fs::rename("/w/.d/e/f", "/w/.d/g")?;
        fs::remove_dir_all("/w/.d")
    }),
    ("scratch-unnamed", |_, a, _| open_file("/w", O_TMPFILE)?.write_all(&data(a))),
    ("child", |_, _, _| reap(in_child(|| Ok(()))?)),
    ("ps", |_, a, _| {
        let name = one_of(["cmdline", "environ", "maps", "smaps", "stat", "status"], a);
        fs::read_dir("/proc")?.flatten().for_each(|entry| _ = fs::read(entry.path().join(name)));
        Ok(())
    }),
];

pub const WRITES: &[(&str, Action)] = &[
    ("create", |_, a, b| open_file(place(a)?, O_CREAT | O_TRUNC)?.write_all(&data(b))),
    ("replace", |_, a, b| {
        fs::write("/w/.n", data(b)).and_then(|()| fs::rename("/w/.n", place(a)?))
    }),
    ("append", |_, a, b| open_file(regular(a)?, O_APPEND)?.write_all(&data(b))),
    ("write-unseen", |_, a, b| {
        let file = open_file(regular(a)?, 0)?;
        let mtime = file.metadata()?.modified()?;
        file.write_all_at(&[b as u8], 0).and_then(|()| file.set_modified(mtime))
    }),
    ("truncate", |_, a, b| open_file(regular(a)?, 0)?.set_len(one_of([0, 3, 8192, 1 << 20], b))),
    ("allocate", |_, a, b| {
        let punch = Fallocate::PUNCH_HOLE | Fallocate::KEEP_SIZE;
        let how = one_of([Fallocate::empty(), Fallocate::ZERO_RANGE, punch], b);
        Ok(raw::fallocate(open_file(regular(a)?, 0)?, how, 2, 5000)?)
    }),
    ("write-mapped", |_, a, b| through_mapping(&open_file(regular(a)?, 0)?, Some(b as u8))),
    ("write-direct", |_, a, b| {
        open_file(regular(a)?, O_DIRECT)?.write_all_at(&Page([b as u8; _]).0, 0)
    }),
    ("write-async", |_, a, b| {
        asynchronously(&open_file(regular(a)?, one_of([0, O_DIRECT], b))?, b)
    }),
    ("sendfile", |_, a, b| between(a, b, |from, to| raw::sendfile(to, from, None, 5000))),
    ("copy-range", |_, a, b| {
        between(a, b, |from, to| raw::copy_file_range(from, None, to, None, 5000))
    }),
    ("reflink", |_, a, b| between(a, b, |from, to| raw::ioctl_ficlone(to, from))),
    ("splice", |_, a, b| {
        let (from, mut pipe) = io::pipe()?;
        pipe.write_all(&data(b))?;
        let (to, flags) = (open_file(regular(a)?, 0)?, rustix::pipe::SpliceFlags::NONBLOCK);
        Ok(rustix::pipe::splice(from, None, to, None, 9000, flags).map(drop)?)
    }),
    ("chmod", |_, a, b| {
        let mode = one_of([0o600, 0o644, 0o755, 0o4755, 0o1777], b);
        fs::set_permissions(existing(a)?, Permissions::from_mode(mode))
    }),
    ("chmod-32-bit", |_, a, b| chmod_on_the_old_abi(&open_file(regular(a)?, 0)?, 0o600 + b % 8)),
    ("chown", |_, a, b| lchown(existing(a)?, Some(b as u32 % 3), Some(b as u32 % 2))),
    ("touch", |_, a, b| {
        let time = raw::Timespec { tv_sec: b as i64, tv_nsec: a as i64 };
        let times = raw::Timestamps { last_access: time, last_modification: time };
        Ok(raw::utimensat(CWD, existing(a)?, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }),
    ("attribute", |_, a, b| match b % 3 {
        0 => Ok(raw::lremovexattr(existing(a)?, "user.a")?),
        _ => Ok(raw::lsetxattr(existing(a)?, "user.a", &data(b), XattrFlags::empty())?),
    }),
    ("link", |_, a, b| fs::hard_link(existing(a)?, place(b)?)),
    ("link-unnamed", |_, a, b| {
        let mut file = open_file("/w", O_TMPFILE)?;
        file.write_all(&data(b))?;
        let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(raw::linkat(CWD, handle, CWD, place(a)?, AtFlags::SYMLINK_FOLLOW)?)
    }),
    ("symlink", |_, a, b| symlink(place(a)?, place(b)?)),
    ("rename", |_, a, b| fs::rename(existing(a)?, place(b)?)),
    ("exchange", |_, a, b| {
        Ok(raw::renameat_with(CWD, existing(a)?, CWD, existing(b)?, RenameFlags::EXCHANGE)?)
    }),
    ("unlink", |_, a, _| fs::remove_file(existing(a)?)),
    ("mkdir", |_, a, _| fs::create_dir(place(a)?)),
    ("remove-tree", |_, a, _| fs::remove_dir_all(choose(entries(fs::Metadata::is_dir), a)?)),
    ("mkfifo", |_, a, _| Ok(raw::mkfifoat(CWD, place(a)?, 0o644.into())?)),
];

#[repr(align(4096))]
struct Page([u8; 4096]);

fn between<T>(a: usize, b: usize, copy: fn(&File, &File) -> rustix::io::Result<T>) -> Result<()> {
    Ok(copy(&File::open(regular(a)?)?, &open_file(place(b)?, O_CREAT)?).map(drop)?)
}

/// In a child, since a file that is too short kills it.
fn through_mapping(file: &File, store: Option<u8>) -> Result<()> {
    reap(in_child(|| {
        let byte = call!(SYS_mmap, 0, 1, 3, libc::MAP_SHARED, file.as_raw_fd())? as *mut u8;
        // SAFETY: it has just been mapped.
        unsafe { store.map_or_else(|| _ = byte.read_volatile(), |it| byte.write_volatile(it)) };
        Ok(())
    })?)
}

/// In a child, whose end takes the ring away.
fn asynchronously(file: &File, number: usize) -> Result<()> {
    reap(in_child(|| {
        const PWRITE: usize = 1;
        let (mut context, page, mut event) = (0usize, Page([number as u8; _]), [0usize; 4]);
        let operation = PWRITE | (file.as_raw_fd() as usize) << 32;
        let request = [0, 0, operation, page.0.as_ptr().addr(), page.0.len(), 0, 0, 0];
        let requests = [request.as_ptr()];
        call!(SYS_io_setup, 1, &raw mut context)?;
        call!(SYS_io_submit, context, 1, requests.as_ptr())?;
        call!(SYS_io_getevents, context, 1, 1, &raw mut event).map(drop)
    })?)
}

/// In a child, since a kernel without that ABI kills it.
fn chmod_on_the_old_abi(file: &File, mode: usize) -> Result<()> {
    reap(in_child(|| {
        let (mut result, descriptor) = (94i32, file.as_raw_fd() as usize);
        // SAFETY: this is `fchmod`, which touches no memory; `rbx` is put back.
        unsafe {
            std::arch::asm!("xchg rbx, {0}", "int 0x80", "xchg rbx, {0}",
                inout(reg) descriptor => _, inout("eax") result, in("rcx") mode);
        }
        if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-result)) }
    })?)
}
