//! System V objects, which outlive whoever made them.

use std::io::Result;

use libc::*;

use crate::{call, state::*};

const KEY: usize = 7;

pub const VERBS: &[(&str, Action)] = &[
    ("shm", |it, a, b| {
        let address = call!(SYS_shmat, call!(SYS_shmget, KEY, MAPPING_BYTES, IPC_CREAT | 0o600)?)?;
        // SAFETY: it has just been attached.
        unsafe { ((address + a % 9) as *mut u8).write_volatile(b as u8) };
        match b % 2 {
            0 => call!(SYS_shmdt, address).map(drop)?,
            _ => it.mappings.push(address),
        }
        Ok(())
    }),
    ("semaphore", |_, a, b| {
        call!(SYS_semctl, call!(SYS_semget, KEY, 2, IPC_CREAT | 0o600)?, a % 2, SETVAL, b).map(drop)
    }),
    ("message", |_, a, b| {
        let (queue, mut message) = (call!(SYS_msgget, KEY, IPC_CREAT | 0o600)?, [1 + a, b]);
        match b % 3 {
            0 => call!(SYS_msgrcv, queue, &raw mut message, 8, 0, IPC_NOWAIT).map(drop),
            _ => call!(SYS_msgsnd, queue, &raw const message, 8, IPC_NOWAIT).map(drop),
        }
    }),
    ("remove-ipc", |_, _, _| remove()),
];

fn remove() -> Result<()> {
    let segment = call!(SYS_shmget, KEY).and_then(|id| call!(SYS_shmctl, id, IPC_RMID));
    let set = call!(SYS_semget, KEY).and_then(|id| call!(SYS_semctl, id, 0, IPC_RMID));
    let queue = call!(SYS_msgget, KEY).and_then(|id| call!(SYS_msgctl, id, IPC_RMID));
    segment.or(set).or(queue).map(drop)
}
