//! QEMU's command line.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::Kernel;
use crate::layout;

/// The kernel's messages, in the exchange folder.
pub const CONSOLE: &str = "console.log";
/// If the exchange folder has this file, it is the guest's second disk, and what is written to it lasts.
pub const LASTING_DISK: &str = "lasting.img";

const MACHINE: &str = "-nodefaults -no-user-config -display none -no-reboot -nic none \
                       -accel tcg -machine q35 -m 4G";
/// It slows QEMU's clocks, and so the guest's, to about the speed of the emulation.
const FAKETIME: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";
/// With "fast" string instructions the guest copies memory by the byte, which is slow to emulate.
const CPU: &str = "max,-erms,-fsrm";
const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0 loglevel=5 cgroup_no_v1=all",
    // With `-no-reboot`, these make a sick kernel end QEMU.
    "panic=-1 oops=panic",
    // These only cost time under emulation.
    "mitigations=off no5lvl cryptomgr.notests",
    // The kernel would fall back on the HPET, and each reading of that stops both processors.
    "tsc=reliable",
    // A busy host can hold up the timer for long enough to fail the kernel's test of it.
    "no_timer_check",
];

/// QEMU from the tree where set-up unpacked it, with that tree's loader and libraries.
pub fn command(tree: &Path) -> Command {
    command_with(tree, &[])
}

fn command_with(tree: &Path, loader_options: &[&str]) -> Command {
    let libraries = tree.join("usr/lib/x86_64-linux-gnu");
    let mut qemu = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    qemu.args(loader_options);
    qemu.arg("--library-path").arg(&libraries).arg(tree.join("usr/bin/qemu-system-x86_64"));
    qemu.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.join(firmware));
    }
    qemu
}

/// Boots a guest. The job's output is QEMU's standard output.
pub fn boot(kernel: Kernel, exchange: &Path, has_guests: bool) -> Command {
    let preload: &[&str] = if has_guests { &["--preload", FAKETIME] } else { &[] };
    let mut qemu = command_with(&layout::lab_qemu(), preload);
    // From there no path of the user's is in an option, where a comma would split it.
    qemu.current_dir(exchange).args(MACHINE.split(' ')).args(["-cpu", CPU]);
    // While it counts instructions, QEMU gives a nested guest interrupts which that has masked.
    if has_guests {
        qemu.env("FAKETIME", "+0 x0.1").args(["-smp", "1"]);
    } else {
        qemu.args(["-icount", "shift=0", "-smp", "2"]);
    }
    qemu.arg("-kernel").arg(kernel.directory().join("vmlinuz"));
    qemu.arg("-initrd").arg(kernel.directory().join("initramfs"));
    qemu.arg("-append").arg(KERNEL_ARGUMENTS.join(" "));
    // Its writes go to a nameless file in `TMPDIR`. The default, /tmp, is often memory.
    let disk = layout::lab_disk();
    let drive = format!("file={},format=raw,if=virtio,snapshot=on", disk.display());
    qemu.env("TMPDIR", "/var/tmp").arg("-drive").arg(drive);
    if exchange.join(LASTING_DISK).exists() {
        qemu.arg("-drive").arg(format!("file={LASTING_DISK},format=raw,if=virtio"));
    }
    for share in ["path=/,mount_tag=host,readonly=on", "path=.,mount_tag=lab"] {
        qemu.arg("-virtfs").arg(format!("local,{share},security_model=none,multidevs=remap"));
    }
    qemu.arg("-serial").arg(format!("file:{CONSOLE}"));
    qemu.args(["-chardev", "file,id=output,path=/dev/stdout,append=on"]);
    qemu.args(["-device", "virtio-serial", "-device", "virtserialport,chardev=output,nr=1"]);
    // SAFETY: the closure makes one system call, which is safe after a fork.
    unsafe { qemu.pre_exec(die_with_parent) };
    qemu
}

fn die_with_parent() -> io::Result<()> {
    // SAFETY: the call has no preconditions.
    match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
