//! A running container: started afresh by libcontainer, or restored by CRIU.

mod join;
mod keep;
mod launch;
mod network;
mod read_ahead;
mod seal;
mod seccomp;
mod spec;
mod stage;

use std::{
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use turnpoint_gateway::Gateway;
use turnpoint_oracle::{Fingerprint, Target};
use turnpoint_wire::shim::{FINGERPRINT_NAMES, Pages, Share};

pub use self::{
    keep::serve,
    launch::Launcher,
    network::{socket_inside, start_gateway},
    stage::{STAGE, lay_out, share_path},
};
use crate::{
    Cgroup, Context, Error, Result,
    cgroup_filters::hold_packets,
    criu::{Mount, Worker},
    lazy::Filled,
    mend::{Descriptor, Supplement, Widows, tasks, terminals::Terminals},
};

pub struct Container {
    pub pid: i32,
    /// Readable once init has exited.
    pub pidfd: OwnedFd,
    pub cgroup: Cgroup,
    pub gateway: Option<Arc<Gateway>>,
    /// Nothing may read its memory from outside before this.
    pub(crate) filled: Filled,
    shares: Vec<Share>,
    criu: PathBuf,
    id_base: u32,
    widows: Mutex<Widows>,
}

impl Container {
    /// For one whose microVM has been restored. Call while frozen.
    pub fn find_widows(&self) -> Result<()> {
        let descriptors = Descriptor::all_in(&self.cgroup.saved()).context("list open files")?;
        let widows = Widows::find(&descriptors).context("look at TCP connections")?;
        *self.widows.lock().unwrap_or_else(PoisonError::into_inner) = widows.only_to_the_outside();
        Ok(())
    }

    /// Ends the restored connections whose other ends are gone.
    pub fn tell_widows(&self) {
        std::mem::take(&mut *self.widows.lock().unwrap_or_else(PoisonError::into_inner)).tell();
    }

    /// In a pod, has the pod's address listen wherever the sandbox does.
    pub(crate) fn mirror_ports(&self) -> Result<()> {
        use rustix::net::{AddressFamily, SocketType, netlink::SOCK_DIAG};

        let Some(gateway) = self.gateway.as_ref().filter(|it| it.is_in_a_pod()) else {
            return Ok(());
        };
        let lister =
            socket_inside(self.pid, AddressFamily::NETLINK, SocketType::RAW, Some(SOCK_DIAG));
        lister.map(|it| gateway.mirror(it)).context("list the sandbox's ports")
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
    pub fn fingerprint(&self) -> std::io::Result<Fingerprint> {
        let target = Target { init: self.pid, cgroup: &self.cgroup.saved() };
        Fingerprint::take(&target, Path::new(stage::ROOT), self.id_base)
    }

    pub(crate) fn write_fingerprint(&self, directory: &Path) -> std::io::Result<()> {
        let Fingerprint { files, processes } = self.fingerprint()?;
        let mut parts = FINGERPRINT_NAMES.into_iter().zip([files, processes]);
        parts.try_for_each(|(name, facts)| std::fs::write(directory.join(name), facts.encode()))
    }

    /// Whether a cut could need a dump, as far as is quick to tell.
    pub fn has_survivors(&self) -> bool {
        let members = std::fs::read_to_string(self.cgroup.saved().join("cgroup.procs"));
        members.is_ok_and(|members| members.lines().count() > 1)
    }

    pub(crate) fn start_dumper(&self) -> Result<Worker> {
        Worker::start(&self.criu, |command| network::inside(self.pid, || command.spawn()))
    }

    /// Dumps a frozen container, and leaves it frozen. `dumped` is told whether the dump needs a
    /// link that it made in the filesystem, which stays until `dumped` returns.
    pub(crate) fn dump(
        &self,
        dumper: Worker,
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
            dumper.dump(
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
