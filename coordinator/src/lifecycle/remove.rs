//! Ends an instance, or a whole sandbox.

use std::sync::{Arc, atomic::Ordering};

use turnpoint_catalog::Scope;
use turnpoint_model::{Name, SandboxId};

use crate::{Coordinator, Result, requests::Stamp, sandbox::Sandbox, to_the_end};

impl Coordinator {
    /// Like a crash, it waits for no checkpoint.
    pub(crate) async fn kill(self: &Arc<Self>, sandbox: &Arc<Sandbox>, stamp: Stamp) -> Result<()> {
        let (this, sandbox, run) = (self.clone(), sandbox.clone(), sandbox.run());
        let claim = self.claim(run.scope(), stamp).await?;
        if claim.earlier.is_some() {
            return Ok(());
        }
        run.killed.store(true, Ordering::Relaxed);
        to_the_end(async move { this.end_instance(&sandbox, &run, claim.ticket()).await }).await
    }

    pub(crate) async fn remove(self: &Arc<Self>, name: Name, stamp: Stamp) -> Result<()> {
        let (this, claim) = (self.clone(), self.claim(Scope::Name(name.clone()), stamp).await?);
        if claim.earlier.is_some() {
            return Ok(());
        }
        let sandbox = self.registry.find(name.as_str())?;
        to_the_end(async move {
            let _lifecycle = sandbox.lock().await?;
            let run = sandbox.run();
            let instance = run.instance;
            run.killed.store(true, Ordering::Relaxed);
            this.engine(move |engine| engine.runtime.kill(instance)).await?;
            run.settled().await;

            let _borrowing = this.borrowing.write().await;
            let forget = || this.catalog.remove_sandbox(&sandbox.key, claim.ticket());
            let parts = match forget().await {
                Err(turnpoint_catalog::Error::NoSpace) => {
                    this.engine(|engine| engine.store.state.spend_reserve()).await?;
                    forget().await?
                }
                other => other?,
            };
            run.supersede();
            this.registry.remove(&name);
            this.discard(instance).await;
            this.release(parts).await;
            this.remove_blobs(sandbox.key.id).await;
            this.keep_reserve().await;
            tracing::info!(sandbox = %name, "a sandbox was removed");
            Ok(())
        })
        .await
    }

    pub(super) async fn keep_reserve(self: &Arc<Self>) {
        let this = self.clone();
        let _ = tokio::task::spawn_blocking(move || this.engine.store.state.keep_reserve()).await;
    }

    pub(super) async fn remove_blobs(self: &Arc<Self>, sandbox: SandboxId) {
        if let Err(error) =
            self.engine(move |engine| engine.store.blobs(sandbox).remove_all()).await
        {
            tracing::warn!(%sandbox, %error, "unused records stay until the daemon next starts");
        }
    }
}
