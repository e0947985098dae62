//! Starts the container in a guest, and joins its init to the host.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{StatVfsMountFlags, statvfs},
    io::retry_on_intr,
    mount::{MountFlags, mount},
    net::{Shutdown, shutdown},
};
use turnpoint_filesystem::{Btrfs, Filesystem, disk};
use turnpoint_inspector::{Inspector, Target, Tracker};
use turnpoint_model::{Digest, Ignored};
use turnpoint_shim::Container;
use turnpoint_wire::shim::{INIT_NAME, Launch};

use super::{
    cut::Cut,
    orders::Setup,
    vsock::{self, Listener},
};
use crate::{Context, Error, Result, weighing::Since};

pub const MOUNTED: &str = "/disk";
const DEVICE: &str = "/dev/vda";
const DIRECTORY: &str = "/run";
const CGROUP: &str = "sandbox";

pub struct Sandbox {
    pub container: Arc<Container>,
    /// Each of its snapshots has the files that the host's of the same name has.
    pub files: Btrfs,
    pub tracker: Tracker,
    pub ignored: Ignored,
    /// What a fresh init passes on to commands.
    pub pristine: Option<Digest>,
    pub since: Option<Since>,
    /// The one that is under way, or else the last.
    pub cut: Option<Cut>,
}

impl Sandbox {
    pub fn start(setup: &Setup, inspector: &Arc<Inspector>, init_port: Listener) -> Result<Self> {
        let files = open_disk(setup)?;
        let tree = files.tree(disk::tree())?;
        fs::write(Path::new(DIRECTORY).join(INIT_NAME), turnpoint_shim::INIT)
            .context("write the sandbox's init")?;
        let container =
            Arc::new(turnpoint_shim::launch_in_guest(&describe(setup, &tree.path), CGROUP)?);
        if setup.has_network {
            let namespace = File::open(format!("/proc/{}/ns/net", container.pid));
            namespace
                .and_then(|it| turnpoint_gateway::hand_over_link(&it))
                .context("give the sandbox the guest's link")?;
        }
        let (watched, served) = (container.clone(), container.clone());
        thread::spawn(move || has_ended(&watched, None).then(super::stop));
        // A new init takes a moment to listen.
        while container.connect_to_init().is_err() {
            thread::sleep(Duration::from_millis(1));
        }
        thread::spawn(move || {
            loop {
                let _ =
                    init_port.accept().and_then(|host| relay(&host, &served.connect_to_init()?));
            }
        });

        let (cgroup, restartable) =
            (container.cgroup.saved(), Some(container.cgroup.restartable().path().into()));
        let target = Target {
            cgroup,
            restartable,
            volume: tree.volume,
            init_pid: container.pid as u32,
            shares: Vec::new(),
        };
        let mut tracker = Tracker::new(inspector, target).context("track the sandbox")?;
        let mut findings = tracker.inspect().context("inspect the sandbox")?;
        let pristine = findings.inherited();
        tracker.reset(&mut findings, true).context("track the sandbox")?;
        let since = Some(Since::of(setup.snapshot, None, &files)?);
        let ignored =
            Ignored::new(&setup.ignored).map_err(|error| Error::Corrupt(error.to_string()))?;
        Ok(Self { container, files, tracker, ignored, pristine, since, cut: None })
    }
}

/// With no limit, it waits until init has.
pub fn has_ended(container: &Container, limit: Option<&Timespec>) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(&container.pidfd, PollFlags::IN)], limit)) != Ok(0)
}

/// btrfs turns read-only for good when a write fails, as on a full host. Such a guest has crashed: an
/// image of it would bring the fault back with every restore.
pub fn check_disk() -> Result<()> {
    let flags = statvfs(MOUNTED).context("look at the guest's disk")?.f_flag;
    match flags.contains(StatVfsMountFlags::RDONLY) {
        true => Err(Error::Shim("the guest's disk has failed".into())),
        false => Ok(()),
    }
}

fn open_disk(setup: &Setup) -> Result<Btrfs> {
    let mounted = fs::create_dir(MOUNTED)
        .and_then(|()| Ok(mount(DEVICE, MOUNTED, "btrfs", MountFlags::NOATIME, c"nodiscard")?));
    mounted.context("mount the guest's disk, which takes virtio-blk and btrfs in its kernel")?;
    let files = Btrfs::of_disk(Path::new(MOUNTED))?;
    // The disk may be from a crash, or a cut that the agent knew nothing of.
    files.snapshots()?.into_iter().try_for_each(|older| files.remove_snapshot(older))?;
    files.snapshot(disk::tree(), setup.snapshot)?;
    if let Some(bytes) = setup.disk_bytes {
        files.limit(disk::tree(), [0; 12].into(), bytes)?;
    }
    Ok(files)
}

/// Processors and memory are bounded by the microVM, and its gateway is on the host.
fn describe(setup: &Setup, tree: &Path) -> Launch {
    Launch {
        directory: DIRECTORY.into(),
        tree: tree.into(),
        hostname: setup.hostname.clone(),
        id_base: setup.id_base,
        cpus: None,
        memory_bytes: None,
        pids: setup.pids,
        image: None,
        stored: None,
        pages_follow: false,
        is_standby: false,
        ledger: Default::default(),
        network: None,
        shares: Vec::new(),
        owner: (0, 0),
        keeps_ids: false,
    }
}

/// Until either hangs up. All that init has said by then gets through.
fn relay(host: &File, init: &UnixStream) -> io::Result<()> {
    fn pass(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = from.read(&mut buffer)? {
            to.write_all(&buffer[..length])?;
        }
        Ok(())
    }

    init.set_nonblocking(false)?;
    thread::scope(|scope| {
        scope.spawn(|| (pass(host, init), shutdown(init, Shutdown::Both)));
        let passed = pass(init, host);
        vsock::hang_up(host);
        passed
    })
}
