//! A microVM's shim: runs Firecracker, and reaches init over vsock.

mod handle;
mod jail;
mod keep;

use serde_json::json;
use turnpoint_gateway::{LINK_NAME, SANDBOX_HARDWARE, Wiring};
use turnpoint_wire::machine::{Launch, Source};

pub use self::handle::Machine;
use self::{
    handle::VSOCK,
    jail::{DISK, Firecracker, INITRAMFS, KERNEL, MEMORY, STATE},
};
use crate::{Announce, Cgroup, Context, Error, Result, container::start_gateway, jobs::Book};

/// What the guest and Firecracker have printed, in the instance's directory.
const CONSOLE: &str = "console.log";

pub(crate) fn run(mut launch: Launch, announce: Announce) -> Result<()> {
    let book = Book::from_ledger(std::mem::take(&mut launch.ledger), launch.has_processes)?;
    let cgroup = Cgroup::named(&launch.cgroup)?;
    let wiring = launch.network.as_ref().map(|_| Wiring::to_tap(launch.user)).transpose();
    let wiring = wiring.context("give the sandbox a network, which takes /dev/net/tun")?;
    let explained = |error: Error| {
        Error::new("start the microVM", format!("{error}{}", last_words(&launch.directory)))
    };
    let firecracker = Firecracker::start(&launch, &cgroup, wiring.as_ref().map(Wiring::namespace));
    let firecracker = firecracker.map_err(explained)?;
    configure(&firecracker.machine, &launch).context("set Firecracker up").map_err(explained)?;
    let gateway = wiring
        .zip(launch.network.as_ref())
        .map(|(wiring, rules)| start_gateway(wiring, rules, &launch.directory));
    keep::serve(firecracker, cgroup, gateway.transpose()?, book, &launch, announce)
}

/// The end of a microVM's console, to go after an error. It is empty if there is nothing to show.
pub fn last_words(directory: &std::path::Path) -> String {
    const LINES: usize = 6;
    let said = std::fs::read(directory.join(CONSOLE)).unwrap_or_default();
    let lines =
        said.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|it| !it.is_empty());
    let mut lines = Vec::from_iter(lines.map(|line| turnpoint_model::excerpt(line, 300)));
    // The cause comes before the stack.
    if let Some(panic) = lines.iter().position(|it| it.contains("Kernel panic")) {
        lines.truncate(panic + 1);
    }
    match lines.len() {
        0 => String::new(),
        count => {
            format!("; its console ends: {}", lines[count.saturating_sub(LINES)..].join(" | "))
        }
    }
}

/// Every path is relative, so that a snapshot loads in any other folder.
fn configure(machine: &Machine, launch: &Launch) -> std::io::Result<()> {
    let put = |path: &str, body| machine.api("PUT", path, &body);
    let Source::Boot { arguments, processors, .. } = &launch.source else {
        let memory = json!({"backend_type": "File", "backend_path": MEMORY});
        return put(
            "/snapshot/load",
            json!({"snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": true}),
        );
    };
    let mib = launch.memory_bytes >> 20;
    put(
        "/machine-config",
        json!({"vcpu_count": processors, "mem_size_mib": mib, "track_dirty_pages": true}),
    )?;
    put(
        "/boot-source",
        json!({"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": arguments}),
    )?;
    // With no flushes, what a power cut leaves of unsaved work might not mount.
    let disk = json!({"drive_id": DISK, "path_on_host": DISK, "is_root_device": false, "is_read_only": false, "cache_type": "Writeback"});
    put(&format!("/drives/{DISK}"), disk)?;
    put("/vsock", json!({"guest_cid": 3, "uds_path": VSOCK}))?;
    if launch.network.is_some() {
        let hardware = SANDBOX_HARDWARE.map(|byte| format!("{byte:02x}")).join(":");
        let link =
            json!({"iface_id": LINK_NAME, "host_dev_name": LINK_NAME, "guest_mac": hardware});
        put(&format!("/network-interfaces/{LINK_NAME}"), link)?;
    }
    put("/actions", json!({"action_type": "InstanceStart"}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_shown_without_its_stack() {
        let folder = tempfile::tempdir().unwrap();
        let said = format!("no room\r\nKernel panic - no init\r\n{}", " a_frame\r\n".repeat(9));
        std::fs::write(folder.path().join(CONSOLE), said).unwrap();
        assert!(last_words(folder.path()).ends_with(": no room | Kernel panic - no init"));
    }
}
