//! Pins checkpoints, and removes those that are surplus. The catalog forgets one first, so a daemon
//! that dies part-way leaves only parts that nothing names.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use turnpoint_catalog::{Pin, Turn, unix_ms};
use turnpoint_model::{Name, Retention, TurnNumber};

use crate::{Coordinator, Error, Result, sandbox::Sandbox, standbys::Reason, to_the_end};

/// The least and the most time between two collections of a sandbox.
const PERIODS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// For a moment with no checkpoint queued. After that, the next turn waits.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_millis(50);

pub struct Collection {
    pub removed: Vec<TurnNumber>,
    pub kept: usize,
}

impl Coordinator {
    pub(crate) async fn labelled(&self, sandbox: &Sandbox, label: &Name) -> Result<TurnNumber> {
        self.catalog.labelled(&sandbox.key, label).await?.ok_or_else(|| {
            Error::NotFound(format!(
                "{} has no turn labelled {label}; `turnpoint log --all` lists them",
                sandbox.name
            ))
        })
    }

    /// With no turn, it is the head. With no pin, any is taken off.
    pub(crate) async fn pin(
        &self,
        sandbox: &Sandbox,
        turn: Option<TurnNumber>,
        pin: Option<Pin>,
    ) -> Result<Turn> {
        let _lifecycle = sandbox.lock().await?;
        let run = sandbox.run();
        run.settled().await;
        let turn = turn.unwrap_or_else(|| run.board.borrow().head);
        let had = self.turn_with_checkpoint(sandbox, turn).await?.pin;
        if let Some(Pin { label: Some(label) }) = &pin
            && let Some(holder) = self.catalog.labelled(&sandbox.key, label).await?
            && holder != turn
        {
            return Err(Error::Exists(format!(
                "turn {holder} has the label {label}; `turnpoint unpin` takes it off"
            )));
        }
        let pin = pin.map(|pin| Pin { label: pin.label.or(had.and_then(|had| had.label)) });
        let is_pinned = pin.is_some();
        self.catalog.pin(&sandbox.key, turn, pin).await?;
        if is_pinned
            && !run.is_asleep()
            && let Ok(manifest) = self.manifest(&sandbox.key, turn).await
        {
            self.standbys.wish(Reason::Chosen, sandbox.new_plan(), &manifest.state);
        }
        sandbox.untidy.notify_one();
        self.turn(sandbox, turn).await
    }

    pub(crate) async fn surplus(&self, sandbox: &Sandbox, rules: Retention) -> Result<Collection> {
        let mut kept = self.catalog.kept(&sandbox.key).await?;
        if !sandbox.spec.authority.required.is_empty() {
            let source = self.search(sandbox, 0, false).await?.source.map(|it| it.turn);
            kept.iter_mut().for_each(|it| it.is_needed |= Some(it.turn) == source);
        }
        let unsent = self.needed_for_uploads(sandbox).await?;
        kept.iter_mut().for_each(|it| it.is_needed |= unsent.contains(&it.turn));
        let removed = rules.surplus(&kept, unix_ms());
        Ok(Collection { kept: kept.len() - removed.len(), removed })
    }

    /// The sandbox runs on meanwhile.
    pub(crate) async fn collect(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        rules: Retention,
    ) -> Result<Collection> {
        let this = self.clone();
        to_the_end(async move {
            let locks = loop {
                let run = sandbox.run();
                let _ =
                    timeout(PATIENCE, run.wait_for(|board| board.last_queued().is_none())).await;
                let lifecycle = sandbox.lock().await?;
                sandbox.run().settled().await;
                // A long check must not hold up the agent by way of this lock.
                match sandbox.lending.try_write() {
                    Ok(lending) => break (lifecycle, lending),
                    Err(_) => drop(lifecycle),
                }
                sleep(RETRY_PERIOD).await;
            };
            let (collection, run) = (this.surplus(&sandbox, rules).await?, sandbox.run());
            let parts = match &collection.removed[..] {
                [] => Default::default(),
                turns => this.making_room(|| this.catalog.collect(&run.lease, turns)).await?,
            };
            this.sweep_blobs(&sandbox).await;
            drop(locks);
            this.release(parts).await;
            if sandbox.spec.limits.disk_bytes.is_some() {
                this.engine(|engine| Ok(engine.store.files.start_reclaiming()?)).await?;
            }
            this.keep_reserve().await;
            Ok(collection)
        })
        .await
    }

    /// Removes the records that nothing names. Call with both of the sandbox's locks, and no
    /// checkpoint queued.
    pub(crate) async fn sweep_blobs(self: &Arc<Self>, sandbox: &Sandbox) {
        let (key, id) = (&sandbox.key, sandbox.key.id);
        let swept = async {
            let mut named = BTreeSet::from_iter(sandbox.run().board.borrow().unsaved_states());
            named.extend(self.catalog.sleep(key).await?.iter().flat_map(|it| it.manifest.blobs()));
            for kept in self.catalog.kept(key).await? {
                named.extend(self.manifest(key, kept.turn).await?.blobs());
            }
            self.engine(move |engine| engine.store.blobs(id).keep_only(&named)).await
        };
        if let Err(error) = swept.await {
            tracing::warn!(sandbox = %sandbox.name, %error, "unused records stay for now");
        }
    }

    /// Applies a sandbox's own rules for as long as it lasts.
    pub(crate) fn keep_tidy(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if !sandbox.spec.retention.keeps_all() {
            tokio::spawn(tidy(Arc::downgrade(self), Arc::downgrade(sandbox)));
        }
    }
}

async fn tidy(coordinator: Weak<Coordinator>, sandbox: Weak<Sandbox>) {
    while let (Some(this), Some(sandbox)) = (coordinator.upgrade(), sandbox.upgrade()) {
        if sandbox.tenancy.has_left() {
            return;
        }
        let (rules, untidy) = (sandbox.spec.retention, sandbox.untidy.clone());
        if this.surplus(&sandbox, rules).await.is_ok_and(|it| !it.removed.is_empty())
            && let Err(error) = this.collect(sandbox.clone(), rules).await
            && !sandbox.run().is_superseded()
        {
            tracing::warn!(sandbox = %sandbox.name, %error, "surplus checkpoints stay for now");
        }
        drop((this, sandbox));
        sleep(PERIODS.0).await;
        let period = rules.max_age_ms.map_or(PERIODS.1, Duration::from_millis).min(PERIODS.1);
        let _ = timeout(period, untidy.notified()).await;
    }
}
