//! Lazy restore. CRIU restores an image whose large stretches of memory have been left out. The shim
//! fills those in from the chunk store while the processes run, and first wherever one is waiting.
//!
//! CRIU's own lazy pages would need the whole image unpacked, and a host that lets anyone use
//! `userfaultfd`, since its tasks are in a user namespace.

mod guard;
mod plan;
mod server;
mod space;
mod uffd;

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use tokio::sync::watch;
use turnpoint_chunks::OpenImage;
use turnpoint_wire::shim::{EAGER_NAME, Stored};

pub use self::uffd::DEVICE;
use self::{guard::Guard, plan::LeftOut, server::Server, space::Space, uffd::Uffd};
use crate::{Cgroup, Context, Error, Result, mend::tasks, pages::PAGE};

/// A restore that is under way.
pub struct Lazy {
    image: OpenImage,
    folder: PathBuf,
    left_out: Vec<LeftOut>,
    /// For each of those, its pid on the host.
    opened: Vec<(i32, Uffd)>,
}

/// Tells when all memory is in place.
#[derive(Clone)]
pub struct Filled(watch::Receiver<bool>);

impl Lazy {
    /// Makes `copy` an image that CRIU can restore.
    pub fn plan(stored: &Stored, copy: &Path) -> Result<Self> {
        let digest = stored.digest.parse().context("read the image")?;
        let mut image = OpenImage::open(&stored.folder, digest).context("read the image")?;
        let left_out = plan::complete(copy, &mut image).context("unpack the image")?;
        Ok(Self { image, folder: stored.folder.clone(), left_out, opened: Vec::new() })
    }

    /// Call while the restored tasks wait for CRIU.
    pub fn reach(&mut self, cgroup: &Path) -> io::Result<()> {
        let host_pids = tasks::processes(cgroup)?;
        for LeftOut { pid, .. } in &self.left_out {
            let gone = || io::Error::other(format!("process {pid} is missing"));
            let pid = *host_pids.get(pid).ok_or_else(gone)?;
            self.opened.push((pid, Uffd::of(pid)?));
        }
        Ok(())
    }

    /// Call once they are frozen. If it goes wrong later, they are killed.
    pub fn start(self, cgroup: &Cgroup) -> io::Result<Filled> {
        let Self { image, folder, left_out, opened } = self;
        if left_out.is_empty() {
            return Ok(Filled::already());
        }
        tracing::info!(processes = left_out.len(), "memory comes back lazily");
        let guard = Guard::start(cgroup)?;
        let mut spaces = Vec::new();
        for (left_out, (pid, uffd)) in left_out.into_iter().zip(opened) {
            guard.hold(&uffd)?;
            left_out.mappings.iter().try_for_each(|mapping| uffd.register(mapping))?;
            check_untouched(pid, &left_out)?;
            spaces.push(Space::new(uffd, Some(pid), left_out.file, left_out.pending));
        }
        let (mut server, cgroup) = (Server::new(image, spaces, guard), cgroup.clone());
        let (done, filled) = watch::channel(false);
        std::thread::Builder::new().name("pages".into()).spawn(move || match server.run() {
            Ok(()) => {
                server.dismiss();
                done.send_replace(true);
            }
            Err(error) => {
                tracing::error!(%error, "a lazy restore failed");
                let _ = (File::create(folder.join(EAGER_NAME)), cgroup.kill());
            }
        })?;
        Ok(Filled(filled))
    }
}

impl Filled {
    pub fn already() -> Self {
        Self(watch::channel(true).1)
    }

    pub async fn wait(&self) -> Result<()> {
        let filled = self.0.clone().wait_for(|&filled| filled).await.map(drop);
        filled.map_err(|_| Error::new("restore the processes", "their memory did not come back"))
    }
}

/// A page that the restore itself had touched would stay as zeros.
fn check_untouched(pid: i32, left_out: &LeftOut) -> io::Result<()> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    let (map, mut words) = (File::open(format!("/proc/{pid}/pagemap"))?, Vec::new());
    for run in left_out.pending.runs() {
        words.resize(run.pages * 8, 0);
        map.read_exact_at(&mut words, run.address / PAGE * 8)?;
        if words.as_chunks().0.iter().any(|&it| u64::from_ne_bytes(it) & PRESENT_OR_SWAPPED != 0) {
            return Err(io::Error::other("the restore touched a page that was left out"));
        }
    }
    Ok(())
}
