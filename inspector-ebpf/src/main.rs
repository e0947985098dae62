//! The probes. Each drops at once whatever is not in a watched cgroup, and records nothing of it.
#![no_std]
#![no_main]

mod files;
mod kernel;
mod processes;
mod reach;
mod watch;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// The kernel lends the helpers that read its memory only to GPL-compatible programs.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
