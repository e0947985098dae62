//! An instance's cgroup. Limits go wherever the host keeps its controllers, v1 or v2; the freezer,
//! the filters and the probes always use the v2 tree, which a hybrid host mounts beside the others.
//!
//! There it has two children, and no process of its own. The kernel calls a cgroup frozen as soon as
//! its children are, whatever its own tasks are doing, so only a leaf's word can be trusted.
//!
//! A daemon's instances share one parent. Side by side with the daemon, each would weigh as much as it
//! does, and on busy cores a hundred of them would leave it no time to save any.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use libcgroups::common::{
    AnyCgroupManager, CgroupConfig, CgroupManager, ControllerOpt, create_cgroup_manager,
};
use libcontainer::oci_spec::runtime::LinuxResources;
use rustix::mount::{mount_bind, mount_move};
use serde_json::json;
use turnpoint_wire::shim::Launch;

use crate::{Context, Error, Result, cgroup_filters};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const SAVED: &str = "saved";
const RESTARTABLE: &str = "restartable";
const CPU_PERIOD_US: u64 = 100_000;
/// Each file, its usual value, and its highest.
const WEIGHT_V2: (&str, [&str; 2]) = ("cpu.weight", ["100", "10000"]);
const WEIGHT_V1: (&str, [&str; 2]) = ("cpu.shares", ["1024", "102400"]);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Cgroup {
    name: String,
    unified: PathBuf,
}

/// The host's controllers for one cgroup, which take a while to find.
pub(crate) struct Controls {
    manager: AnyCgroupManager,
    cgroup: Cgroup,
}

/// While it lasts, an instance goes before its neighbours. Its tasks have to run to be frozen, dumped
/// or restored, and its agent may be waiting for that.
pub(crate) struct Haste<'a>(&'a Cgroup);

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    cpus: Option<f64>,
    memory_bytes: Option<u64>,
    pids: u32,
}

impl Limits {
    pub fn of(launch: &Launch) -> Self {
        Self { cpus: launch.cpus, memory_bytes: launch.memory_bytes, pids: launch.pids }
    }

    /// Its guest's memory is bounded already, and so are that guest's processes.
    pub fn of_firecracker(cpus: Option<f64>) -> Self {
        Self { cpus, memory_bytes: None, pids: 256 }
    }

    /// For the length of a restore, when CRIU's own memory counts too, and its helpers: one may
    /// stand in for the dead leader of each process's group, and one for that of its session.
    pub fn with_room_for_criu(self) -> Self {
        const MAX_PIDS: u32 = 1 << 22;
        let memory_bytes = self
            .memory_bytes
            .map(|bytes| bytes.saturating_add(bytes / 2 + (64 << 20)).min(i64::MAX as u64));
        Self { cpus: None, memory_bytes, pids: (self.pids.min(MAX_PIDS) * 3 + 16).min(MAX_PIDS) }
    }
}

impl Cgroup {
    /// Where the v2 tree is mounted.
    pub fn unified_root() -> Result<PathBuf> {
        let roots = [PathBuf::from(ROOT), Path::new(ROOT).join("unified")];
        roots.into_iter().find(|root| root.join("cgroup.controllers").exists()).ok_or_else(|| {
            Error::new("find cgroup v2", "boot with systemd.unified_cgroup_hierarchy=1")
        })
    }

    /// By its path below each hierarchy's root. It need not exist.
    pub fn named(name: &str) -> Result<Self> {
        Ok(Self { name: name.to_owned(), unified: Self::unified_root()?.join(name) })
    }

    /// Makes it fit to be the parent of instances.
    pub fn make_parent(&self) -> Result<()> {
        let make = || {
            fs::create_dir_all(&self.unified)?;
            let offered = fs::read_to_string(self.unified.join("cgroup.controllers"))?;
            let wanted = offered.split_whitespace().filter(|it| CONTROLLERS.contains(it));
            let wanted = String::from_iter(wanted.map(|controller| format!("+{controller} ")));
            fs::write(self.unified.join("cgroup.subtree_control"), wanted)
        };
        make().context(format!("make the cgroup {}", self.unified.display()))
    }

    pub fn child(&self, name: impl std::fmt::Display) -> Self {
        Self { name: format!("{}/{name}", self.name), unified: self.unified.join(name.to_string()) }
    }

    /// Their names, in any hierarchy.
    pub fn children(&self) -> Vec<String> {
        let folders = hierarchies().into_iter().flat_map(|it| fs::read_dir(it.join(&self.name)));
        let entries =
            folders.flatten().flatten().filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
        names.sort();
        names.dedup();
        names
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its directory in the v2 tree.
    pub fn path(&self) -> &Path {
        &self.unified
    }

    /// The child that has init, and all that a process image would.
    pub fn saved(&self) -> PathBuf {
        self.unified.join(SAVED)
    }

    pub(crate) fn saved_name(&self) -> String {
        self.child(SAVED).name
    }

    /// The child that has the restartable jobs.
    pub fn restartable(&self) -> Self {
        self.child(RESTARTABLE)
    }

    pub(crate) fn hasten(&self) -> Haste<'_> {
        self.weigh(true);
        Haste(self)
    }

    /// Only speed depends on it.
    fn weigh(&self, is_urgent: bool) {
        let v1 = Path::new(ROOT).join("cpu").join(&self.name);
        let _ = [(&self.unified, WEIGHT_V2), (&v1, WEIGHT_V1)].into_iter().any(
            |(folder, (file, values))| {
                let file = fs::File::options().write(true).open(folder.join(file));
                file.and_then(|mut it| {
                    io::Write::write_all(&mut it, values[usize::from(is_urgent)].as_bytes())
                })
                .is_ok()
            },
        );
    }

    fn leaves(&self) -> [PathBuf; 2] {
        [SAVED, RESTARTABLE].map(|name| self.unified.join(name))
    }

    pub(crate) fn confine_restartable(&self, pid: i32) -> Result<()> {
        self.admit(pid, RESTARTABLE)
    }

    fn admit(&self, pid: i32, leaf: &str) -> Result<()> {
        let add = |mut list: fs::File| io::Write::write_all(&mut list, pid.to_string().as_bytes());
        self.lists(leaf).and_then(|all| all.into_iter().try_for_each(add)).context("join a cgroup")
    }

    pub(crate) fn path_below_root(&self) -> PathBuf {
        Path::new("/").join(&self.name)
    }

    /// Makes its leaves and attaches the device filter.
    pub(crate) fn prepare(&self) -> Result<()> {
        self.make_leaves()?;
        cgroup_filters::filter_devices(&self.unified).context("attach the device filter")
    }

    /// For the length of `work`, a hybrid host seems to have only its v2 tree. This must be in a mount
    /// namespace of the caller's own, where `aside` is a folder that it can spare.
    pub(crate) fn without_v1<T>(aside: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !is_hybrid() {
            return work();
        }
        mount_bind(Self::unified_root()?, ROOT).context("hide cgroup v1")?;
        let done = work();
        // An unmount would wait for every core.
        mount_move(ROOT, aside).context("uncover cgroup v1").and(done)
    }

    /// The lists that init belongs on.
    pub(crate) fn members(&self) -> io::Result<Vec<fs::File>> {
        self.lists(SAVED)
    }

    /// Of a leaf's members, and on a hybrid host those of each hierarchy that limits them.
    fn lists(&self, leaf: &str) -> io::Result<Vec<fs::File>> {
        let v1 = CONTROLLERS.iter().chain(&["devices"]).map(|it| Path::new(ROOT).join(it));
        let v1 = v1.filter(|it| is_hybrid() && it.exists()).map(|it| it.join(&self.name));
        let open = |folder: PathBuf| {
            fs::create_dir_all(&folder)?;
            fs::File::options().write(true).open(folder.join("cgroup.procs"))
        };
        v1.chain([self.unified.join(leaf)]).map(open).collect()
    }

    pub(crate) fn make_leaves(&self) -> Result<()> {
        self.leaves().iter().try_for_each(fs::create_dir_all).context("make a cgroup")
    }

    pub(crate) fn controls(&self) -> Result<Controls> {
        Ok(Controls { manager: self.manager()?, cgroup: self.clone() })
    }

    /// On cgroup v2, a limit that is lowered below what is in use is met by killing.
    pub(crate) fn has_killed_for_memory(&self) -> bool {
        let events = fs::read_to_string(self.unified.join("memory.events"));
        events.is_ok_and(|events| !events.contains("oom_kill 0\n"))
    }

    fn manager(&self) -> Result<AnyCgroupManager> {
        let config = CgroupConfig {
            cgroup_path: self.path_below_root(),
            systemd_cgroup: false,
            container_name: self.name.clone(),
        };
        create_cgroup_manager(config).context("find the cgroup controllers")
    }

    pub fn freeze(&self) -> Result<()> {
        let wait = |()| self.leaves().iter().try_for_each(|leaf| wait_for(leaf, "frozen 1"));
        self.request_freeze(true).and_then(wait).context("freeze the sandbox")
    }

    /// Returns before the tasks have stopped.
    pub fn request_freeze(&self, frozen: bool) -> io::Result<()> {
        let value = if frozen { "1" } else { "0" };
        self.leaves().iter().try_for_each(|leaf| fs::write(leaf.join("cgroup.freeze"), value))
    }

    pub(crate) fn thaw_saved(&self) -> io::Result<()> {
        fs::write(self.saved().join("cgroup.freeze"), "0")
    }

    /// Kills all that is in it, frozen or not, and waits until it is gone.
    pub fn kill(&self) -> Result<()> {
        let killed = fs::File::options()
            .write(true)
            .open(self.unified.join("cgroup.kill"))
            .and_then(|mut file| io::Write::write_all(&mut file, b"1"))
            .and_then(|()| wait_for(&self.unified, "populated 0"));
        match killed {
            // Another caller may be removing it, which takes its files away before its folder.
            Err(cause) if cause.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            Err(_) if !self.unified.join("cgroup.events").exists() => Ok(()),
            other => other.context("kill the sandbox's processes"),
        }
    }

    /// Kills what is in it and removes it. Succeeds if it is gone already.
    pub fn remove(&self) -> Result<()> {
        self.kill()?;
        for path in hierarchies().into_iter().map(|hierarchy| hierarchy.join(&self.name)) {
            let gone = || {
                // A launch that failed early may have left a process in the v1 trees alone.
                let pids = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
                for pid in
                    pids.lines().filter_map(|pid| rustix::process::Pid::from_raw(pid.parse().ok()?))
                {
                    let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
                }
                let _ = [SAVED, RESTARTABLE].map(|leaf| fs::remove_dir(path.join(leaf)));
                Ok(fs::remove_dir(&path).is_ok() || !path.exists())
            };
            wait_until(gone).context(format!("remove {}", path.display()))?;
        }
        Ok(())
    }
}

impl Drop for Haste<'_> {
    fn drop(&mut self) {
        self.0.weigh(false);
    }
}

impl Controls {
    /// Puts a process that is being restored in the instance's cgroups. It is hastened until its
    /// first thaw.
    pub fn confine(&self, pid: i32, limits: Limits) -> Result<()> {
        self.cgroup.admit(pid, SAVED)?;
        self.cgroup.weigh(true);
        self.limit(limits)
    }

    pub fn limit(&self, limits: Limits) -> Result<()> {
        let apply = |swap: Option<u64>| {
            let quota = limits.cpus.map(|cpus| (cpus * CPU_PERIOD_US as f64) as u64);
            let resources: LinuxResources = serde_json::from_value(json!({
                "cpu": quota.map(|quota| json!({"quota": quota, "period": CPU_PERIOD_US})),
                "memory": limits.memory_bytes.map(|limit| json!({"limit": limit, "swap": swap})),
                "pids": {"limit": limits.pids},
            }))
            .context("describe the limits")?;
            let options = ControllerOpt {
                resources: &resources,
                disable_oom_killer: false,
                oom_score_adj: None,
                freezer_state: None,
            };
            self.manager.apply(&options).context("set the sandbox's limits")
        };
        // A kernel that does not account for swap has no file to limit it with.
        apply(limits.memory_bytes).or_else(|_| apply(None))
    }
}

/// Polls, since the kernel holds back this file's notifications for up to 10 ms.
fn wait_for(cgroup: &Path, event: &str) -> io::Result<()> {
    wait_until(|| Ok(fs::read_to_string(cgroup.join("cgroup.events"))?.contains(event)))
}

fn is_hybrid() -> bool {
    !Path::new(ROOT).join("cgroup.controllers").exists()
}

fn hierarchies() -> Vec<PathBuf> {
    if !is_hybrid() {
        return vec![ROOT.into()];
    }
    fs::read_dir(ROOT).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn wait_until(mut done: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let start = Instant::now();
    while !done()? {
        if start.elapsed() > PATIENCE {
            let cause = format!("a process is still stuck in the kernel after {PATIENCE:?}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
        }
        std::thread::sleep(Duration::from_micros(50) + start.elapsed() / 16);
    }
    Ok(())
}
