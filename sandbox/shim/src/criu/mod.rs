//! Dumps and restores through `criu swrk`.

pub mod entries;
mod explain;
mod rpc;

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub use explain::describe_process;
pub use rpc::Moment;
use rust_criu::rust_criu_protobuf::rpc::{
    Criu_cg_mode, Criu_network_lock_method, Criu_opts, Criu_req_type,
};
use turnpoint_wire::shim::Pages;

use crate::{Context, Error, Result, mend::needs_link};

/// Older ones fail on current kernels.
const OLDEST_VERSION: [u32; 3] = [4, 2, 1];
const INSTALLED: &str = "/usr/local/lib/turnpoint/criu";
const LOG: &str = "criu.log";

#[derive(Clone, Debug)]
pub struct Criu {
    path: PathBuf,
}

/// A mount whose source is outside the sandbox's tree, and so is not dumped.
pub struct Mount {
    pub inside: String,
    pub outside: String,
}

impl Criu {
    /// The chosen CRIU, or else the one that set-up installs, or else the one on `PATH`; and its
    /// version, which is new enough.
    pub fn find(chosen: Option<&Path>) -> Result<(Self, String)> {
        let unfit = |found: String| Error::UnfitCriu { found };
        let search = std::env::var_os("PATH").unwrap_or_default();
        let usual = std::env::split_paths(&search).map(|directory| directory.join("criu"));
        let path = match chosen {
            Some(path) => std::path::absolute(path).ok(),
            None => [INSTALLED.into()].into_iter().chain(usual).find(|path| path.is_file()),
        };
        let path = path.ok_or_else(|| unfit("CRIU is not installed".into()))?;
        let output = Command::new(&path).arg("--version").stdin(Stdio::null()).output();
        let output =
            output.map_err(|cause| unfit(format!("cannot run {}: {cause}", path.display())))?;
        let text = String::from_utf8_lossy(&output.stdout);
        match text.lines().find_map(|line| line.strip_prefix("Version: ")) {
            Some(version) if is_new_enough(version) => Ok((Self { path }, version.to_owned())),
            Some(version) => Err(unfit(format!("{} is CRIU {version}", path.display()))),
            None => Err(unfit(format!("{} does not say that it is CRIU", path.display()))),
        }
    }

    pub(crate) fn unchecked(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// CRIU's own test of the kernel.
    pub fn check(&self) -> Result<()> {
        let mut command = Command::new(&self.path);
        let output = command.args(["--no-default-config", "check"]).output().context("run CRIU")?;
        if output.status.success() {
            return Ok(());
        }
        Err(Error::new(
            "pass `criu check`",
            explain::errors(&String::from_utf8_lossy(&output.stderr)),
        ))
    }

    pub(crate) fn dump(
        &self,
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
        // Or CRIU would search the host's connection tracking, in which a sandbox has no entry.
        let network = fs::metadata(format!("/proc/{pid}/ns/net")).context("find the network")?;
        options.external.push(format!("net[{}]:own", network.ino()));
        let mut dumped = Some(dumped);
        let on = |moment| {
            if let Some(dumped) = dumped.take_if(|_| matches!(moment, Moment::Dumped)) {
                dumped(needs_link(image).context("read the dump")?);
            }
            Ok(())
        };
        self.run("save the processes", Criu_req_type::DUMP, options, image, work, on)?;
        forget_network(image).context("write the image")
    }

    /// Returns the pid of the restored init, which is a child of this process.
    pub(crate) fn restore(
        &self,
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
        &self,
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
        rpc::call(&self.path, kind, options, on)?.map_err(|summary| {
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

/// Without the note that the namespace is external, a restore makes a new and empty one.
fn forget_network(image: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(image)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"netns-") {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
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

fn is_new_enough(version: &str) -> bool {
    let numbers =
        version.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse::<u32>().ok());
    numbers.ge(OLDEST_VERSION)
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_by_number() {
        let verdicts = ["3.17.1", "4.1.1", "4.2", "", "4.2.1", "4.2.1-1", "4.10", "5.0"];
        let fit = [false, false, false, false, true, true, true, true];
        assert_eq!(verdicts.map(super::is_new_enough), fit);
    }
}
