//! The System V objects of the calling thread's namespace, with their content.

use std::{fs, io, ptr};

use crate::{Facts, content, system::checked};

const MSG_COPY: i32 = 0o40000;
const MAX_MESSAGE_BYTES: usize = 64 << 10;

pub fn describe(facts: &mut Facts) -> io::Result<()> {
    type Reader = fn(i32, usize) -> io::Result<String>;
    let kinds: [(_, _, Reader); 3] =
        [("shm", "size", segment), ("sem", "nsems", semaphores), ("msg", "qnum", messages)];
    for (kind, size, read) in kinds {
        let listing = fs::read_to_string(format!("/proc/sysvipc/{kind}"))?;
        let mut rows = listing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let heading = rows.next().unwrap_or_default();
        for row in rows {
            let column = |name| heading.iter().zip(&row).find(|it| *it.0 == name).map(|it| *it.1);
            let shown = ["key", "perms", "uid", "gid"]
                .map(|name| format!("{name} {}; ", column(name).unwrap_or("")));
            let id = row[1].parse().map_err(io::Error::other)?;
            let size = column(size).unwrap_or("").parse().map_err(io::Error::other)?;
            facts.state(format!("System V {kind} {id}"), shown.concat() + &read(id, size)?);
        }
    }
    Ok(())
}

fn segment(id: i32, size: usize) -> io::Result<String> {
    // SAFETY: the kernel picks a free address.
    let address = unsafe { libc::shmat(id, ptr::null(), libc::SHM_RDONLY) };
    checked(address as i64)?;
    // Through the file behind it, since touching a hole would fill it.
    let (start, end) = (address.addr(), address.addr() + size.next_multiple_of(4096));
    let file = fs::File::open(format!("/proc/self/map_files/{start:x}-{end:x}"));
    // SAFETY: nothing refers to the mapping.
    unsafe { libc::shmdt(address) };
    content::of_file(&file?, size as u64)
}

fn semaphores(id: i32, count: usize) -> io::Result<String> {
    let mut values = vec![0u16; count];
    // SAFETY: the set has `count` values, and nothing can replace it while the sandbox is frozen.
    checked(unsafe { libc::semctl(id, 0, libc::GETALL, values.as_mut_ptr()) })?;
    Ok(format!("values {values:?}"))
}

fn messages(id: i32, count: usize) -> io::Result<String> {
    let (mut all, mut buffer) = (Vec::new(), vec![0u8; 8 + MAX_MESSAGE_BYTES]);
    for index in 0..count as i64 {
        let (to, flags) = (buffer.as_mut_ptr().cast(), libc::IPC_NOWAIT | MSG_COPY);
        // SAFETY: the buffer has room for a type and that many bytes.
        let length = unsafe { libc::msgrcv(id, to, MAX_MESSAGE_BYTES, index, flags) };
        all.push(content::of_bytes(&buffer[..8 + checked(length as i64)? as usize]));
    }
    Ok(format!("{count} messages, {}", content::of_bytes(all.concat().as_bytes())))
}
