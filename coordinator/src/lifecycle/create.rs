//! A new sandbox, from an image or a root tree, or from another's checkpoint. A failure leaves nothing of it.

use std::{sync::Arc, time::Instant};

use tokio::net::TcpListener;
use turnpoint_catalog::{Answer, Birth, Checkpoint, Key, Lease, SandboxRecord, Scope, unix_ms};
use turnpoint_engine::{Origin, Progress, Recipe, Shares, random};
use turnpoint_model::{
    AgentId, Changes, Entry, Epoch, JournalPosition, MANIFEST_FORMAT, Manifest, Name, Rule,
    SandboxId, SavedState, Spec, TurnNumber, Verdict,
};

use super::{Choice, Chosen, Restored, resumed};
use crate::{
    Coordinator, Error, Result, network,
    requests::{Claim, Stamp},
    run::Run,
    sandbox::{Sandbox, plan},
    to_the_end,
    turns::Board,
};

const FIRST_TURN: TurnNumber = TurnNumber(0);
const FIRST_EPOCH: Epoch = Epoch(1);

/// What a new sandbox is made from.
struct Seed {
    spec: Spec,
    listeners: Vec<TcpListener>,
    manifest: Manifest,
    /// The sandbox that has the blobs which the manifest names.
    lender: Option<SandboxId>,
    entry: Entry,
    start: Instant,
}

impl Coordinator {
    pub(crate) async fn create(
        self: &Arc<Self>,
        name: Name,
        recipe: Recipe,
        mut spec: Spec,
        stamp: Stamp,
    ) -> Result<Arc<Sandbox>> {
        let (this, claim) = (self.clone(), self.claim(Scope::Name(name.clone()), stamp).await?);
        if let Some(Answer::Sandbox(id)) = claim.earlier {
            return self.made_earlier(&name, id);
        }
        self.refuse_if_drained()?;
        to_the_end(async move {
            let (start, progress) = (Instant::now(), Arc::<Progress>::default());
            (spec.hostname, spec.id_base) = (name.to_string(), random_id_base());
            let reservation = this.registry.reserve(&name, &spec, progress.clone())?;
            let listeners = network::bind(&mut spec).await?;
            let state = SavedState::of_files(random().into());
            let (tenant, snapshot) = (this.tenant.clone(), state.snapshot);
            let (Origin::Tree(rootfs) | Origin::Image { reference: rootfs, .. }) = &recipe.origin;
            let entry = Entry::Created { rootfs: rootfs.clone() };
            this.keep_reserve().await;
            let made = async {
                let spec = this
                    .engine(move |engine| {
                        engine.make_root(&tenant, &recipe, spec, snapshot, &progress)
                    })
                    .await?;
                let manifest = Manifest {
                    format: MANIFEST_FORMAT,
                    turn: FIRST_TURN,
                    parent: None,
                    state: state.clone(),
                    agents: Default::default(),
                    journal_position: JournalPosition(0),
                    rule: Rule::Created,
                };
                this.bear(
                    &name,
                    Seed { spec, listeners, manifest, lender: None, entry, start },
                    &claim,
                )
                .await
            };
            let made = made.await;
            match &made {
                Ok(sandbox) => reservation.fill(sandbox.clone()),
                Err(_) => this.release(state.parts()).await,
            }
            made
        })
        .await
    }

    pub(crate) async fn fork(
        self: &Arc<Self>,
        source: String,
        name: Name,
        choice: Choice,
        agent: AgentId,
        stamp: Stamp,
    ) -> Result<Restored> {
        let (this, claim) = (self.clone(), self.claim(Scope::Name(name.clone()), stamp).await?);
        if let Some(Answer::Sandbox(id)) = claim.earlier {
            let sandbox = self.made_earlier(&name, id)?;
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
        let source = self.registry.find(&source)?;
        source.run().settled().await;
        let lender = source.clone();
        let forked = to_the_end(async move {
            let start = Instant::now();
            let reservation = this.registry.reserve(&name, &source.spec, Arc::default())?;
            let mut spec = source.spec.clone();
            spec.network
                .iter_mut()
                .flat_map(|it| &mut it.ports)
                .for_each(|port| port.host.set_port(0));
            let listeners = network::bind(&mut spec).await?;
            let _lending = source.lending.read().await;
            let Chosen { manifest: from, files_only } = this.choose(&source, choice).await?;
            let agent_state = this.agent_state(&source, &from, &agent).await?;
            let entry = Entry::Forked { from: source.name.clone(), turn: from.turn, files_only };
            let rule = Rule::Forked(if from.state.image.is_some() {
                Verdict::Full
            } else {
                Verdict::Filesystem
            });
            let manifest = Manifest {
                turn: FIRST_TURN,
                parent: None,
                journal_position: JournalPosition(0),
                rule,
                ..from
            };
            let seed =
                Seed { spec, listeners, manifest, lender: Some(source.key.id), entry, start };
            let sandbox = this.bear(&name, seed, &claim).await?;
            reservation.fill(sandbox.clone());
            Ok(Restored::afresh(sandbox, agent_state, files_only))
        });
        self.or_offer(&lender, choice, forked).await
    }

    fn made_earlier(&self, name: &Name, id: SandboxId) -> Result<Arc<Sandbox>> {
        let sandbox = self.registry.find(name.as_str()).ok().filter(|sandbox| sandbox.key.id == id);
        sandbox.ok_or_else(|| {
            Error::NotFound(format!("this request made {name}, which has been removed since"))
        })
    }

    async fn bear(
        self: &Arc<Self>,
        name: &Name,
        seed: Seed,
        claim: &Claim,
    ) -> Result<Arc<Sandbox>> {
        let record = SandboxRecord {
            key: Key { tenant: self.tenant.clone(), id: random().into() },
            name: name.clone(),
            spec: seed.spec.clone(),
            created_unix_ms: unix_ms(),
            epoch: FIRST_EPOCH,
            head: FIRST_TURN,
            instance: random().into(),
            running: true,
            asleep: false,
        };
        match self.start_first_instance(&record, seed, claim).await {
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
        record: &SandboxRecord,
        seed: Seed,
        claim: &Claim,
    ) -> Result<Arc<Sandbox>> {
        let Seed { spec, listeners, manifest, lender, entry, start } = seed;
        let (plan, from) = (plan(&record.key, record.instance, spec), manifest.clone());
        let instance = self.engine(move |engine| {
            let blobs = engine.store.blobs(plan.sandbox);
            blobs.create()?;
            lender
                .map(|lender| engine.store.blobs(lender).share(from.blobs(), &blobs))
                .transpose()?;
            engine.runtime.launch(&plan, &from.state)
        });
        let instance = instance.await?;
        let resumed = resumed(&*instance, &manifest).await?;
        let checkpoint_ms = start.elapsed().as_secs_f64() * 1e3;
        let checkpoint = Checkpoint {
            manifest,
            changes: Changes::default(),
            checkpoint_ms,
            frozen_ms: 0.0,
            cost: Default::default(),
        };
        let birth = Birth { sandbox: record.clone(), checkpoint, entry, resumed: resumed.clone() };
        self.catalog.create_sandbox(birth, claim.ticket()).await?;
        let lease = Lease { key: record.key.clone(), epoch: record.epoch };
        let run = Run::new(lease, record.instance, Some(instance), Board::new(record.head));
        let sandbox = Sandbox::new(record.clone(), run);
        self.watch(&sandbox, resumed);
        self.keep_tidy(&sandbox);
        self.open_ports(&sandbox, listeners).await;
        sandbox.with_shares(Shares::look).await;
        Ok(sandbox)
    }
}

/// One of 16,384 ranges of ids that start at 2^30, above those that distributions hand out.
fn random_id_base() -> u32 {
    (1 << 30) + (u32::from(u16::from_ne_bytes(random()) >> 2) << 16)
}
