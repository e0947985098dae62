//! Starts a container afresh with libcontainer, or restores one with CRIU.

use std::{
    fs::File,
    panic::resume_unwind,
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
};

use libcontainer::{container::builder::ContainerBuilder, syscall::syscall::SyscallType};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use turnpoint_gateway::Wiring;
use turnpoint_wire::shim::{Launch, Prelude};

use super::{Container, mounts_from_host, network, read_ahead, seal, spec, stage};
use crate::{
    Cgroup, Context, Error, Result,
    cgroup::{Controls, Limits},
    cgroup_filters::hold_packets,
    criu::{Moment, Worker},
    lazy::{Filled, Lazy},
    mend::{Descriptor, Supplement, Widows, open_paths, terminals::Terminals},
    pinned::Pinned,
    primer::Primer,
};

/// All of a launch that can be done while the daemon is still preparing the files.
pub struct Launcher {
    cgroup: Cgroup,
    controls: JoinHandle<Result<Controls>>,
    criu: PathBuf,
    restorer: Option<Restorer>,
}

struct Restorer {
    criu: Worker,
    primer: Option<Primer>,
}

struct Started {
    pid: i32,
    wiring: Option<Wiring>,
    widows: Widows,
    filled: Filled,
}

impl Launcher {
    pub fn new(Prelude { cgroup, criu, restores }: Prelude) -> Result<Self> {
        let cgroup = Cgroup::named(&cgroup)?;
        let primer = restores.then(|| Primer::start(&cgroup).ok()).flatten();
        stage::lay_out().context("make a mount namespace for the sandbox")?;
        let worker = restores.then(|| Worker::start(&criu, |it| it.spawn())).transpose()?;
        let restorer = worker.map(|criu| Restorer { criu, primer });
        let same = cgroup.clone();
        // With cgroup v1 it takes milliseconds to find the controllers.
        let controls = thread::Builder::new().spawn(move || same.controls());
        let controls = controls.context("find the cgroup controllers")?;
        cgroup.prepare()?;
        Ok(Self { controls, cgroup, criu, restorer })
    }

    /// A restored container is left frozen. After a failure, the daemon removes the cgroup.
    pub fn launch(
        self,
        launch: &Launch,
        await_pages: impl FnMut() -> Result<()>,
    ) -> Result<Container> {
        let Self { cgroup, controls, criu, restorer } = self;
        let image = launch.image.as_deref().map(Pinned::open).transpose()?;
        stage::furnish(launch)?;
        let controls = controls.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        let Started { pid, wiring, widows, filled } = match (image, restorer) {
            (Some(image), Some(restorer)) => {
                restore(launch, &image, restorer, (&cgroup, &controls), await_pages)?
            }
            (None, None) => start(launch, &cgroup, &controls)?,
            _ => return Err(Error::new("launch the sandbox", "the daemon's orders disagree")),
        };
        let gateway = wiring.zip(launch.network.as_ref());
        let gateway = gateway
            .map(|(wiring, network)| network::start_gateway(wiring, network, &launch.directory))
            .transpose()?;
        let (shares, id_base) = (launch.shares.clone(), launch.id_base);
        let process = Pid::from_raw(pid).ok_or_else(|| Error::new("find init", "it has no pid"))?;
        let pidfd = pidfd_open(process, PidfdFlags::empty()).context("watch init")?;
        let widows = widows.into();
        Ok(Container { pid, pidfd, cgroup, gateway, filled, shares, criu, id_base, widows })
    }
}

fn start(launch: &Launch, cgroup: &Cgroup, controls: &Controls) -> Result<Started> {
    let reading = read_ahead::start(&[], launch.is_standby);
    let seal = seal::Seal { members: cgroup.members().context("join a cgroup")?.into() };
    let spec = spec::describe(launch, cgroup).to_string();
    std::fs::write(Path::new(stage::BUNDLE).join("config.json"), spec).context("write a bundle")?;
    let null =
        || File::options().read(true).write(true).open("/dev/null").context("open /dev/null");
    let builder = ContainerBuilder::new("sandbox".into(), SyscallType::Linux)
        .with_root_path(stage::BUNDLE)
        .context("prepare a container")?
        .with_executor(seal)
        .with_stdin(null()?)
        .with_stdout(null()?)
        .as_init(stage::BUNDLE)
        .with_systemd(false);
    // libcontainer would take milliseconds to find the controllers that have been found already.
    let build = || builder.build().context("make a container");
    let mut container = Cgroup::without_v1(Path::new(stage::ASIDE), build)?;
    let pid = container.pid().ok_or_else(|| Error::new("make a container", "it has no init"))?;
    controls.limit(Limits::of(launch))?;
    let wiring = network::set_up(pid.as_raw(), launch)?;
    container.start().context("start the container")?;
    drop(reading);
    Ok(Started { pid: pid.as_raw(), wiring, widows: Widows::default(), filled: Filled::already() })
}

fn restore(
    launch: &Launch,
    image: &Path,
    Restorer { criu, mut primer }: Restorer,
    (cgroup, controls): (&Cgroup, &Controls),
    mut await_pages: impl FnMut() -> Result<()>,
) -> Result<Started> {
    let paths = open_paths(image).context("read the image")?;
    let mut reading = read_ahead::start(&paths, launch.is_standby);
    let (mut held, mut wiring, mut unconfined) = (None, None, None);
    let mut confine = |pid| {
        let _until_now = primer.take();
        controls.confine(pid, Limits::of(launch).with_room_for_criu())
    };
    let mounts = mounts_from_host(&launch.shares);
    let supplement = Supplement::load(image)?;
    supplement.shared.check(&launch.shares)?;
    supplement.fit(image, &launch.tree, &launch.shares).context("name the deleted files")?;
    let mut lazy = launch.stored.as_ref().map(|it| Lazy::plan(it, image)).transpose()?;
    let pid =
        criu.restore(stage::ROOT, &mounts, image, &launch.directory, |moment| match moment {
            // The tree has only its root so far, and no memory or sockets yet.
            Moment::NamespacesMade { pid } => {
                // Mounts take next to no memory, but System V segments are filled meanwhile.
                if launch.pages_follow {
                    unconfined = Some(pid);
                } else {
                    confine(pid)?;
                }
                held = Some(hold_packets(cgroup.path()).context("hold the sandbox's packets")?);
                network::set_up(pid, launch).map(|made| wiring = made)
            }
            Moment::Mounted => {
                unconfined.take().map_or(Ok(()), &mut confine)?;
                reading = None;
                await_pages()
            }
            Moment::Rebuilt if unconfined.is_some() => {
                Err(Error::new("restore the processes", "CRIU started them unannounced"))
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
    controls.limit(Limits::of(launch))?;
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
