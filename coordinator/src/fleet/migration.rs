//! Gives a sandbox to another host. That fetches what it can while the sandbox still runs; the sandbox then
//! falls asleep here and wakes there. Until the other has claimed it, a failure leaves it here.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use turnpoint_engine::berth_of;
use turnpoint_model::{Host, Name, heirs};
use turnpoint_proto::{
    Mover,
    v1::{self, ReceiveStep},
};

use super::{Member, peers::refusal_of};
use crate::{Coordinator, Error, Result, access::Access, sandbox::Sandbox, to_the_end};

const HOSTS_TO_TRY: usize = 3;

impl Member {
    /// One that holds its lease.
    pub async fn named(&self, name: &Name) -> Result<Host> {
        let found = self
            .catalog
            .hosts()
            .await?
            .into_iter()
            .map(|it| it.0)
            .find(|it| it.name == *name && it.is_live());
        found.ok_or_else(|| {
            Error::NotFound(format!(
                "no host called {name} holds a lease; `turnpoint hosts` lists them"
            ))
        })
    }

    pub async fn offer(
        &self,
        to: &Host,
        access: &Access,
        name: &Name,
        step: ReceiveStep,
        wake: bool,
    ) -> Result<v1::Sandbox> {
        let request = v1::ReceiveRequest { sandbox: name.to_string(), step: step.into(), wake };
        let answer = Mover::new(self.link(to, access)?).receive(request).await;
        answer.map(|it| it.into_inner()).map_err(|status| refusal_of(to, &status))
    }
}

impl Coordinator {
    pub(crate) async fn migrate(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        to: Option<Host>,
    ) -> Result<v1::Sandbox> {
        let this = self.clone();
        to_the_end(async move {
            if berth_of(&sandbox.spec).is_some() {
                return Err(Error::Refused(format!(
                    "{} still has its container; stop that first",
                    sandbox.name
                )));
            }
            sandbox.recovered().await.settled().await;
            let heir = this.find_heir(&sandbox, to).await?;
            let moving = sandbox.tenancy.moving.write().await;
            let was_running = sandbox.recovered().await.running().is_ok();
            if was_running {
                this.sleep_to_leave(&sandbox).await?;
            }
            let moved = this.hand_over(&sandbox, &heir, was_running).await;
            drop(moving);
            if was_running && !sandbox.tenancy.has_left() {
                // The next call tries again, and reports a failure.
                let _ = this.visit(&sandbox).await;
            }
            moved
        })
        .await
    }

    /// Calls that are under way then follow it.
    pub(crate) async fn sleep_to_leave(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        let run = sandbox.run();
        run.leaving.store(true, Relaxed);
        self.put_to_sleep(sandbox).await.inspect_err(|_| run.leaving.store(false, Relaxed))
    }

    /// Returns once that host has fetched all that is saved so far.
    pub(crate) async fn find_heir(&self, sandbox: &Sandbox, named: Option<Host>) -> Result<Host> {
        let (member, _) = (self.member_for("a move")?, self.remote_for("a move")?);
        refuse_if_crashed(sandbox).await?;
        let (hosts, access) =
            (member.catalog.hosts().await?, Access::operator(sandbox.key.tenant.clone()));
        let others = hosts
            .iter()
            .map(|it| &it.0)
            .filter(|it| it.id != member.catalog.host && !it.url.is_empty());
        let candidates = match &named {
            Some(host) => vec![host],
            None => heirs(sandbox.key.id, &sandbox.spec, Some(&self.engine.traits()), others),
        };
        let mut refusal = Error::Refused(match sandbox.spec.shares.is_empty() {
            true => format!(
                "no other host can take {}; `turnpoint hosts` shows what each has",
                sandbox.name
            ),
            false => {
                format!("{} has mounts, so name a host that has the same files there", sandbox.name)
            }
        });
        for host in candidates.into_iter().take(HOSTS_TO_TRY) {
            self.upload_all(sandbox, member.catalog.lease).await?;
            match member.offer(host, &access, &sandbox.name, ReceiveStep::Unspecified, false).await
            {
                Ok(_) => return Ok(host.clone()),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// For one that is not running. Call while it is marked as moving.
    pub(crate) async fn hand_over(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        heir: &Host,
        wake: bool,
    ) -> Result<v1::Sandbox> {
        let (member, key) = (self.member_for("a move")?, &sandbox.key);
        refuse_if_crashed(sandbox).await?;
        self.upload_all(sandbox, member.catalog.lease).await?;
        let received = member
            .offer(
                heir,
                &Access::operator(key.tenant.clone()),
                &sandbox.name,
                ReceiveStep::Gift,
                wake,
            )
            .await;
        // An answer may be lost. If the other claims it later still, the keeper finds out.
        let is_held = async || {
            member.catalog.held(key.id).await.map(|it| it.is_some_and(|it| it.key == *key))
        };
        if received.is_ok() || is_held().await.is_ok_and(|it| !it) {
            self.let_go(sandbox);
        }
        received
    }
}

/// Its unsaved files are on this host alone. A container's cannot wait, since it is restored only where that starts.
pub async fn refuse_if_crashed(sandbox: &Sandbox) -> Result<()> {
    let run = sandbox.recovered().await;
    if run.running().is_ok()
        || run.is_asleep()
        || run.is_superseded()
        || sandbox.spec.berth.is_some()
    {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{} has crashed; restore it first, which keeps its unsaved files",
        sandbox.name
    )))
}
