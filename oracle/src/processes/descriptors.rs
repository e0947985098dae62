//! A process's descriptors: the flags, position and locks of each, and what is behind it.

use std::{fs::File, io, os::unix::fs::MetadataExt};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::objects::Objects;
use crate::{Facts, system::Task};

/// Flags that mean something only to `open` itself, and `O_LARGEFILE`.
const SPENT_FLAGS: i32 = libc::O_NOFOLLOW | libc::O_TMPFILE | libc::O_NOCTTY | 0o100000;

pub fn describe(
    pid: i32,
    process: Task,
    objects: &mut Objects,
    facts: &mut Facts,
) -> io::Result<()> {
    let host_pid = Pid::from_raw(process.0).ok_or(io::ErrorKind::InvalidInput)?;
    let handle = pidfd_open(host_pid, PidfdFlags::empty())?;
    for number in process.entries("fd")? {
        let subject = format!("process {pid} descriptor {number}");
        let copy = File::from(pidfd_getfd(&handle, number, PidfdGetfdFlags::empty())?);
        let info = process.table(&format!("fdinfo/{number}"))?;
        let flags = i32::from_str_radix(info.get("flags"), 8).map_err(io::Error::other)?;
        let mut parts = vec![format!("flags {:o}", flags & !SPENT_FLAGS)];
        let mut locks: Vec<_> = info.all("lock").map(lock).collect();
        locks.sort();
        parts.extend(locks);

        let file = copy.metadata()?;
        match objects.sharer((file.dev(), file.ino()), (process, number), &subject) {
            Some(first) => parts.push(format!("shared with {first}")),
            None => {
                parts.push(info.show(&["pos"]));
                parts.push(objects.open(process, copy, &info, flags, &subject)?);
            }
        }
        facts.state(subject, parts.join("; "));
    }
    Ok(())
}

/// From `1: POSIX ADVISORY WRITE 7 00:2a:300 0 EOF`, all but the ids.
fn lock(row: &str) -> String {
    let words = row.split_whitespace().enumerate();
    let kept = words.filter(|(index, _)| ![0, 4, 5].contains(index)).map(|(_, word)| word);
    format!("lock {}", kept.collect::<Vec<_>>().join(" "))
}
