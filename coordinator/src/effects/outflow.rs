//! Copies the gateway's log to the journal, and lets only a sandbox's present instance send.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use tokio::sync::Mutex;
use turnpoint_catalog::Beside;
use turnpoint_gateway::{Logbook, Note};
use turnpoint_model::{EffectId, Entry, JournalPosition};

use crate::{Coordinator, Error, Result, run::Run, sandbox::Sandbox};

const PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Outflow {
    book: OnceLock<Logbook>,
    /// How much of it is in the journal, once that is known.
    offset: Mutex<Option<u64>>,
    on_the_way: std::sync::Mutex<BTreeSet<EffectId>>,
}

/// Nothing that may change the world leaves the instance until this is dropped; nor after, if it has stopped.
pub struct Shut<'a>(&'a Run);

impl Outflow {
    /// After a failure the traffic is held up from the last lease's end.
    pub fn lease_until(&self, end: Duration) {
        let _ = self.book.get().map(|it| it.lease_until(end));
    }

    /// Guarded effects whose clients are still there to read the response.
    pub(super) fn on_the_way(&self) -> MutexGuard<'_, BTreeSet<EffectId>> {
        self.on_the_way.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Shut<'_> {
    fn drop(&mut self) {
        if let (Some(book), Ok(_)) = (self.0.outflow.book.get(), self.0.running()) {
            let _ = book.begin_era();
        }
    }
}

impl Coordinator {
    /// For as long as the instance runs.
    pub(crate) fn let_out(self: &Arc<Self>, sandbox: &Arc<Sandbox>, run: &Arc<Run>) {
        let complain = {
            let name = sandbox.name.clone();
            move |error| tracing::warn!(sandbox = %name, %error, "its traffic is held up")
        };
        let _ = self
            .logbook(sandbox, run)
            .and_then(|it| {
                it.map_or(Ok(()), |it| it.lease_until(sandbox.tenancy.end()).and(it.begin_era()))
            })
            .map_err(&complain);
        let Some(network) = sandbox.spec.network.as_ref().filter(|it| it.outbound) else { return };
        if !network.guard.is_empty() {
            let guarding = self.clone().guard(sandbox.clone(), run.clone());
            tokio::spawn(async move { guarding.await.map_err(complain) });
        }
        let (this, sandbox, run) = (self.clone(), sandbox.clone(), run.clone());
        tokio::spawn(async move {
            while run.running().is_ok() {
                let _ = tokio::time::timeout(PERIOD, run.stopped()).await;
                // The next cut or restore reports a failure.
                let _ = this.collect_notes(&sandbox, &run).await;
            }
        });
    }

    /// Call just before a cut. All that the sandbox sends after that is later in the journal.
    pub(crate) async fn position_of_cut(
        &self,
        sandbox: &Sandbox,
        run: &Run,
    ) -> Result<JournalPosition> {
        self.collect_notes(sandbox, run).await?;
        let position = self.catalog.journal_end(&sandbox.key).await?;
        run.outflow.book.get().map_or(Ok(()), Logbook::begin_era).map_err(unreadable)?;
        Ok(position)
    }

    /// For an instance that is about to be replaced. All that it has sent is then in the journal.
    pub(crate) async fn shut<'a>(&self, sandbox: &Sandbox, run: &'a Run) -> Result<Shut<'a>> {
        let shut = Shut(run);
        self.logbook(sandbox, run)
            .and_then(|it| it.map_or(Ok(()), Logbook::shut))
            .map_err(unreadable)?;
        self.collect_notes(sandbox, run).await.map(|()| shut)
    }

    pub(crate) async fn collect_notes(&self, sandbox: &Sandbox, run: &Run) -> Result<()> {
        let mut known = run.outflow.offset.lock().await;
        while let Some(book) = self.logbook(sandbox, run).map_err(unreadable)? {
            let offset = match *known {
                Some(offset) => offset,
                None => *known.insert(self.catalog.logged(&sandbox.key, run.instance).await?),
            };
            let (notes, end) = book.read(offset).map_err(unreadable)?;
            if end == offset {
                break;
            }
            let entries = notes.into_iter().map(|note| match note {
                Note::Sent { unix_ms, traffic } => Entry::Sent { unix_ms, traffic },
                Note::Delivered(effect) => Entry::EffectDelivered { effect },
            });
            let beside = Beside {
                epoch: Some(run.lease.epoch),
                result: None,
                logged: Some((run.instance, end)),
            };
            self.record_with(sandbox, beside, |_| Ok(entries.collect())).await?;
            *known = Some(end);
            book.forget(end);
        }
        Ok(())
    }

    /// `None` if it has no way out, or all that matters of its log has been read.
    fn logbook<'a>(&self, sandbox: &Sandbox, run: &'a Run) -> io::Result<Option<&'a Logbook>> {
        let is_outbound = sandbox.spec.network.as_ref().is_some_and(|it| it.outbound);
        if !is_outbound || run.is_asleep() || run.is_superseded() {
            return Ok(None);
        }
        if run.outflow.book.get().is_none() {
            match Logbook::open(&self.engine.store.state.instance(run.instance)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => drop(run.outflow.book.set(opened?)),
            }
        }
        Ok(run.outflow.book.get())
    }
}

fn unreadable(cause: io::Error) -> Error {
    turnpoint_engine::Error::Io { action: "use the gateway's log".into(), cause }.into()
}
