//! The parts of a container's OCI description that a sandbox can honour, and refusals of some that it cannot.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use turnpoint_model::{Berth, Defaults, Digest, Name};
use turnpoint_proto::v1;

const SANDBOX: &str = "turnpoint/sandbox";
const CONTAINER: &str = "turnpoint/container";
const AGENT: &str = "turnpoint/agent";
const FILES_ONLY: &str = "turnpoint/files-only";
const TURN: &str = "turnpoint/turn";
/// A sandbox has its own.
const PROVIDED: [&str; 6] = ["/proc", "/sys", "/sys/fs/cgroup", "/dev", "/dev/shm", "/dev/mqueue"];
/// Writable files that are of use as copies.
const COPIED: [&str; 4] = ["/etc/hosts", "/etc/hostname", RESOLVER, "/dev/termination-log"];
const RESOLVER: &str = "/etc/resolv.conf";
const MAX_COPIED_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
pub struct Bundle {
    pub process: Program,
    pub root: Root,
    #[serde(default)]
    mounts: Vec<Mount>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(default)]
    linux: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Program {
    pub args: Vec<String>,
    pub cwd: String,
    pub terminal: bool,
    env: Vec<String>,
    user: User,
    capabilities: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct User {
    uid: u32,
    gid: u32,
}

#[derive(Deserialize)]
pub struct Root {
    pub path: PathBuf,
    #[serde(default)]
    readonly: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mount {
    destination: String,
    source: PathBuf,
    r#type: String,
    options: Vec<String>,
}

impl Program {
    pub fn environment(&self) -> BTreeMap<String, String> {
        self.env
            .iter()
            .filter_map(|it| it.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    pub fn user(&self) -> String {
        format!("{}:{}", self.user.uid, self.user.gid)
    }
}

impl Mount {
    fn is_read_only(&self) -> bool {
        self.options.iter().any(|it| it == "ro")
    }
}

impl Bundle {
    /// containerd starts a shim in its bundle.
    pub fn read() -> Result<Self> {
        serde_json::from_slice(&fs::read("config.json")?)
            .context("cannot read the container's description")
    }

    fn of_cri(&self, key: &str) -> Option<&String> {
        self.annotations.get(&format!("io.kubernetes.cri.{key}"))
    }

    pub fn is_for_runc(&self) -> bool {
        let chosen = self.annotations.get(CONTAINER).zip(self.of_cri("container-name"));
        self.of_cri("container-type").is_some_and(|it| it == "sandbox")
            || chosen.is_some_and(|(a, b)| a != b)
    }

    pub fn is_an_agent(&self) -> bool {
        self.annotations.get(AGENT).is_some_and(|it| it == "true")
    }

    pub fn accepts_files_only(&self) -> bool {
        self.annotations.get(FILES_ONLY).is_some_and(|it| it == "true")
    }

    /// `None` is the head.
    pub fn turn(&self) -> Result<Option<u64>> {
        self.annotations
            .get(TURN)
            .map(|it| it.parse())
            .transpose()
            .with_context(|| format!("{TURN} must be a turn's number"))
    }

    /// A pod's tenant is its namespace, so that it cannot take a sandbox of another's.
    pub fn tenant_and_name(&self, id: &str) -> Result<(Name, Name)> {
        let name = match (self.annotations.get(SANDBOX), self.of_cri("container-type")) {
            (Some(name), _) => name,
            (None, None) => id,
            (None, Some(_)) => bail!(
                "give the pod the annotation {SANDBOX}, and let `pod_annotations` in containerd's settings pass it on"
            ),
        };
        let tenant = self.of_cri("sandbox-namespace").map_or("default", |it| it);
        Ok((
            tenant.parse()?,
            name.parse().with_context(|| format!("set the annotation {SANDBOX} to a name"))?,
        ))
    }

    pub fn check(&self) -> Result<()> {
        let is_privileged =
            self.process.capabilities.values().flatten().any(|it| it == "CAP_SYS_ADMIN");
        ensure!(!is_privileged, "a sandbox cannot be privileged, or have CAP_SYS_ADMIN");
        ensure!(!self.root.readonly, "a sandbox cannot have a read-only root");
        ensure!(
            self.linux["devices"].as_array().is_none_or(Vec::is_empty),
            "a sandbox cannot be given devices"
        );
        for mount in self.binds().filter(|it| !it.source.is_dir()) {
            let is_small = mount
                .source
                .metadata()
                .is_ok_and(|it| it.is_file() && it.len() <= MAX_COPIED_BYTES);
            ensure!(
                is_small && (mount.is_read_only() || COPIED.contains(&&*mount.destination)),
                "cannot mount {}: a sandbox takes folders, and read-only files of up to 1 MiB",
                mount.destination
            );
        }
        Ok(())
    }

    fn binds(&self) -> impl Iterator<Item = &Mount> {
        let is_bind =
            |it: &&Mount| it.r#type == "bind" || it.options.iter().any(|it| it.ends_with("bind"));
        self.mounts.iter().filter(is_bind).filter(|it| !PROVIDED.contains(&&*it.destination))
    }

    pub fn folders(&self) -> Result<Vec<v1::Mount>> {
        let folder = |it: &Mount| {
            let host =
                it.source.canonicalize()?.to_str().context("a mount's path is not UTF-8")?.into();
            Ok(v1::Mount { host, path: it.destination.clone(), read_only: it.is_read_only() })
        };
        let mut folders =
            self.binds().filter(|it| it.source.is_dir()).map(folder).collect::<Result<Vec<_>>>()?;
        folders.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(folders)
    }

    /// Each path in the sandbox, its source, and what it is to hold.
    pub fn files(&self, hostname: &str) -> Result<Vec<(&str, &Path, Vec<u8>)>> {
        let mut files = Vec::new();
        for Mount { destination, source, .. } in self.binds().filter(|it| it.source.is_file()) {
            let mut content = fs::read(source)?;
            if destination == "/etc/hosts" {
                content.extend(format!("\n127.0.1.1 {hostname}\n").as_bytes());
            } else if destination == RESOLVER {
                let text = String::from_utf8_lossy(&content);
                let kept = text.lines().filter(|it| server_in(it).is_none());
                content = String::from_iter(
                    kept.chain(["nameserver 192.0.0.1"]).map(|it| format!("{it}\n")),
                )
                .into();
            }
            files.push((&**destination, &**source, content));
        }
        Ok(files)
    }

    /// `None` if it is to have a new one.
    pub fn network(&self) -> Option<&str> {
        let listed = self.linux["namespaces"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["type"] == "network");
        listed
            .map_or(Some("/proc/self/ns/net"), |it| it["path"].as_str().filter(|it| !it.is_empty()))
    }

    pub fn limits(&self) -> v1::Limits {
        let given = |kind: &str, name: &str| {
            self.linux["resources"][kind][name].as_u64().filter(|&it| it > 0)
        };
        v1::Limits {
            cpus: given("cpu", "quota")
                .map(|it| it as f64 / given("cpu", "period").unwrap_or(100_000) as f64),
            memory_bytes: given("memory", "limit"),
            pids: given("pids", "limit").map(|it| it.clamp(2, 1 << 22) as u32),
            disk_bytes: None,
        }
    }

    pub fn berth(&self, network: PathBuf) -> Result<Berth> {
        let settings = self
            .binds()
            .find(|it| it.destination == RESOLVER)
            .map(|it| fs::read_to_string(&it.source));
        let resolvers =
            settings.transpose()?.unwrap_or_default().lines().filter_map(server_in).collect();
        let defaults = Defaults {
            environment: self.process.environment().into_iter().collect(),
            user: Some(self.process.user()),
            directory: Some(self.process.cwd.clone()).filter(|it| !it.is_empty()),
        };
        let (shares, v1::Limits { cpus, memory_bytes, pids, .. }) =
            (self.folders()?.into_iter().map(|it| it.host).collect(), self.limits());
        Ok(Berth { network, resolvers, shares, defaults, cpus, memory_bytes, pids })
    }

    /// A container may take up a sandbox only if this is that of the one that made it.
    pub fn likeness(&self) -> Result<String> {
        let folders = Vec::from_iter(self.folders()?.into_iter().map(|it| (it.path, it.read_only)));
        let facts = (
            self.of_cri("image-name"),
            &self.process.args,
            self.process.user(),
            folders,
            self.is_an_agent(),
        );
        Ok(Digest::of(&serde_json::to_vec(&facts)?).to_string())
    }
}

fn server_in(line: &str) -> Option<SocketAddr> {
    let address = line.trim().strip_prefix("nameserver")?.split_whitespace().next()?;
    Some((address.parse::<IpAddr>().ok()?, 53).into())
}
