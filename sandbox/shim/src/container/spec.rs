//! The OCI description of a container.
//!
//! There is no tmpfs in it: `/dev` and `/dev/shm` are part of the tree, so that one snapshot holds
//! every file and a dump has none to copy.

use rustix::{
    process::{Resource, getrlimit},
    thread::CapabilitySet,
};
use serde_json::{Value, json};
use turnpoint_wire::shim::{Launch, Share};

use super::stage;
use crate::Cgroup;

/// How many user and group ids a sandbox has.
pub const IDS: u32 = 65_536;
pub const INIT: &str = "/dev/init";
pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// Docker's defaults, less `MKNOD`.
const CAPABILITIES: [&str; 13] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_NET_RAW",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
];
const MAX_OPEN_FILES: u64 = 65_536;

/// Init keeps this one from its commands. It gives no power in a user namespace.
const SHIELD: &str = "CAP_WAKE_ALARM";

pub fn bounding_set() -> CapabilitySet {
    let names = CAPABILITIES.into_iter().chain([SHIELD]);
    names.filter_map(|name| CapabilitySet::from_name(name.strip_prefix("CAP_")?)).collect()
}

pub fn open_files() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES)
}

pub fn describe(launch: &Launch, cgroup: &Cgroup) -> Value {
    let bounding = [&CAPABILITIES[..], &[SHIELD]].concat();
    // `Seal` needs one more. It is outside the bounding set, so it ends with the `exec` of init.
    let until_sealed = [&bounding[..], &["CAP_SYS_ADMIN"]].concat();
    let ids = [json!({"containerID": 0, "hostID": launch.id_base, "size": IDS})];
    let namespaces = ["user", "pid", "network", "ipc", "uts", "mount", "time"];
    let open_files = open_files();
    json!({
        "ociVersion": "1.0.2",
        "hostname": launch.hostname,
        "root": {"path": stage::ROOT, "readonly": false},
        "mounts": mounts(&launch.shares),
        "process": {
            "args": [INIT],
            "env": ["HOME=/"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0, "umask": 0o022},
            "noNewPrivileges": false,
            "capabilities": {
                "bounding": bounding, "effective": until_sealed, "permitted": until_sealed,
                "inheritable": [], "ambient": [],
            },
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files}],
        },
        "linux": {
            "cgroupsPath": cgroup.path_below_root(),
            "namespaces": namespaces.map(|kind| json!({"type": kind})),
            "uidMappings": ids,
            "gidMappings": ids,
            "rootfsPropagation": "private",
            "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"],
        },
    })
}

fn mounts(shares: &[Share]) -> Vec<Value> {
    let mount = |kind: &str, source: &str, target: &str, options: &str| {
        let options: Vec<_> = options.split(',').collect();
        json!({"type": kind, "source": source, "destination": target, "options": options})
    };
    let in_tree = |path: &str| format!("{}{path}", stage::ROOT);
    let terminals = "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5,max=1024";
    let mut mounts = vec![
        mount("proc", "proc", "/proc", "nosuid,noexec,nodev"),
        mount("sysfs", "sysfs", "/sys", "nosuid,noexec,nodev,ro"),
        // As mount points, these two cannot be moved or removed, and a restore needs them.
        mount("bind", &in_tree("/dev"), "/dev", "bind"),
        mount("bind", &in_tree(super::seal::EMPTY), super::seal::EMPTY, "bind,ro"),
        mount("bind", stage::INIT, INIT, "bind,ro"),
        mount("devpts", "devpts", "/dev/pts", terminals),
    ];
    mounts.extend(DEVICES.map(|device| mount("bind", device, device, "bind")));
    let shared = shares.iter().enumerate();
    mounts.extend(
        shared.map(|(index, share)| mount("bind", &stage::share_path(index), &share.path, "bind")),
    );
    // libcontainer insists on filling /dev itself. It gets this one, which `Seal` takes away.
    mounts.push(mount("tmpfs", "tmpfs", "/dev", "mode=755"));
    mounts
}
