//! What a process does to itself.

use std::{
    fs::Metadata,
    io::Result,
    sync::atomic::{AtomicUsize, Ordering},
};

use libc::*;

use crate::{call, keeper, state::*};

static SIGNALS_HANDLED: AtomicUsize = AtomicUsize::new(0);

pub const VERBS: &[(&str, Action)] = &[
    ("remember", |it, a, b| {
        it.heap.truncate(a % 8);
        it.heap.push(data(b).repeat(1 + a % 30));
        Ok(())
    }),
    ("chdir", |_, a, _| std::env::set_current_dir(choose(entries(Metadata::is_dir), a)?)),
    ("umask", |_, a, _| call!(SYS_umask, a % 0o100).map(drop)),
    ("thread", |_, a, _| {
        let builder = std::thread::Builder::new().name(format!("thread-{a}")).stack_size(64 << 10);
        builder.spawn(move || sleep_for_ever(a)).map(drop)
    }),
    ("sleeping-child", |_, a, b| {
        let child = || {
            keeper::leave("child")?;
            (b % 3 == 0).then(rustix::process::setsid).transpose()?;
            sleep_for_ever(a)
        };
        in_child(child).map(drop)
    }),
    ("zombie", |_, a, _| in_child(|| call!(SYS_exit_group, a % 9).map(drop)).map(drop)),
    ("reap", |_, _, _| call!(SYS_wait4, -1i32, 0, WNOHANG).map(drop)),
    ("mask-signal", |_, a, _| {
        let signals = 1u64 << (SIGUSR1 - 1) | 1 << (SIGRTMIN() - 1);
        let how = one_of([SIG_BLOCK, SIG_BLOCK, SIG_UNBLOCK], a);
        call!(SYS_rt_sigprocmask, how, &raw const signals, 0, 8).map(drop)
    }),
    // It rings at about the time of the cut.
    ("alarm", |_, a, _| {
        let times = [0, 0, 0, 1000 + a % 60 * 1000];
        call!(SYS_setitimer, ITIMER_REAL, times.as_ptr()).map(drop)
    }),
];

pub fn handle_signals() {
    extern "C" fn count(_: i32) {
        SIGNALS_HANDLED.fetch_add(1, Ordering::Relaxed);
    }
    for number in [SIGUSR1, SIGUSR2, SIGALRM, SIGRTMIN()] {
        // SAFETY: the handler only adds to an atomic.
        unsafe { signal(number, count as *const () as sighandler_t) };
    }
}

fn sleep_for_ever(style: usize) -> Result<()> {
    loop {
        match style % 3 {
            0 => _ = call!(SYS_pause),
            1 => std::thread::park(),
            _ => std::thread::sleep(std::time::Duration::from_secs(9999)),
        }
    }
}
