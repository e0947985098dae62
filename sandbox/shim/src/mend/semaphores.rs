//! What `SEM_UNDO` will give back when a process ends. The kernel does not show it, so no image has it.

use std::{collections::BTreeSet, fs, io};

use super::segments::inside;
use crate::criu::describe_process;

const KCMP_SYSVSEM: i32 = 6;

/// Names a process that was the last to change a semaphore, and may have asked for that to be undone.
pub fn unsaveable(init: i32) -> io::Result<Option<String>> {
    let last_users = inside(init, || {
        let listing = fs::read_to_string("/proc/sysvipc/sem")?;
        let set = |row: &str| {
            let columns: Vec<_> = row.split_whitespace().collect();
            Some((columns.get(1)?.parse::<i32>().ok()?, columns.get(3)?.parse::<i32>().ok()?))
        };
        let all = listing
            .lines()
            .filter_map(set)
            .flat_map(|(id, size)| (0..size).map(move |at| (id, at)));
        // SAFETY: this command takes no argument.
        let last_user = |(id, at)| unsafe { libc::semctl(id, at, libc::GETPID) };
        Ok(BTreeSet::from_iter(all.map(last_user)))
    })?;
    // Init has no list of undos. Any process with threads has one, though it may be empty.
    // SAFETY: the call takes no pointers.
    let has_list =
        |&pid: &i32| unsafe { libc::syscall(libc::SYS_kcmp, init, pid, KCMP_SYSVSEM, 0, 0) } > 0;
    Ok(last_users.into_iter().find(has_list).map(|pid| {
        let process = describe_process(pid).unwrap_or_default();
        format!("{process} may hold a System V semaphore with SEM_UNDO")
    }))
}
