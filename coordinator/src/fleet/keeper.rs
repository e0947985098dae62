//! Renews this host's lease, and lets go of the sandboxes that others have taken meanwhile.

use std::sync::{Arc, Weak};

use tokio::time::timeout;
use turnpoint_gateway::boot_clock;

use super::Member;
use crate::{Coordinator, Error, Result, sandbox::Sandbox};

/// This host counts a lease as shorter by one part in this many, in case its clock is slow.
const DRIFT: u32 = 100;

pub async fn keep_lease(coordinator: Weak<Coordinator>) {
    let mut is_failing = false;
    while let Some(this) = coordinator.upgrade()
        && let Some(member) = &this.fleet
    {
        let renewed = this.renew(member).await;
        match &renewed {
            Err(Error::Refused(why)) => {
                return drop(member.lease_end.send_replace(Err(why.clone())));
            }
            Err(error) if !is_failing => tracing::warn!(%error, "the lease was not renewed"),
            Ok(()) if is_failing => tracing::info!("the lease was renewed"),
            _ => {}
        }
        is_failing = renewed.is_err();
        let _ = timeout(member.period(), this.registry.recount.notified()).await;
    }
}

impl Coordinator {
    async fn renew(self: &Arc<Self>, member: &Member) -> Result<()> {
        // The answer is silent on one that comes later.
        let (present, lease) = (self.registry.ready(), member.catalog.lease);
        let (end, url) =
            (boot_clock() + lease - lease / DRIFT, member.url.get().map_or("", String::as_str));
        let renewal = member.catalog.renew(&member.secret, url, self.is_drained()).await?;
        member.lease_end.send_modify(|it| *it = Ok(end));
        for sandbox in present {
            if renewal.held.get(&sandbox.key.id) == Some(&sandbox.key.tenure) {
                sandbox.tenancy.extend(end);
                sandbox.run().outflow.lease_until(sandbox.tenancy.end());
            } else {
                self.let_go(&sandbox);
            }
        }
        if !self.tokens.are_as_of(&renewal.tokens) {
            let this = self.clone();
            tokio::spawn(async move { this.refresh_tokens().await });
        }
        Ok(())
    }

    /// For a sandbox that the catalog no longer has on this host. Nothing of it is saved.
    pub(super) fn let_go(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if !sandbox.tenancy.leave() {
            return;
        }
        let (this, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            let stop = async || {
                let run = sandbox.run();
                let (instance, ()) = (run.instance, run.leave());
                run.outflow.lease_until(sandbox.tenancy.end());
                // The discard tries again, and reports a failure.
                let _ = this.engine(move |engine| engine.runtimes.kill(instance)).await;
            };
            stop().await;
            let _lifecycle = sandbox.lock_as_it_is().await;
            // It was removed.
            if !this.registry.has(&sandbox) {
                return;
            }
            // A restore may have ended meanwhile.
            stop().await;
            sandbox.close_ports().await;
            sandbox.run().settled().await;
            let _lending = sandbox.lending.write().await;
            this.standbys.forget(sandbox.key.id);
            this.discard(sandbox.run().instance).await;
            this.remove_blobs(sandbox.key.id).await;
            this.registry.remove(&sandbox);
            tracing::info!(sandbox = %sandbox.name, "a sandbox has gone to another host");
            // Otherwise the next sandbox to leave takes them along.
            if let Some(member) = &this.fleet
                && let Ok(parts) = member.catalog.take_leftovers().await
            {
                this.release(parts).await;
            }
        });
    }
}
