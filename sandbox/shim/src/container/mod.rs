//! A running container: started afresh by libcontainer, or restored by CRIU.

mod join;
mod network;
mod seal;
mod seccomp;
mod spec;
mod stage;

use std::{
    fs::File,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use libcontainer::{container::builder::ContainerBuilder, syscall::syscall::SyscallType};
use rustix::{
    process::{Pid, PidfdFlags, pidfd_open},
    thread::{ThreadNameSpaceType, move_into_thread_name_spaces},
};
use turnpoint_gateway::{Gateway, Wiring};
use turnpoint_oracle::{Fingerprint, Target};
use turnpoint_wire::shim::{FINGERPRINT_NAMES, Launch, Pages, Share};

pub use self::{network::socket_inside, stage::share_path};
use crate::{
    Cgroup, Context, Criu, Error, Result,
    cgroup::Limits,
    cgroup_filters::hold_packets,
    criu::{Moment, Mount},
    lazy::{Filled, Lazy},
    mend::{Descriptor, Supplement, Widows, tasks, terminals::Terminals},
    primer::Primer,
};

pub struct Container {
    pub pid: i32,
    /// Readable once init has exited.
    pub pidfd: OwnedFd,
    pub cgroup: Cgroup,
    pub gateway: Option<Arc<Gateway>>,
    /// Nothing may read its memory from outside before this.
    pub filled: Filled,
    shares: Vec<Share>,
    criu: Criu,
    id_base: u32,
    widows: Mutex<Widows>,
}

struct Started {
    pid: i32,
    wiring: Option<Wiring>,
    widows: Widows,
    filled: Filled,
}

impl Container {
    /// A restored container is left frozen. After a failure, the daemon removes the cgroup.
    pub fn launch(launch: &Launch, cgroup: Cgroup, primer: Option<Primer>) -> Result<Self> {
        let criu = Criu::unchecked(&launch.criu);
        stage::prepare(launch)?;
        let Started { pid, wiring, widows, filled } = match &launch.image {
            Some(image) => restore(launch, image, &criu, &cgroup, primer)?,
            None => start(launch, &cgroup, primer)?,
        };
        let gateway = wiring.zip(launch.network.as_ref());
        let gateway =
            gateway.map(|(wiring, network)| network::start_gateway(wiring, network)).transpose()?;
        let (shares, id_base) = (launch.shares.clone(), launch.id_base);
        let process = Pid::from_raw(pid).ok_or_else(|| Error::new("find init", "it has no pid"))?;
        let pidfd = pidfd_open(process, PidfdFlags::empty()).context("watch init")?;
        Ok(Self {
            pid,
            pidfd,
            cgroup,
            gateway,
            filled,
            shares,
            criu,
            id_base,
            widows: widows.into(),
        })
    }

    /// Ends the restored connections whose other ends are gone.
    pub fn tell_widows(&self) {
        std::mem::take(&mut *self.widows.lock().unwrap_or_else(PoisonError::into_inner)).tell();
    }

    pub fn rename(&self, hostname: &str) -> Result<()> {
        let rename = || {
            move_into_thread_name_spaces(
                self.pidfd.as_fd(),
                ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME,
            )?;
            rustix::system::sethostname(hostname.as_bytes())
        };
        let renamed = std::thread::scope(|scope| scope.spawn(rename).join());
        renamed.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context("set the hostname")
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
    pub fn dump(
        &self,
        (image, pages): (&Path, &Pages),
        work: &Path,
        dumped: impl FnOnce(bool),
    ) -> Result<()> {
        let _held = hold_packets(self.cgroup.path()).context("hold the sandbox's packets")?;
        if let Some(what) = tasks::unsaveable(&self.cgroup.saved()).context("list the processes")? {
            return Err(Error::Unsaveable(what));
        }
        let descriptors = Descriptor::all_in(&self.cgroup.saved()).context("list open files")?;
        Supplement::read(self.pid, &self.cgroup.saved(), &descriptors, &self.shares)?
            .save(image)?;
        let mut terminals = Terminals::default();
        let emptied = terminals.empty(&descriptors).and_then(|()| terminals.save(image));
        let saved = emptied.context("save the terminals").and_then(|()| {
            self.criu.dump(
                self.pid,
                &self.cgroup.saved(),
                &mounts_from_host(&self.shares),
                (image, pages),
                work,
                dumped,
            )
        });
        let frozen = self.cgroup.freeze();
        terminals.put_back(&descriptors).context("refill a terminal").and(saved).and(frozen)
    }
}

fn mounts_from_host(shares: &[Share]) -> Vec<Mount> {
    let fixed =
        spec::DEVICES.map(|path| (path, path)).into_iter().chain([(spec::INIT, stage::INIT)]);
    let fixed = fixed.map(|(inside, outside)| (inside.into(), outside.into()));
    let shared =
        shares.iter().enumerate().map(|(index, share)| (share.path.clone(), share_path(index)));
    fixed.chain(shared).map(|(inside, outside)| Mount { inside, outside }).collect()
}

fn start(launch: &Launch, cgroup: &Cgroup, primer: Option<Primer>) -> Result<Started> {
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
    drop(primer);
    cgroup.confine(pid.as_raw(), Limits::of(launch))?;
    let wiring = network::set_up(pid.as_raw(), launch)?;
    container.start().context("start the container")?;
    Ok(Started { pid: pid.as_raw(), wiring, widows: Widows::default(), filled: Filled::already() })
}

fn restore(
    launch: &Launch,
    image: &Path,
    criu: &Criu,
    cgroup: &Cgroup,
    mut primer: Option<Primer>,
) -> Result<Started> {
    let (mut held, mut wiring) = (None, None);
    let mounts = mounts_from_host(&launch.shares);
    let supplement = Supplement::load(image)?;
    supplement.shared.check(&launch.shares)?;
    supplement.fit(image, &launch.tree, &launch.shares).context("name the deleted files")?;
    let mut lazy = launch.stored.as_ref().map(|it| Lazy::plan(it, image)).transpose()?;
    let pid =
        criu.restore(stage::ROOT, &mounts, image, &launch.directory, |moment| match moment {
            // The tree has only its root so far, and no memory or sockets yet.
            Moment::NamespacesMade { pid } => {
                primer = None;
                cgroup.confine(pid, Limits::of(launch).with_room_for_criu())?;
                held = Some(hold_packets(cgroup.path()).context("hold the sandbox's packets")?);
                network::set_up(pid, launch).map(|made| wiring = made)
            }
            Moment::Rebuilt => {
                let reached = lazy.iter_mut().try_for_each(|it| it.reach(&cgroup.saved()));
                reached.context("restore memory lazily")?;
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
    let terminals = Terminals::load(image).context("read the saved terminals")?;
    let descriptors = Descriptor::all_in(&cgroup.saved()).context("list open files")?;
    terminals.put_back(&descriptors).context("refill a terminal")?;
    drop(held);
    supplement.apply(pid, &cgroup.saved(), &descriptors)?;
    let widows = Widows::find(&descriptors).context("look at TCP connections")?;
    let filled = lazy.map_or_else(|| Ok(Filled::already()), |lazy| lazy.start(cgroup));
    Ok(Started { pid, wiring, widows, filled: filled.context("restore memory lazily")? })
}
