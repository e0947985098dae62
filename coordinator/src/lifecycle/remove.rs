//! Ends an instance, or a whole sandbox.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use turnpoint_catalog::{Placed, Scope, unix_ms};
use turnpoint_model::{Name, SandboxId};

use crate::{
    Coordinator, Result,
    access::Access,
    registry::Slot,
    requests::{Claim, Stamp},
    sandbox::Sandbox,
    to_the_end,
};

/// The wall clock is read each time, since it may jump, and goes on while the host sleeps.
const EXPIRY_PERIOD: Duration = Duration::from_millis(500);

pub(super) async fn remove_expired(coordinator: Weak<Coordinator>) {
    while let Some(this) = coordinator.upgrade() {
        for ((_, name), slot) in this.registry.list() {
            if let Slot::Ready(sandbox) = slot
                && sandbox.expires_unix_ms().is_some_and(|time| time <= unix_ms())
            {
                match this.remove_this(sandbox, Claim::default()).await {
                    Ok(()) => tracing::info!(sandbox = %name, "it had expired"),
                    Err(error) => {
                        tracing::warn!(sandbox = %name, %error, "an expired sandbox stays for now")
                    }
                }
            }
        }
        drop(this);
        tokio::time::sleep(EXPIRY_PERIOD).await;
    }
}

impl Coordinator {
    /// Like a crash, it waits for no checkpoint.
    pub(crate) async fn kill(self: &Arc<Self>, sandbox: &Arc<Sandbox>, stamp: Stamp) -> Result<()> {
        let (this, sandbox, run) = (self.clone(), sandbox.clone(), sandbox.run());
        // A repeat may come after the recovery, in a new epoch.
        let claim = self.claim(&sandbox.key.tenant, Scope::Sandbox(sandbox.key.id), stamp).await?;
        if claim.earlier.is_some() {
            return Ok(());
        }
        run.killed.store(true, Ordering::Relaxed);
        to_the_end(async move { this.end_instance(&sandbox, &run, claim.ticket()).await }).await
    }

    /// `stranded` is given if it is on a host whose lease has lapsed.
    pub(crate) async fn remove(
        self: &Arc<Self>,
        access: &Access,
        name: Name,
        stranded: Option<Placed>,
        stamp: Stamp,
    ) -> Result<()> {
        let claim = self.claim(&access.tenant, Scope::Name(name.clone()), stamp).await?;
        if claim.earlier.is_some() {
            return Ok(());
        }
        let may_remove = |spec| {
            access.only_if(
                !access.is_an_agents() || access.has_made(spec),
                "remove any but its own forks",
            )
        };
        if let Some((member, placed)) = self.fleet.as_ref().zip(stranded.as_ref()) {
            may_remove(&placed.record.spec)?;
            return Ok(member.catalog.remove_orphan(placed, claim.ticket()).await?);
        }
        let sandbox = self.registry.find(access, name.as_str())?;
        may_remove(&sandbox.spec)?;
        self.remove_this(sandbox, claim).await
    }

    async fn remove_this(self: &Arc<Self>, sandbox: Arc<Sandbox>, claim: Claim) -> Result<()> {
        let (this, name) = (self.clone(), sandbox.name.clone());
        to_the_end(async move {
            let _lifecycle = sandbox.lock().await?;
            let run = sandbox.run();
            let instance = run.instance;
            run.killed.store(true, Ordering::Relaxed);
            this.engine(move |engine| engine.runtimes.kill(instance)).await?;
            run.settled().await;

            let _lending = sandbox.lending.write().await;
            let forget = || this.catalog.remove_sandbox(&sandbox.key, claim.ticket());
            let parts = this.making_room(forget).await?;
            run.supersede();
            this.standbys.forget(sandbox.key.id);
            sandbox.close_ports().await;
            this.registry.remove(&sandbox);
            this.discard(instance).await;
            this.release(parts).await;
            this.remove_blobs(sandbox.key.id).await;
            this.keep_reserve().await;
            tracing::info!(sandbox = %name, "a sandbox was removed");
            Ok(())
        })
        .await
    }

    /// For a change to the catalog that frees space, and so must work on a full disk.
    pub(crate) async fn making_room<T, Change: Future<Output = turnpoint_catalog::Result<T>>>(
        self: &Arc<Self>,
        change: impl Fn() -> Change,
    ) -> Result<T> {
        match change().await {
            Err(turnpoint_catalog::Error::NoSpace) => {}
            other => return Ok(other?),
        }
        self.engine(|engine| engine.store.state.spend_reserve()).await?;
        Ok(change().await?)
    }

    pub(crate) async fn keep_reserve(self: &Arc<Self>) {
        let this = self.clone();
        let _ = tokio::task::spawn_blocking(move || this.engine.store.state.keep_reserve()).await;
    }

    pub(crate) async fn remove_blobs(self: &Arc<Self>, sandbox: SandboxId) {
        if let Err(error) =
            self.engine(move |engine| engine.store.blobs(sandbox).remove_all()).await
        {
            tracing::warn!(%sandbox, %error, "unused records stay until the daemon next starts");
        }
    }
}
