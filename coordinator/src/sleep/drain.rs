//! Puts every sandbox to sleep before a shutdown, which may come before that is done. In a fleet, each then
//! goes to another host.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::sync::Semaphore;
use turnpoint_model::{Action, Entry, Tenant};
use turnpoint_proto::v1::Drained;

use crate::{Coordinator, Error, Result, fleet::refuse_if_crashed, sandbox::Sandbox, to_the_end};

impl Coordinator {
    pub(crate) fn is_drained(&self) -> bool {
        self.drained.load(Ordering::SeqCst)
    }

    pub(crate) fn refuse_if_drained(&self) -> Result<()> {
        if self.is_drained() { Err(Error::Drained) } else { Ok(()) }
    }

    pub(crate) fn cancel_drain(&self) {
        self.drained.store(false, Ordering::SeqCst);
        self.registry.recount.notify_one();
    }

    /// A sandbox that is being made has no unsaved work, and no call can give it any.
    pub(crate) async fn drain(self: &Arc<Self>) -> Result<Vec<Drained>> {
        let this = self.clone();
        to_the_end(async move {
            let mut moving = HashMap::new();
            for sandbox in this.registry.ready().into_iter().filter(|_| this.remote.is_some()) {
                // Calls wait, and then follow it, in place of being refused.
                moving.insert(sandbox.key.id, sandbox.tenancy.moving.clone().write_owned().await);
            }
            this.drained.store(true, Ordering::SeqCst);
            this.standbys.clear();
            this.registry.recount.notify_one();
            let mut queue = Vec::new();
            for sandbox in this.registry.ready() {
                sandbox.is_undrained.store(false, Ordering::SeqCst);
                let since = this.unsaved_since(&sandbox).await.unwrap_or(Some(0));
                queue.push((since.unwrap_or(u64::MAX), sandbox));
            }
            queue.sort_by_key(|(since, _)| *since);

            // The workers would take the shortest first, so they are given only a few at a time.
            let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            let (room, mut begun) = (Arc::new(Semaphore::new(cores)), Vec::new());
            for (_, sandbox) in queue {
                let (this, room) = (this.clone(), room.clone().acquire_owned().await);
                let moving = moving.remove(&sandbox.key.id);
                begun.push(tokio::spawn(async move {
                    let (_moving, was_running) =
                        (moving, sandbox.recovered().await.running().is_ok());
                    let name = match &sandbox.key.tenant {
                        tenant if *tenant == Tenant::default() => sandbox.name.to_string(),
                        Tenant(tenant) => format!("{tenant}/{}", sandbox.name),
                    };
                    let failure = this.drain_one(&sandbox).await.map(|it| it.to_string());
                    drop(room);
                    let drained = Drained {
                        sandbox: name,
                        failure: failure.unwrap_or_default(),
                        ..Default::default()
                    };
                    if this.remote.is_none() || !drained.failure.is_empty() {
                        return drained;
                    }
                    match this.send_away(&sandbox, was_running).await {
                        Ok(moved_to) => Drained { moved_to, ..drained },
                        Err(error) => {
                            let local_only =
                                (this.upload_all(&sandbox, Duration::ZERO).await.is_err()
                                    || refuse_if_crashed(&sandbox).await.is_err())
                                    && !sandbox.tenancy.has_left();
                            Drained { not_moved: error.to_string(), local_only, ..drained }
                        }
                    }
                }));
            }
            let mut drained = Vec::new();
            for task in begun {
                drained.push(task.await?);
            }
            Ok(drained)
        })
        .await
    }

    /// Why its work was not saved, if it had any.
    async fn drain_one(self: &Arc<Self>, sandbox: &Sandbox) -> Option<Error> {
        sandbox.recovered().await.running().ok()?;
        let slept = match self.is_drained() {
            true if self.remote.is_some() && sandbox.spec.berth.is_none() => {
                self.sleep_to_leave(sandbox).await
            }
            true => self.put_to_sleep(sandbox).await,
            false => Err(Error::Refused("the drain was cancelled".into())),
        };
        sandbox.is_undrained.store(slept.is_err(), Ordering::SeqCst);
        slept.err().filter(|_| !sandbox.run().is_superseded())
    }

    /// Returns the name of its new host.
    async fn send_away(self: &Arc<Self>, sandbox: &Arc<Sandbox>, wake: bool) -> Result<String> {
        self.upload_all(sandbox, self.member_for("a move")?.catalog.lease).await?;
        if sandbox.spec.berth.is_some() {
            return Err(Error::Refused(
                "it goes to the host on which its container next starts".into(),
            ));
        }
        let heir = self.find_heir(sandbox, None).await?;
        match self.hand_over(sandbox, &heir, wake).await {
            Err(error) if !sandbox.tenancy.has_left() => Err(error),
            // Its next call reports a failure to wake.
            _ => Ok(heir.name.to_string()),
        }
    }

    /// When the first command started that a crash would undo.
    async fn unsaved_since(&self, sandbox: &Sandbox) -> Result<Option<u64>> {
        let (run, key) = (sandbox.run(), &sandbox.key);
        let head = run.board.borrow().head;
        let mut after = self.manifest(key, head).await?.journal_position;
        while let page = self.catalog.journal(key, after).await?
            && let Some(last) = page.last()
        {
            let first = page.iter().find(|record| match &record.entry {
                Entry::CommandStarted { action: Action::Download { .. }, .. } => false,
                Entry::CommandStarted { .. } => record.epoch == run.lease.epoch,
                _ => false,
            });
            match first {
                Some(first) => return Ok(Some(first.unix_ms)),
                None => after = last.position,
            }
        }
        Ok(None)
    }
}
