//! A sleeping sandbox has no instance, only a checkpoint of how it stood. That is no turn, and serves
//! only to wake it: the head stays, and so does all that its agents know.

mod drain;
mod idle;
mod visits;

use std::{
    future::ready,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use turnpoint_engine::{Checked, random};
use turnpoint_model::InstanceId;
pub use visits::{Visit, Visits};

use crate::{
    Coordinator, Error, Result, effects::lull, sandbox::Sandbox, to_the_end, turns::child_of,
};

/// Each sleep may leave a few small records, and finding them takes a read of every manifest.
const SLEEPS_FOR_A_SWEEP: u32 = 64;

impl Coordinator {
    /// Wakes the sandbox if it has to, and keeps it awake.
    pub(crate) async fn visit(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<Visit> {
        sandbox.tenancy.settled().await?;
        let visit = sandbox.visits.begin().await;
        sandbox.minutes.refuse_if_escalated()?;
        if !sandbox.is_undrained.load(Ordering::SeqCst) {
            self.refuse_if_drained()?;
        }
        if sandbox.run().is_asleep() {
            to_the_end(self.clone().wake(sandbox.clone())).await?;
        }
        Ok(visit)
    }

    pub(crate) async fn sleep(self: &Arc<Self>, sandbox: Arc<Sandbox>) -> Result<()> {
        let this = self.clone();
        sandbox.recovered().await.settled().await;
        let alone = sandbox.visits.exclude_soon().await.ok_or_else(|| {
            Error::Refused(format!("{} is in use: a call to it is under way", sandbox.name))
        })?;
        to_the_end(async move {
            let _alone = alone;
            this.put_to_sleep(&sandbox).await
        })
        .await
    }

    /// After a failure the sandbox runs on.
    pub(crate) async fn put_to_sleep(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        let _lifecycle = sandbox.lock().await?;
        let (run, start) = (sandbox.run(), Instant::now());
        if run.is_asleep() {
            return Ok(());
        }
        run.settled().await;
        let _lull = lull(sandbox, &run).await;
        let job = sandbox.habits.job(Duration::MAX);
        let worker = self.engine.workers.acquire(job, ready(())).await;
        let _order = run.order.write().await;
        let (instance, head) = (run.running()?, run.board.borrow().head);
        let parent = self.manifest(&sandbox.key, head).await?;
        let (state, position) = (parent.state.clone(), self.position_of_cut(sandbox, &run).await?);
        let cut = self.engine(move |engine| {
            let _ = engine.store.files.keep_headroom();
            let (unstored, stillness) = instance.last_cut(&state)?;
            Ok((unstored()?, stillness))
        });
        let (cut, stillness) = cut.await?;
        let checkpoint = child_of(&parent, head, cut, position, start);

        // It may share parts that were stored long ago, and they are about to be the only copy.
        let (id, manifest) = (sandbox.key.id, checkpoint.manifest.clone());
        let committed = async {
            self.engine(move |it| it.store.check(id, &manifest, &mut Checked::default())).await?;
            let _shut = self.shut(sandbox, &run).await?;
            match self.catalog.fall_asleep(&run.lease, &checkpoint).await {
                Err(turnpoint_catalog::Error::Stale) => Err(Error::NotRunning),
                other => Ok(other.map(|()| run.fall_asleep())?),
            }
        };
        if let Err(error) = committed.await {
            drop(stillness);
            self.release(checkpoint.manifest.state.parts()).await;
            return Err(error);
        }
        self.standbys.forget(id);
        sandbox.backlog.review();
        drop(worker);
        self.discard(run.instance).await;
        drop(stillness);
        if sandbox.sleeps.fetch_add(1, Ordering::Relaxed).is_multiple_of(SLEEPS_FOR_A_SWEEP)
            && let Ok(_lending) = sandbox.lending.try_write()
        {
            self.sweep_blobs(sandbox).await;
        }
        tracing::info!(sandbox = %sandbox.name, "a sandbox fell asleep");
        Ok(())
    }

    /// After a failure the sandbox sleeps on.
    async fn wake(self: Arc<Self>, sandbox: Arc<Sandbox>) -> Result<()> {
        let _slot = self.recovery_slots.acquire().await;
        let _lifecycle = sandbox.lock().await?;
        if !sandbox.run().is_asleep() {
            return Ok(());
        }
        self.refuse_if_drained().and(sandbox.minutes.refuse_if_escalated())?;
        let id = InstanceId::from(random());
        let Err(error) = self.wake_as(&sandbox, id).await else { return Ok(()) };
        self.discard(id).await;
        Err(match error {
            Error::NoSpace(_) | Error::Moved | Error::Unavailable(_) => error,
            _ => Error::Refused(format!(
                "{} cannot be woken: {error}; `turnpoint restore` goes back to its last turn",
                sandbox.name
            )),
        })
    }

    async fn wake_as(self: &Arc<Self>, sandbox: &Arc<Sandbox>, id: InstanceId) -> Result<()> {
        let (old, plan) = (sandbox.run(), sandbox.plan(id));
        let saved = self.catalog.sleep(&sandbox.key).await?.ok_or_else(Error::superseded)?;
        if self.remote.is_some() {
            let head = old.board.borrow().head;
            self.bring(
                &sandbox.key,
                &sandbox.spec,
                &self.manifest(&sandbox.key, head).await?,
                None,
            )
            .await?;
            self.bring_to_run(sandbox, &saved.manifest).await?;
        }
        let (parts, commands) =
            (saved.manifest.state.parts(), self.catalog.running_commands(&sandbox.key).await?);
        let launched =
            self.engine(move |it| it.runtimes.of(&plan).launch_whole(&plan, &saved.manifest.state));
        let instance = launched.await?;
        self.catalog.wake(&old.lease, id).await?;
        sandbox.wake_into(old.woken(id, instance));
        self.watch(sandbox, commands);
        self.release(parts).await;
        tracing::info!(sandbox = %sandbox.name, "a sandbox woke");
        Ok(())
    }
}
