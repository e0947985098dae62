//! How sandboxes begin, crash, come back and go.

mod create;
mod damage;
mod exports;
mod recover;
mod remove;
mod restore;
mod rewound;
mod shelf;
mod startup;
mod verify;

use std::sync::{Arc, atomic::Ordering};

pub use damage::Health;
pub use restore::Restored;
pub use rewound::{Loss, LostCommand, MAX_LISTED};
pub use shelf::{Hold, Shelf};
use turnpoint_catalog::{Key, Ticket};
use turnpoint_engine::Instance;
use turnpoint_model::{CommandId, EffectRoute, InstanceId, Manifest, TurnNumber};

use crate::{Coordinator, Error, Result, commands, run::Run, sandbox::Sandbox};

/// The checkpoint that a user asks for.
#[derive(Clone, Copy, PartialEq)]
pub struct Choice {
    /// `None` is the head.
    pub turn: Option<TurnNumber>,
    pub files_only: bool,
}

pub struct Chosen {
    pub manifest: Manifest,
    /// It lacks processes that were there at its cut.
    pub files_only: bool,
    /// `None` if its caller has stated none.
    pub route: Option<EffectRoute>,
}

impl Choice {
    pub const HEAD: Self = Self { turn: None, files_only: false };
}

impl Coordinator {
    pub(crate) async fn manifest(&self, key: &Key, turn: TurnNumber) -> Result<Manifest> {
        match self.catalog.manifest(key, turn).await? {
            Some(manifest) => Ok(manifest),
            None if self.catalog.turn(key, turn).await?.is_some() => Err(Error::collected(turn)),
            None => Err(Error::superseded()),
        }
    }

    pub(crate) async fn checkpoint_of(
        &self,
        sandbox: &Sandbox,
        turn: TurnNumber,
    ) -> Result<Manifest> {
        self.turn_with_checkpoint(sandbox, turn).await?;
        self.manifest(&sandbox.key, turn).await
    }

    /// One that is about to run here.
    async fn choose(self: &Arc<Self>, sandbox: &Sandbox, choice: Choice) -> Result<Chosen> {
        let chosen = self.pick(sandbox, choice).await?;
        self.bring_to_run(sandbox, &chosen.manifest).await.map(|()| chosen)
    }

    pub(crate) async fn bring_to_run(
        self: &Arc<Self>,
        Sandbox { key, spec, .. }: &Sandbox,
        manifest: &Manifest,
    ) -> Result<()> {
        self.check_fit(key, spec, manifest).await?;
        self.bring(key, spec, manifest, None).await
    }

    async fn pick(&self, sandbox: &Sandbox, choice: Choice) -> Result<Chosen> {
        let turn = choice.turn.unwrap_or_else(|| sandbox.run().board.borrow().head);
        let mut manifest = self.checkpoint_of(sandbox, turn).await?;
        if choice.files_only && manifest.state.image.is_some_and(|image| image.unflushed) {
            return Err(Error::Refused(format!(
                "turn {turn} was saved while its guest was silent, so some of its files may be only in its memory; choose another turn"
            )));
        }
        if manifest.rule.is_files_only()
            && !choice.files_only
            && !sandbox.spec.policy.accept_files_only
        {
            return Err(Error::Refused(format!(
                "turn {turn} has only files ({}); accept that with `--files-only`, or choose another turn",
                manifest.rule.reason()
            )));
        }
        let left_out = choice.files_only && manifest.state.leave_out_processes();
        let files_only = left_out || manifest.rule.is_files_only();
        Ok(Chosen { files_only, manifest, route: Some(EffectRoute::Replay) })
    }

    /// Follows a running instance, and the commands that it has already, until they end.
    pub(crate) fn watch(self: &Arc<Self>, sandbox: &Arc<Sandbox>, commands: Vec<CommandId>) {
        let run = sandbox.run();
        let Ok(instance) = run.running() else { return };
        let shim = instance.shim().clone();
        if !commands.is_empty() {
            tokio::spawn(self.clone().tend_agents(sandbox.clone(), run.clone()));
        }
        self.oversee(sandbox, &run);
        self.let_out(sandbox, &run);
        for command in commands {
            tokio::spawn(self.clone().record_result(run.clone(), shim.clone(), command));
        }
        tokio::spawn(self.clone().sleep_when_idle(sandbox.clone(), run.clone()));
        let (this, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = run.stopped() => return,
                () = shim.ended() => {}
            }
            if !run.killed.load(Ordering::Relaxed) && run.running().is_ok() {
                tracing::warn!(sandbox = %sandbox.name, "a sandbox crashed");
            }
            if let Err(error) = this.end_instance(&sandbox, &run, None).await {
                tracing::warn!(sandbox = %sandbox.name, %error, "a crash is not on record");
                this.crashed(&sandbox, &run);
            }
        });
    }

    /// Ends whatever is left of an instance's processes, and records the crash.
    async fn end_instance(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: &Arc<Run>,
        ticket: Option<&Ticket>,
    ) -> Result<()> {
        let instance = run.instance;
        self.engine(move |engine| engine.runtimes.kill(instance)).await?;
        let killed = run.killed.load(Ordering::Relaxed);
        let recorded = self.catalog.mark_crashed(&run.lease.key, instance, killed, ticket).await;
        self.crashed(sandbox, run);
        Ok(recorded?)
    }

    pub(crate) async fn discard(self: &Arc<Self>, instance: InstanceId) {
        if let Err(error) = self.engine(move |engine| engine.runtimes.discard(instance)).await {
            tracing::warn!(%instance, %error, "an unused instance stays until the daemon next starts");
        }
    }
}

/// The commands that a new instance has from its checkpoint, and that had not ended at the cut.
async fn resumed(instance: &dyn Instance, manifest: &Manifest) -> Result<Vec<CommandId>> {
    if manifest.state.jobs.is_empty() {
        return Ok(Vec::new());
    }
    let jobs = commands::jobs(instance.shim()).await?;
    Ok(jobs
        .iter()
        .filter(|job| job.exit.is_none() && !job.transfer)
        .map(|job| CommandId(job.command))
        .collect())
}
