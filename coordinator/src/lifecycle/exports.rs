//! A checkpoint on its way to a file, and a new sandbox from one.

use std::{net::Ipv4Addr, sync::Arc, time::Instant};

use turnpoint_engine::{Export, Import, berthed};
use turnpoint_model::{AgentId, Entry, Name, Rule, Spec};

use super::{
    Choice, Hold, Restored,
    create::{Seed, as_a_first, first_plan},
};
use crate::{
    Coordinator, Error, Result,
    access::Access,
    network,
    requests::Claim,
    sandbox::{Sandbox, is_an_id_base},
    standbys::Start,
    to_the_end,
};

impl Coordinator {
    /// Its parts stay for as long as the hold does, so a slow reader holds up nothing else.
    pub(crate) async fn prepare_export(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        choice: Choice,
    ) -> Result<(Export, Hold)> {
        sandbox.run().settled().await;
        let _lending = sandbox.lending.read().await;
        let manifest = self.pick(sandbox, choice).await?.manifest;
        let hold = self.hold(manifest.state.parts()).await;
        self.bring(&sandbox.key, &sandbox.spec, &manifest, None).await?;
        let saved_on =
            self.saved_on(&sandbox.key, &manifest).await?.unwrap_or_else(|| self.engine.traits());
        Ok((
            Export {
                sandbox: sandbox.name.clone(),
                spec: berthed(sandbox.spec.clone()),
                manifest,
                saved_on,
            },
            hold,
        ))
    }

    pub(crate) async fn import(
        self: &Arc<Self>,
        access: Access,
        name: Name,
        file: Import,
        (files_only, is_connected): (bool, bool),
        agent: AgentId,
    ) -> Result<Restored> {
        let (this, start) = (self.clone(), Instant::now());
        let Export { sandbox: from, spec, manifest, saved_on } = file.export().clone();
        let has_processes = manifest.state.image.is_some() && !files_only;
        if files_only && manifest.state.image.is_some_and(|it| it.unflushed) {
            return Err(Error::Refused(
                "some of its files may be only in its guest's memory, so it needs its processes"
                    .into(),
            ));
        }
        if let Some(why) =
            self.engine.traits().objection(spec.runtime, has_processes.then_some(&saved_on))
        {
            return Err(Error::Refused(format!("it cannot run on this host: {why}")));
        }
        let mut spec = self.settle_in(spec, has_processes, is_connected)?;
        self.refuse_if_drained()?;
        to_the_end(async move {
            let reservation = this.reserve(&access, &name, &spec, Arc::default()).await?;
            let listeners = network::bind_anew(&mut spec).await?;
            let plan = first_plan(&access.tenant, spec);
            let id = plan.sandbox;
            let read = this.engine(move |engine| engine.store.import(id, file, files_only)).await;
            if read.is_err() {
                this.remove_blobs(id).await;
            }
            let files_only =
                manifest.rule.is_files_only() || manifest.state.image.is_some() && files_only;
            let entry = Entry::Imported { from, turn: manifest.turn, files_only };
            let manifest = as_a_first(read?, Rule::Imported);
            let first = Start { plan, standby: None };
            let seed = Seed {
                first,
                listeners,
                manifest: manifest.clone(),
                lender: None,
                entry,
                legacy: Vec::new(),
                start,
            };
            let sandbox = match this.bear(&name, seed, &Claim::default()).await {
                Ok(sandbox) => sandbox,
                Err(error) => {
                    this.release(manifest.state.parts()).await;
                    return Err(error);
                }
            };
            reservation.fill(sandbox.clone());
            let agent_state = this.agent_state(&sandbox, &manifest, &agent).await?;
            Ok(Restored::afresh(sandbox, agent_state, files_only))
        })
        .await
    }

    /// Leaves out what tied it to its old host, and unless it is to be connected, all that reaches past it.
    fn settle_in(&self, spec: Spec, has_processes: bool, is_connected: bool) -> Result<Spec> {
        let mut spec = Spec {
            berth: None,
            lifetime_ms: None,
            made_by: None,
            base: None,
            standby_host: None,
            ..spec
        };
        spec.policy.wait_for_remote &= self.remote.is_some();
        if !is_an_id_base(spec.id_base) {
            return Err(Error::Invalid(
                "the file is damaged: its user ids are not a sandbox's".into(),
            ));
        }
        if is_connected {
            for share in &mut spec.shares {
                let is_a_name = |it: &str| !matches!(it, "" | "." | "..");
                if !share.path.strip_prefix('/').is_some_and(|it| it.split('/').all(is_a_name)) {
                    return Err(Error::Invalid(
                        "the file is damaged: a mount is outside its tree".into(),
                    ));
                }
                share.host = self
                    .engine
                    .shareable(&share.host)
                    .map_err(|it| Error::Refused(it.to_string()))?;
            }
            return Ok(spec);
        }
        if let Some(share) = spec.shares.first().filter(|_| has_processes) {
            return Err(Error::Refused(format!(
                "its processes need this host's {} mounted; allow that with `--connected`, or use `--files-only`",
                turnpoint_model::excerpt(share.host.as_bytes(), 300)
            )));
        }
        spec.shares.clear();
        if let Some(network) = &mut spec.network {
            network.outbound = false;
            network.ports.iter_mut().for_each(|port| port.host = (Ipv4Addr::LOCALHOST, 0).into());
        }
        Ok(spec)
    }
}
