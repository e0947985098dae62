//! The shim's side of a cut. However the daemon leaves it, any dump finishes and the sandbox thaws.

use std::{path::PathBuf, sync::Arc};

use tokio::{
    net::UnixStream,
    sync::{Mutex, oneshot},
    task::spawn_blocking,
};
use turnpoint_wire::{
    frame,
    shim::{Pages, Reply, Step},
};

use crate::{
    Context, Result,
    container::Container,
    criu::Worker,
    link::{Link, PATIENCE, Parked},
    pinned::Pinned,
};

pub struct Freezer {
    pub container: Arc<Container>,
    pub directory: PathBuf,
    /// Held for the length of a cut. A restored container starts out parked and frozen.
    pub parked: Mutex<Option<Parked>>,
}

impl Freezer {
    pub async fn serve(&self, daemon: &mut UnixStream, link: &Link) -> Result<Reply> {
        let mut from_launch = self.parked.lock().await;
        let _haste = self.container.cgroup.hasten();
        let (mut dumper, is_frozen) = (None, from_launch.is_some());
        let parked = match from_launch.take() {
            Some(parked) => parked,
            None => {
                self.container.filled.wait().await?;
                // It loads while the daemon decides.
                if self.container.has_survivors() {
                    dumper = self.container.start_dumper().ok();
                }
                link.park(PATIENCE).await?
            }
        };
        let stepped = self.while_frozen(daemon, is_frozen, &mut dumper).await;
        let cgroup = &self.container.cgroup;
        let thaw = || cgroup.request_freeze(false).context("thaw the sandbox");
        let Ok(Step::ThawInit) = stepped else {
            thaw()?;
            return parked.resume(PATIENCE).await.and(stepped).map(|_| Reply::Done);
        };
        let held = async {
            cgroup.thaw_saved().context("thaw the sandbox")?;
            parked.resume(PATIENCE).await?;
            frame::send(daemon, &Reply::Done).await.context("answer the daemon")?;
            frame::receive::<Step>(daemon).await.context("hear from the daemon")
        };
        held.await.and(thaw()).map(|()| Reply::Done)
    }

    /// Returns the step that ended it.
    async fn while_frozen(
        &self,
        daemon: &mut UnixStream,
        is_frozen: bool,
        dumper: &mut Option<Worker>,
    ) -> Result<Step> {
        if !is_frozen {
            let cgroup = self.container.cgroup.clone();
            spawn_blocking(move || cgroup.freeze()).await.context("freeze the sandbox")??;
        }
        let mut reply = Reply::Done;
        loop {
            frame::send(daemon, &reply).await.context("answer the daemon")?;
            reply = match frame::receive(daemon).await.context("hear from the daemon")? {
                Step::Dump { image, pages } => {
                    let dumper = dumper.take().map_or_else(|| self.container.start_dumper(), Ok)?;
                    self.dump(dumper, Pinned::open(&image)?, pages, daemon)
                        .await
                        .map(|()| Reply::Done)?
                }
                Step::FinishDump => Reply::Done,
                Step::Fingerprint => self.fingerprint().await?,
                last @ (Step::Thaw | Step::ThawInit) => return Ok(last),
            }
        }
    }

    /// The oracle borrows settings of sockets and puts them back, so it must outlive the daemon too.
    async fn fingerprint(&self) -> Result<Reply> {
        self.container.filled.wait().await?;
        let (container, directory) = (self.container.clone(), self.directory.clone());
        let taking = spawn_blocking(move || {
            let taken = container.write_fingerprint(&directory).context("take a fingerprint");
            container.cgroup.freeze()?;
            Ok(taken.map_or_else(|error| Reply::Refused(error.to_string()), |()| Reply::Done))
        });
        taking.await.context("take a fingerprint")?
    }

    async fn dump(
        &self,
        dumper: Worker,
        image: Pinned,
        pages: Pages,
        daemon: &mut UnixStream,
    ) -> Result<()> {
        let (container, work) = (self.container.clone(), self.directory.clone());
        let ((tell, dumped), (finish, finished)) = (oneshot::channel(), oneshot::channel::<()>());
        let dumping = spawn_blocking(move || {
            container.dump(dumper, (&image, &pages), &work, |linked| {
                let _ = tell.send(linked);
                let _ = finished.blocking_recv();
            })
        });
        if let Ok(linked) = dumped.await
            && frame::send(daemon, &Reply::Dumped { linked }).await.is_ok()
        {
            let _ = frame::receive::<Step>(daemon).await;
        }
        drop(finish);
        dumping.await.context("save the processes")?
    }
}
