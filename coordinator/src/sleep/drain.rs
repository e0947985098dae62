//! Puts every sandbox to sleep before a shutdown, which may come before that is done.

use std::{
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering},
};

use tokio::sync::Semaphore;
use turnpoint_model::{Action, Entry, Tenant};

use crate::{Coordinator, Error, Result, registry::Slot, sandbox::Sandbox, to_the_end};

impl Coordinator {
    pub(crate) fn is_drained(&self) -> bool {
        self.drained.load(Ordering::SeqCst)
    }

    pub(crate) fn refuse_if_drained(&self) -> Result<()> {
        if self.is_drained() { Err(Error::Drained) } else { Ok(()) }
    }

    pub(crate) fn cancel_drain(&self) {
        self.drained.store(false, Ordering::SeqCst);
    }

    /// A sandbox that is being made has no unsaved work, and no call can give it any.
    pub(crate) async fn drain(self: &Arc<Self>) -> Result<Vec<(String, Option<Error>)>> {
        self.drained.store(true, Ordering::SeqCst);
        self.standbys.clear();
        let this = self.clone();
        to_the_end(async move {
            let mut queue = Vec::new();
            for slot in this.registry.list().into_values() {
                if let Slot::Ready(sandbox) = slot {
                    sandbox.is_undrained.store(false, Ordering::SeqCst);
                    let since = this.unsaved_since(&sandbox).await.unwrap_or(Some(0));
                    queue.push((since.unwrap_or(u64::MAX), sandbox));
                }
            }
            queue.sort_by_key(|(since, _)| *since);

            // The workers would take the shortest first, so they are given only a few at a time.
            let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            let (room, mut begun) = (Arc::new(Semaphore::new(cores)), Vec::new());
            for (_, sandbox) in queue {
                let (this, room) = (this.clone(), room.clone().acquire_owned().await);
                begun.push(tokio::spawn(async move {
                    let _room = room;
                    let name = match &sandbox.key.tenant {
                        tenant if *tenant == Tenant::default() => sandbox.name.to_string(),
                        Tenant(tenant) => format!("{tenant}/{}", sandbox.name),
                    };
                    (name, this.drain_one(&sandbox).await)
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
            true => self.put_to_sleep(sandbox).await,
            false => Err(Error::Refused("the drain was cancelled".into())),
        };
        sandbox.is_undrained.store(slept.is_err(), Ordering::SeqCst);
        slept.err().filter(|_| !sandbox.run().is_superseded())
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
