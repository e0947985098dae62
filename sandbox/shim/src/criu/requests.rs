//! What CRIU is asked for in a dump and in a restore.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
};

use prost::Message;
use rust_criu::rust_criu_protobuf::rpc::{
    Criu_cg_mode, Criu_network_lock_method, Criu_opts, Criu_req_type,
};
use turnpoint_wire::shim::Pages;

use super::{Moment, Worker, entries, explain};
use crate::{Context, Error, Result, mend::needs_link};

const LOG: &str = "criu.log";

/// A mount whose source is outside the sandbox's tree, and so is not dumped.
pub struct Mount {
    pub inside: String,
    pub outside: String,
}

#[derive(Message)]
struct Inventory {
    #[prost(bytes, tag = "3")]
    own_namespaces: Vec<u8>,
}

#[derive(Message)]
struct Namespaces {
    #[prost(uint32, required, tag = "6")]
    network: u32,
}

impl Worker {
    /// The worker must be in the sandbox's network namespace. CRIU leaves its own alone, and for any
    /// other it would search all of the host's connection tracking, twice.
    pub fn dump(
        self,
        pid: i32,
        frozen_cgroup: &Path,
        mounts: &[Mount],
        (image, pages): (&Path, &Pages),
        work: &Path,
        dumped: impl FnOnce(bool),
    ) -> Result<()> {
        let mut options = options();
        options.set_pid(pid);
        options.set_leave_running(true);
        // Without this CRIU would wait for ever on tasks that are frozen already.
        options.set_freeze_cgroup(frozen_cgroup.display().to_string());
        options.set_tcp_skip_in_flight(true);
        options.set_track_mem(!matches!(pages, Pages::All));
        if let Pages::WrittenSince(parent) = pages {
            options.set_parent_img(parent.display().to_string());
        }
        options.set_link_remap(true);
        options.set_ghost_limit(u32::MAX);
        options.external =
            mounts.iter().map(|m| format!("mnt[{}]:{}", m.inside, m.key())).collect();
        let mut dumped = Some(dumped);
        let on = |moment| {
            if let Some(dumped) = dumped.take_if(|_| matches!(moment, Moment::Dumped)) {
                dumped(needs_link(image).context("read the dump")?);
            }
            Ok(())
        };
        self.run("save the processes", Criu_req_type::DUMP, options, image, work, on)?;
        disown_network(image).context("write the image")
    }

    /// Returns the pid of the restored init, which is a child of this process.
    pub fn restore(
        self,
        root: &str,
        mounts: &[Mount],
        image: &Path,
        work: &Path,
        on: impl FnMut(Moment) -> Result<()>,
    ) -> Result<i32> {
        let mut options = options();
        options.set_root(root.to_owned());
        options.set_rst_sibling(true);
        options.external =
            mounts.iter().map(|m| format!("mnt[{}]:{}", m.key(), m.outside)).collect();
        self.run("restore the processes", Criu_req_type::RESTORE, options, image, work, on)
    }

    fn run(
        self,
        action: &str,
        kind: Criu_req_type,
        mut options: Criu_opts,
        image: &Path,
        work: &Path,
        on: impl FnMut(Moment) -> Result<()>,
    ) -> Result<i32> {
        let open = |path: &Path| File::open(path).context(format!("open {}", path.display()));
        let (image_dir, work_dir) = (open(image)?, open(work)?);
        options.set_images_dir_fd(image_dir.as_raw_fd());
        options.set_work_dir_fd(work_dir.as_raw_fd());
        let _ = fs::remove_file(work.join(LOG));
        self.call(kind, options, on)?.map_err(|summary| {
            let log = fs::read(work.join(LOG)).unwrap_or_default();
            let log = format!("{}\n{summary}", String::from_utf8_lossy(&log));
            match kind == Criu_req_type::DUMP && explain::blames_the_processes(&log) {
                true => Error::Unsaveable(explain::errors(&log)),
                false => Error::new(action, explain::errors(&log)),
            }
        })
    }
}

impl Mount {
    /// How an image refers to it.
    fn key(&self) -> &str {
        self.outside.rsplit('/').next().unwrap_or_default()
    }
}

/// A restore makes those namespaces anew that differ from the ones which the dump ran in.
fn disown_network(image: &Path) -> io::Result<()> {
    /// CRIU numbers namespaces from 1.
    const NO_NAMESPACE: u32 = 0;
    let path = image.join("inventory.img");
    let file = fs::read(&path)?;
    // Unlike a list, it has one magic number.
    let (head, entry) = file.split_at_checked(8).ok_or(io::ErrorKind::UnexpectedEof)?;
    // Of a field that comes twice, the last counts.
    let mut inventory = Inventory::decode(entry)?;
    Namespaces { network: NO_NAMESPACE }.encode(&mut inventory.own_namespaces)?;
    let mut changed = head[..4].to_vec();
    entries::push(&mut changed, &[entry, &inventory.encode_to_vec()].concat());
    fs::write(path, changed)
}

fn options() -> Criu_opts {
    let mut options = Criu_opts::new();
    options.set_log_file(LOG.to_owned());
    options.set_notify_scripts(true);
    options.set_tcp_established(true);
    options.set_file_locks(true);
    // The shim makes the cgroup, the network and its lock itself, far faster.
    options.set_manage_cgroups_mode(Criu_cg_mode::IGNORE);
    options.set_empty_ns(libc::CLONE_NEWNET as u32);
    options.set_network_lock(Criu_network_lock_method::SKIP);
    options
}
