//! A running container: started afresh by libcontainer, or restored by CRIU.

mod join;
mod network;
mod seal;
mod seccomp;
mod spec;
mod stage;

use std::{
    fs::File,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    sync::{Mutex, PoisonError},
};

use libcontainer::{container::builder::ContainerBuilder, syscall::syscall::SyscallType};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use turnpoint_oracle::{Fingerprint, Target};
use turnpoint_wire::shim::{FINGERPRINT_NAMES, Launch};

pub use self::network::socket_inside;
use crate::{
    Cgroup, Context, Criu, Error, Result,
    cgroup::Limits,
    cgroup_filters::hold_packets,
    criu::{Moment, Mount},
    mend::{Descriptor, Supplement, Widows, tasks, terminals::Terminals},
};

pub struct Container {
    pub pid: i32,
    /// Readable once init has exited.
    pub pidfd: OwnedFd,
    pub cgroup: Cgroup,
    criu: Criu,
    id_base: u32,
    widows: Mutex<Widows>,
}

impl Container {
    /// A restored container is left frozen. After a failure, the daemon removes the cgroup.
    pub fn launch(launch: &Launch) -> Result<Self> {
        let cgroup = Cgroup::named(&launch.cgroup)?;
        let criu = Criu::unchecked(&launch.criu);
        stage::prepare(launch)?;
        let (pid, widows) = match &launch.image {
            Some(image) => restore(launch, image, &criu, &cgroup)?,
            None => (start(launch, &cgroup)?, Widows::default()),
        };
        let process = Pid::from_raw(pid).ok_or_else(|| Error::new("find init", "it has no pid"))?;
        let pidfd = pidfd_open(process, PidfdFlags::empty()).context("watch init")?;
        Ok(Self { pid, pidfd, cgroup, criu, id_base: launch.id_base, widows: widows.into() })
    }

    /// Ends the restored connections to restartable jobs.
    pub fn tell_widows(&self) {
        std::mem::take(&mut *self.widows.lock().unwrap_or_else(PoisonError::into_inner)).tell();
    }

    pub fn connect_to_init(&self) -> std::io::Result<UnixStream> {
        network::connect_to_init(self.pid)
    }

    /// Call while frozen.
    pub fn fingerprint(&self, directory: &Path) -> std::io::Result<()> {
        let target = Target { init: self.pid, cgroup: &self.cgroup.saved() };
        let Fingerprint { files, processes } =
            Fingerprint::take(&target, Path::new(stage::ROOT), self.id_base)?;
        let mut parts = FINGERPRINT_NAMES.into_iter().zip([files, processes]);
        parts.try_for_each(|(name, facts)| std::fs::write(directory.join(name), facts.encode()))
    }

    /// Dumps a frozen container, and leaves it frozen. `dumped` is told whether the dump needs a
    /// link that it made in the filesystem, which stays until `dumped` returns.
    pub fn dump(&self, image: &Path, work: &Path, dumped: impl FnOnce(bool)) -> Result<()> {
        let _held = hold_packets(self.cgroup.path()).context("hold the sandbox's packets")?;
        if let Some(what) = tasks::unsaveable(&self.cgroup.saved()).context("list the processes")? {
            return Err(Error::Unsaveable(what));
        }
        let descriptors = Descriptor::all_in(&self.cgroup.saved()).context("list open files")?;
        Supplement::read(self.pid, &self.cgroup.saved(), &descriptors)?.save(image)?;
        let mut terminals = Terminals::default();
        let emptied = terminals.empty(&descriptors).and_then(|()| terminals.save(image));
        let saved = emptied.context("save the terminals").and_then(|()| {
            self.criu.dump(self.pid, &self.cgroup.saved(), &mounts_from_host(), image, work, dumped)
        });
        let frozen = self.cgroup.freeze();
        terminals.put_back(&descriptors).context("refill a terminal").and(saved).and(frozen)
    }
}

fn mounts_from_host() -> Vec<Mount> {
    let devices = spec::DEVICES.map(|path| Mount { inside: path, outside: path });
    devices.into_iter().chain([Mount { inside: spec::INIT, outside: stage::INIT }]).collect()
}

fn start(launch: &Launch, cgroup: &Cgroup) -> Result<i32> {
    let spec = spec::describe(launch, cgroup).to_string();
    std::fs::write(Path::new(stage::BUNDLE).join("config.json"), spec).context("write a bundle")?;
    let null =
        || File::options().read(true).write(true).open("/dev/null").context("open /dev/null");
    let mut container = ContainerBuilder::new("sandbox".into(), SyscallType::Linux)
        .with_root_path(stage::BUNDLE)
        .context("prepare a container")?
        .with_executor(seal::Seal)
        .with_stdin(null()?)
        .with_stdout(null()?)
        .as_init(stage::BUNDLE)
        .with_systemd(false)
        .build()
        .context("make a container")?;
    let pid = container.pid().ok_or_else(|| Error::new("make a container", "it has no init"))?;
    cgroup.confine(pid.as_raw(), Limits::of(launch))?;
    network::raise_loopback(pid.as_raw())?;
    container.start().context("start the container")?;
    Ok(pid.as_raw())
}

fn restore(launch: &Launch, image: &Path, criu: &Criu, cgroup: &Cgroup) -> Result<(i32, Widows)> {
    let mut held = None;
    let mounts = mounts_from_host();
    let copy = launch.directory.join("image");
    let supplement = Supplement::load(image)?;
    let copied = supplement.fit(image, &launch.tree, &copy).context("name the deleted files")?;
    let fitting = if copied { &copy } else { image };
    let pid =
        criu.restore(stage::ROOT, &mounts, fitting, &launch.directory, |moment| match moment {
            // The tree has only its root so far, and no memory or sockets yet.
            Moment::NamespacesMade { pid } => {
                cgroup.confine(pid, Limits::of(launch).with_room_for_criu())?;
                held = Some(hold_packets(cgroup.path()).context("hold the sandbox's packets")?);
                network::raise_loopback(pid)
            }
            Moment::Rebuilt => {
                supplement.locks.retake(&cgroup.saved()).context("restore a file lock")
            }
            Moment::AboutToResume => cgroup.request_freeze(true).context("freeze the sandbox"),
            Moment::Dumped => Ok(()),
        })?;
    cgroup.freeze()?;
    cgroup.limit(Limits::of(launch))?;
    if cgroup.has_killed_for_memory() {
        return Err(Error::new("restore the processes", "they do not fit the memory limit"));
    }
    let _ = std::fs::remove_dir_all(copy);
    let terminals = Terminals::load(image).context("read the saved terminals")?;
    let descriptors = Descriptor::all_in(&cgroup.saved()).context("list open files")?;
    terminals.put_back(&descriptors).context("refill a terminal")?;
    drop(held);
    supplement.apply(pid, &cgroup.saved(), &descriptors)?;
    Ok((pid, Widows::find(&descriptors).context("look at TCP connections")?))
}
