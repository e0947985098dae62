//! A new sandbox, from an image or a root tree, or from another's checkpoint. A failure leaves nothing of it.

use std::{sync::Arc, time::Instant};

use tokio::net::TcpListener;
use turnpoint_catalog::{Answer, Birth, Checkpoint, Key, Lease, SandboxRecord, Scope, unix_ms};
use turnpoint_engine::{Origin, Plan, Progress, Recipe, Shares, berthed, random};
use turnpoint_model::{
    AgentId, Changes, EffectRoute, Entry, Epoch, JournalPosition, MANIFEST_FORMAT, Manifest, Name,
    Rule, SandboxId, SavedState, Spec, Tenant, Tenure, TurnNumber, Verdict,
};

use super::{Choice, Chosen, Restored, resumed};
use crate::{
    Coordinator, Error, Result,
    access::Access,
    network,
    requests::{Claim, Stamp},
    run::Run,
    sandbox::{Sandbox, plan, random_id_base},
    standbys::{Reason, Start},
    to_the_end,
    turns::Board,
};

const FIRST_TURN: TurnNumber = TurnNumber(0);
const FIRST_EPOCH: Epoch = Epoch(1);

/// What a new sandbox is made from.
pub(super) struct Seed {
    pub first: Start,
    pub listeners: Vec<TcpListener>,
    pub manifest: Manifest,
    /// The sandbox that has the blobs which the manifest names.
    pub lender: Option<SandboxId>,
    pub entry: Entry,
    /// What it inherits of its lender's ledger.
    pub legacy: Vec<Entry>,
    pub start: Instant,
}

impl Coordinator {
    pub(crate) async fn create(
        self: &Arc<Self>,
        access: Access,
        name: Name,
        recipe: Recipe,
        mut spec: Spec,
        stamp: Stamp,
    ) -> Result<Arc<Sandbox>> {
        let (this, claim) =
            (self.clone(), self.claim(&access.tenant, Scope::Name(name.clone()), stamp).await?);
        if let Some(Answer::Sandbox(id)) = claim.earlier {
            return self.made_earlier(&access, &name, id);
        }
        self.refuse_if_drained()?;
        if spec.policy.wait_for_remote || spec.standby_host.is_some() {
            self.remote_for("a standby host, or a gate that waits for uploads,")?;
        }
        to_the_end(async move {
            let (start, progress) = (Instant::now(), Arc::<Progress>::default());
            (spec.hostname, spec.id_base) = (name.to_string(), random_id_base());
            let reservation = this.reserve(&access, &name, &spec, progress.clone()).await?;
            let listeners = network::bind(&mut spec).await?;
            let (Origin::Tree(rootfs) | Origin::Image { reference: rootfs, .. }) = &recipe.origin;
            let entry = Entry::Created { rootfs: rootfs.clone() };
            this.keep_reserve().await;
            let (first, state) = this.first_files(&access.tenant, recipe, spec, progress).await?;
            let manifest = Manifest {
                format: MANIFEST_FORMAT,
                turn: FIRST_TURN,
                parent: None,
                state: state.clone(),
                agents: Default::default(),
                journal_position: JournalPosition(0),
                rule: Rule::Created,
            };
            let seed =
                Seed { first, listeners, manifest, lender: None, entry, legacy: Vec::new(), start };
            let made = this.bear(&name, seed, &claim).await;
            match &made {
                Ok(sandbox) => reservation.fill(sandbox.clone()),
                Err(_) => this.release(state.parts()).await,
            }
            made
        })
        .await
    }

    /// Makes the snapshot of turn 0, and says how to start on it.
    async fn first_files(
        self: &Arc<Self>,
        tenant: &Tenant,
        recipe: Recipe,
        spec: Spec,
        progress: Arc<Progress>,
    ) -> Result<(Start, SavedState)> {
        let (mut plan, this) = (first_plan(tenant, spec), self.clone());
        // What is copied into a standby's tree would count against a quota.
        let is_kept = self.standbys.can_serve(&plan) && plan.spec.limits.disk_bytes.is_none();
        // No later sandbox will have this one's signer.
        let is_kept = is_kept && plan.spec.network.iter().all(|it| it.signer.is_none());
        let made = self.engine(move |engine| {
            let base = engine.import(&plan.tenant, &recipe, &mut plan.spec, &progress)?;
            plan.spec.base = Some(base.digest);
            let (reason, imported) =
                (Reason::Fresh(base.digest), SavedState::of_files(base.snapshot));
            let (mut first, mut state) =
                (this.standbys.start(reason, plan, &imported), imported.clone());
            let (standby, mut made) = (first.standby.map(|_| first.plan.instance), Ok(()));
            // The pool and a sandbox must not share a snapshot, since only the catalog counts users.
            if is_kept || !recipe.is_plain(&first.plan.spec) {
                state.snapshot = random().into();
                let spec = &mut first.plan.spec;
                made = engine.make_root(&recipe, spec, (base, standby), state.snapshot, &progress);
            }
            Ok((made, first, state, reason, imported))
        });
        let (made, first, state, reason, imported) = made.await?;
        if made.is_ok() && is_kept {
            let spec = Spec { id_base: random_id_base(), ..first.plan.spec.clone() };
            self.standbys.wish(reason, first_plan(tenant, spec), &imported);
        } else if state != imported {
            self.release(imported.parts()).await;
        }
        if let Err(error) = made {
            self.discard(first.plan.instance).await;
            self.release(state.parts()).await;
            return Err(error.into());
        }
        Ok((first, state))
    }

    pub(crate) async fn fork(
        self: &Arc<Self>,
        (access, source): (Access, String),
        name: Name,
        choice: Choice,
        (route, deny_effects): (Option<EffectRoute>, bool),
        agent: AgentId,
        stamp: Stamp,
    ) -> Result<Restored> {
        let (this, claim) =
            (self.clone(), self.claim(&access.tenant, Scope::Name(name.clone()), stamp).await?);
        if let Some(Answer::Sandbox(id)) = claim.earlier {
            let sandbox = self.made_earlier(&access, &name, id)?;
            let manifest = self.manifest(&sandbox.key, FIRST_TURN).await?;
            let agent_state = self.agent_state(&sandbox, &manifest, &agent).await?;
            let first =
                self.catalog.journal(&sandbox.key, JournalPosition(0)).await?.into_iter().next();
            let files_only = first.is_some_and(|record| {
                matches!(record.entry, Entry::Forked { files_only: true, .. })
            });
            return Ok(Restored::afresh(sandbox, agent_state, files_only));
        }
        self.refuse_if_drained()?;
        let source = self.registry.find(&access, &source)?;
        source.run().settled().await;
        let lender = source.clone();
        let forked = to_the_end(async move {
            let start = Instant::now();
            let mut spec = Spec { made_by: access.token_id(), ..berthed(source.spec.clone()) };
            // It is in no pod, and so under no pod's network policy.
            if let (Some(_), Some(network)) = (spec.berth.take(), &mut spec.network) {
                network.outbound = false;
            }
            let reservation = this.reserve(&access, &name, &spec, Arc::default()).await?;
            spec.effects_denied |= deny_effects || spec.policy.deny_fork_effects;
            let route = route.or(spec.effects_denied.then_some(EffectRoute::Replay));
            spec.network
                .iter_mut()
                .flat_map(|it| &mut it.ports)
                .for_each(|port| port.host.set_port(0));
            let listeners = network::bind(&mut spec).await?;
            let _lending = source.lending.read().await;
            let chosen = Chosen { route, ..this.choose(&source, choice).await? };
            let legacy = this.route(&source, &chosen, true).await?;
            let Chosen { manifest: from, files_only, .. } = chosen;
            // They stay, though another host may take the source.
            let _held = match this.fleet {
                Some(_) => Some(this.hold(from.state.parts()).await),
                None => None,
            };
            let agent_state = this.agent_state(&source, &from, &agent).await?;
            let entry = Entry::Forked { from: source.name.clone(), turn: from.turn, files_only };
            let manifest = as_a_first(from, Rule::Forked);
            let state = manifest.state.clone();
            let first =
                this.standbys.start(Reason::Chosen, first_plan(&access.tenant, spec), &state);
            let seed = Seed {
                first,
                listeners,
                manifest,
                lender: Some(source.key.id),
                entry,
                legacy,
                start,
            };
            let sandbox = this.bear(&name, seed, &claim).await?;
            if !source.run().is_asleep() {
                this.standbys.wish(Reason::Chosen, source.new_plan(), &state);
            }
            reservation.fill(sandbox.clone());
            Ok(Restored::afresh(sandbox, agent_state, files_only))
        });
        self.or_offer(&lender, choice, forked).await
    }

    fn made_earlier(&self, access: &Access, name: &Name, id: SandboxId) -> Result<Arc<Sandbox>> {
        let sandbox =
            self.registry.find(access, name.as_str()).ok().filter(|sandbox| sandbox.key.id == id);
        sandbox.ok_or_else(|| {
            Error::NotFound(format!("this request made {name}, which has been removed since"))
        })
    }

    pub(super) async fn bear(
        self: &Arc<Self>,
        name: &Name,
        seed: Seed,
        claim: &Claim,
    ) -> Result<Arc<Sandbox>> {
        let Plan { tenant, sandbox: id, instance, spec } = seed.first.plan.clone();
        let mut record = SandboxRecord {
            key: Key { tenant, id, tenure: Tenure(0) },
            name: name.clone(),
            spec,
            created_unix_ms: unix_ms(),
            epoch: FIRST_EPOCH,
            head: FIRST_TURN,
            instance,
            running: true,
            asleep: false,
        };
        match self.start_first_instance(&mut record, seed, claim).await {
            Ok(sandbox) => {
                tracing::info!(sandbox = %name, id = %record.key.id, "a sandbox was made");
                Ok(sandbox)
            }
            Err(error) => {
                self.discard(record.instance).await;
                self.remove_blobs(record.key.id).await;
                Err(error)
            }
        }
    }

    async fn start_first_instance(
        self: &Arc<Self>,
        record: &mut SandboxRecord,
        seed: Seed,
        claim: &Claim,
    ) -> Result<Arc<Sandbox>> {
        let Seed { first, listeners, manifest, lender, entry, legacy, start } = seed;
        let (id, from) = (record.key.id, manifest.clone());
        let lent = self.engine(move |engine| {
            let blobs = engine.store.blobs(id);
            blobs.create()?;
            lender.map_or(Ok(()), |lender| engine.store.blobs(lender).share(from.blobs(), &blobs))
        });
        lent.await?;
        let instance;
        (record.instance, instance) = self.launch(first, manifest.state.clone()).await?;
        let resumed = resumed(&*instance, &manifest).await?;
        let checkpoint_ms = start.elapsed().as_secs_f64() * 1e3;
        let checkpoint = Checkpoint {
            manifest,
            changes: Changes::default(),
            checkpoint_ms,
            frozen_ms: 0.0,
            cost: Default::default(),
        };
        let birth = Birth {
            sandbox: record.clone(),
            checkpoint,
            entry,
            resumed: resumed.clone(),
            legacy: lender.map(|it| (it, legacy.clone())),
        };
        self.catalog.create_sandbox(birth, claim.ticket()).await?;
        let lease = Lease { key: record.key.clone(), epoch: record.epoch };
        let run = Run::new(lease, record.instance, Some(instance), Board::new(record.head));
        let sandbox = Sandbox::new(record.clone(), run, self.host_name());
        sandbox.minutes.take_in(JournalPosition(1), &legacy);
        self.review_effects(&sandbox).await;
        self.watch(&sandbox, resumed);
        self.keep_tidy(&sandbox);
        self.upload_soon(&sandbox, FIRST_TURN);
        self.keep_uploading(&sandbox);
        self.open_ports(&sandbox, listeners).await;
        sandbox.with_shares(Shares::look).await;
        Ok(sandbox)
    }
}

pub(super) fn first_plan(tenant: &Tenant, spec: Spec) -> Plan {
    plan(
        &Key { tenant: tenant.clone(), id: random().into(), tenure: Tenure(0) },
        random().into(),
        spec,
    )
}

/// Another sandbox's checkpoint, as a new one's turn 0.
pub(super) fn as_a_first(from: Manifest, rule: fn(Verdict) -> Rule) -> Manifest {
    let rule = rule(if from.state.image.is_some() { Verdict::Full } else { Verdict::Filesystem });
    Manifest { turn: FIRST_TURN, parent: None, journal_position: JournalPosition(0), rule, ..from }
}
