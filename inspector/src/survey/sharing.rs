//! What survivors share with restartable jobs, which can change it with no command and no trace.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt};

use super::procfs;

const KCMP_FILE: i32 = 0;

/// Whether any two of them have one open file, and so its position, flags and counters. What cannot
/// be read belongs to a process that is ending.
pub fn share_an_open_file(
    survivors: impl Iterator<Item = u32>,
    jobs: impl Iterator<Item = u32>,
) -> bool {
    let mut of_jobs = HashMap::<_, Vec<_>>::new();
    for (inode, descriptor) in jobs.flat_map(descriptors) {
        of_jobs.entry(inode).or_default().push(descriptor);
    }
    survivors.flat_map(descriptors).any(|(inode, (pid, fd))| {
        of_jobs.get(&inode).into_iter().flatten().any(|&(job, other)| {
            // SAFETY: the call takes no pointers.
            unsafe { libc::syscall(libc::SYS_kcmp, pid, job, KCMP_FILE, fd, other) == 0 }
        })
    })
}

/// Each one's device and inode, and its pid and number.
fn descriptors(pid: u32) -> impl Iterator<Item = ((u64, u64), (u32, u32))> {
    procfs::numbered_entries(pid, "fd").unwrap_or_default().into_iter().filter_map(move |fd| {
        let file = fs::metadata(format!("/proc/{pid}/fd/{fd}")).ok()?;
        Some(((file.dev(), file.ino()), (pid, fd)))
    })
}

/// For a line of `maps`. Anonymous memory is shared only with a process's own relatives.
pub fn maps_a_nameless_file(line: &str) -> bool {
    line.ends_with(" (deleted)") && !line.ends_with("/dev/zero (deleted)")
}
