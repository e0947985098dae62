//! Checks whether a host can run the engine. It leaves nothing behind.

use std::{fs, path::Path};

use serde::Serialize;
use turnpoint_shim::{Cgroup, Criu};

use crate::microvm::{self, Equipment, MicroVmOptions};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    /// The engine runs, but not at its best.
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub health: Health,
    /// What was found and, for a lack, how to mend it.
    pub detail: String,
}

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

type Outcome = Result<String, (Health, String)>;

pub fn examine(
    state_dir: &Path,
    criu: Option<&Path>,
    zfs: Option<String>,
    microvms: Option<&MicroVmOptions>,
) -> Vec<Finding> {
    let zfs = turnpoint_filesystem::zfs_dataset(state_dir, zfs);
    let is_on_zfs = matches!(zfs, Ok(Some(_)));
    let is_root = rustix::process::geteuid().is_root();
    let unchecked = || Err((Health::Warning, "only root can check this".into()));
    let outcomes = [
        (
            "root",
            if is_root {
                Ok("yes".into())
            } else {
                failed("the daemon needs root; run it with sudo")
            },
        ),
        ("cgroups", cgroups()),
        ("namespaces", namespaces()),
        ("probes", if is_root { probes(is_on_zfs) } else { unchecked() }),
        ("criu", fit_criu(criu, is_root)),
        (
            "filesystem",
            match zfs {
                Ok(None) => btrfs(state_dir),
                Ok(Some(dataset)) if is_root => fit_zfs(&dataset),
                Err(error) if is_root => failed(error),
                _ => unchecked(),
            },
        ),
    ];
    let findings = outcomes.into_iter().chain(microvms.into_iter().flat_map(fit_microvms)).map(
        |(check, outcome)| {
            let (health, detail) = outcome.map_or_else(|lack| lack, |detail| (Health::Ok, detail));
            Finding { check, health, detail }
        },
    );
    findings.collect()
}

fn failed<T>(why: impl ToString) -> Result<T, (Health, String)> {
    Err((Health::Failed, why.to_string()))
}

fn cgroups() -> Outcome {
    let root = Cgroup::unified_root().or_else(failed)?;
    let unified = fs::read_to_string(root.join("cgroup.controllers")).unwrap_or_default();
    for controller in ["cpu", "memory", "pids"] {
        let on_v1 = root.ends_with("unified") && root.with_file_name(controller).exists();
        if !on_v1 && !unified.split_whitespace().any(|name| name == controller) {
            return failed(format!(
                "there is no {controller} controller; boot with cgroup_enable={controller}"
            ));
        }
    }
    Ok(if root.ends_with("unified") { "hybrid, v1 and v2" } else { "v2" }.into())
}

/// Sandboxes are dumped inside a user namespace, so root need not have `CAP_SYS_RESOURCE`.
fn namespaces() -> Outcome {
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup", "time"] {
        let setting = format!("user/max_{kind}_namespaces");
        match fs::read_to_string(Path::new("/proc/sys").join(&setting)).as_deref().map(str::trim) {
            Err(_) => {
                return failed(format!("the kernel has no {kind} namespaces; boot one that does"));
            }
            Ok("0") => {
                return failed(format!(
                    "{kind} namespaces are turned off; run `sysctl {setting}=10000`"
                ));
            }
            Ok(_) => {}
        }
    }
    Ok("all are available".into())
}

fn probes(is_on_zfs: bool) -> Outcome {
    let inspector = crate::load_probes(is_on_zfs, &[]).or_else(failed)?;
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let in_use = inspector.hooks().join(", ");
    match &inspector.missing_hooks()[..] {
        [] => Ok(format!("Linux {release} has all that they need; in use: {in_use}")),
        missing => Err((
            Health::Warning,
            format!(
                "Linux {release} lacks {}, so checkpoints stay exact but cost more; {} a kernel \
                 with CONFIG_KPROBE_EVENTS; in use: {in_use}",
                missing.join(", "),
                if is_on_zfs {
                    "load ZFS, and use"
                } else {
                    "load btrfs, and use Linux 6.13 or later or"
                }
            ),
        )),
    }
}

fn fit_criu(chosen: Option<&Path>, is_root: bool) -> Outcome {
    let (criu, version) = Criu::find(chosen).or_else(failed)?;
    if is_root {
        criu.check().or_else(|error| {
            failed(format!("{error}; boot a kernel with CONFIG_CHECKPOINT_RESTORE"))
        })?;
    }
    let found = format!("{version}, at {}", criu.path().display());
    match rustix::fs::statfs("/run") {
        Ok(run) if run.f_type != TMPFS_MAGIC => Err((
            Health::Warning,
            format!(
                "{found}; /run is not a tmpfs, so CRIU probes the kernel anew for each dump and \
                 restore, which is slow"
            ),
        )),
        _ => Ok(found),
    }
}

fn fit_zfs(dataset: &str) -> Outcome {
    let version = turnpoint_filesystem::check_zfs(dataset).or_else(failed)?;
    Ok(format!("files go under {dataset}, on OpenZFS {version}"))
}

fn btrfs(state_dir: &Path) -> Outcome {
    if turnpoint_filesystem::is_btrfs(state_dir) {
        return Ok(format!("{} is on btrfs", state_dir.display()));
    }
    btrfs_images(", or keep the state on btrfs")
        .map(|()| format!("{} will hold a btrfs image", state_dir.display()))
}

fn btrfs_images(otherwise: &str) -> Result<(), (Health, String)> {
    if microvm::on_path("mkfs.btrfs").is_none() {
        return failed(format!("mkfs.btrfs is not on PATH; install btrfs-progs{otherwise}"));
    }
    if !Path::new("/dev/loop-control").exists() {
        return failed(format!("there are no loop devices; run `modprobe loop`{otherwise}"));
    }
    if !fs::read_to_string("/proc/filesystems").is_ok_and(|known| known.contains("\tbtrfs")) {
        return Err((Health::Warning, "btrfs is not loaded; run `modprobe btrfs`".into()));
    }
    Ok(())
}

fn fit_microvms(options: &MicroVmOptions) -> Vec<(&'static str, Outcome)> {
    let equipment = match Equipment::find(options) {
        Ok(equipment) => equipment,
        Err(error) => return vec![("firecracker", failed(error))],
    };
    let warning = |lack: &str| Err((Health::Warning, lack.to_owned()));
    let jailer = match &equipment.jailer {
        Some(path) => Ok(format!("at {}", path.display())),
        None => warning("there is none, so Firecracker runs as root; put its `jailer` beside it"),
    };
    let tap = match Path::new("/dev/net/tun").exists() {
        true => Ok("available".into()),
        false => warning(
            "there is no /dev/net/tun, so no microVM can have a network; run `modprobe tun`",
        ),
    };
    vec![
        (
            "firecracker",
            Ok(format!("{}, at {}", equipment.fit.firecracker, equipment.firecracker.display())),
        ),
        ("jailer", jailer),
        ("kvm", microvm::check_kvm().map_or_else(failed, |()| Ok("available".into()))),
        (
            "guest kernel",
            equipment
                .kernel()
                .map_or_else(failed, |(path, _)| Ok(format!("at {}", path.display()))),
        ),
        ("guest disks", btrfs_images("").map(|()| "can be made".into())),
        ("tap devices", tap),
    ]
}
