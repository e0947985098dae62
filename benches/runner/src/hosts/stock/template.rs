//! A starting state for runc: a copy of a template's tree, and a spec like Docker's.

use std::{fs, path::PathBuf, rc::Rc};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use turnpoint_proto::v1::ExecRequest;

use super::{Stock, Yard};
use crate::{
    hosts::{Host, Ours, own_command},
    rig::programs::{command, run},
};

const CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";
/// It reaps orphans, and outlives a `pkill sleep`.
const INIT: &str = "while :; do sleep infinity; done";
/// A restored container has an empty network namespace.
const RAISE_LOOPBACK: &str =
    r#"nsenter --net --target "$(sed 's/.*"pid": *\([0-9]*\).*/\1/')" ip link set lo up"#;

pub struct StockTemplate {
    pub(super) yard: Rc<Yard>,
    pub(super) tree: PathBuf,
    pub(super) spec: Value,
    /// The host's id for the container's root.
    pub(super) id_base: u32,
}

impl StockTemplate {
    /// Seen through its init, a sandbox's files have the host's ids, as runc needs them.
    pub async fn copy(yard: Rc<Yard>, from: &Ours, memory_mib: u64) -> Result<Self> {
        let init = from.describe().await?.init_pid;
        let map = fs::read_to_string(format!("/proc/{init}/uid_map"))?;
        let map =
            Vec::from_iter(map.split_whitespace().filter_map(|number| number.parse::<u32>().ok()));
        let [_, id_base, ids] =
            map.try_into().ok().context("a sandbox has an unexpected map of ids")?;
        let tree = yard.new_folder()?.join("root");
        run(command("btrfs").args(["subvolume", "create"]).arg(&tree)).await?;
        run(command("cp")
            .args([
                "--archive",
                "--one-file-system",
                "--no-target-directory",
                &format!("/proc/{init}/root/."),
            ])
            .arg(&tree))
        .await?;

        let listed = own_command(
            from,
            ExecRequest { argv: vec!["env".into(), "-0".into()], ..Default::default() },
        )
        .await?;
        let listed = String::from_utf8_lossy(&listed.output);
        let environment = Vec::from_iter(listed.split('\0').filter(|entry| entry.contains('=')));
        Ok(Self { yard, tree, spec: spec(&environment, id_base, ids, memory_mib), id_base })
    }

    pub async fn start(self: Rc<Self>) -> Result<Rc<dyn Host>> {
        let stock = Stock::new(self, Vec::new());
        stock.restore(Some(0)).await?;
        Ok(Rc::new(stock))
    }
}

fn spec(environment: &[&str], id_base: u32, ids: u32, memory_mib: u64) -> Value {
    let capabilities = Vec::from_iter(CAPABILITIES.split(' ').map(|name| format!("CAP_{name}")));
    let map = json!([{"containerID": 0, "hostID": id_base, "size": ids}]);
    let mount = |at: &str, kind: &str, options: &str| json!({"destination": at, "type": kind, "source": kind, "options": Vec::from_iter(options.split(','))});
    let namespaces =
        ["pid", "network", "ipc", "uts", "mount", "user"].map(|kind| json!({"type": kind}));
    let path = format!("PATH={}", crate::rig::programs::search_path());
    json!({
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": "root"},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ["bash", "-c", INIT],
            "cwd": "/",
            "env": environment,
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        "mounts": [
            mount("/proc", "proc", "nosuid,noexec,nodev"),
            mount("/dev", "tmpfs", "nosuid,mode=755,size=65536k"),
            mount("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            mount("/dev/shm", "tmpfs", "nosuid,nodev,mode=1777"),
        ],
        "hooks": {"prestart": [{"path": "/bin/sh", "args": ["sh", "-c", RAISE_LOOPBACK], "env": [path]}]},
        "linux": {
            "uidMappings": map,
            "gidMappings": map,
            "namespaces": namespaces,
            "resources": {
                "memory": {"limit": memory_mib << 20},
                "pids": {"limit": 4096},
                "devices": [{"allow": false, "access": "rwm"}],
            },
        },
    })
}
