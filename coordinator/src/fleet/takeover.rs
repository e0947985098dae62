//! Takes sandboxes from other hosts. All that one needs is fetched first, so a host that fails to get it has
//! claimed nothing.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};
use turnpoint_catalog::{Placed, Refuge, SandboxRecord, Title};
use turnpoint_engine::random;
use turnpoint_model::{Manifest, PartName, SandboxId, Tenure, Traits, heirs};

use super::{Member, Tenancy};
use crate::{
    Coordinator, Error, Result,
    lifecycle::Hold,
    locks::lock,
    network,
    sandbox::{Sandbox, plan},
    standbys::Reason,
    to_the_end,
};

/// For how long a sandbox that is being moved here is expected.
const EXPECTATION: Duration = Duration::from_secs(600);
/// The most leases between two tries for one sandbox.
const MAX_BACKOFF: u32 = 8;

/// What has been fetched of other hosts' sandboxes.
#[derive(Default)]
pub struct AtHand(Mutex<HashMap<SandboxId, Fetched>>);

struct Fetched {
    refuge: Refuge,
    /// Unless this host is its standby.
    until: Instant,
    _hold: Hold,
}

/// The work that is going on for a sandbox, or that failed.
#[derive(Default)]
struct Errand {
    task: Option<JoinHandle<Result<()>>>,
    failures: u32,
    not_before: Option<Instant>,
    /// Those of an orphan's processes, once they have been looked up.
    saved_on: Option<Option<Traits>>,
}

type Errands = HashMap<(SandboxId, Tenure), Errand>;

impl Errand {
    async fn is_due(&mut self, placed: &Placed, lease: Duration) -> bool {
        if let Some(task) = self.task.take_if(|it| it.is_finished()) {
            match task.await.map_err(Error::from).flatten() {
                Ok(()) => self.failures = 0,
                Err(error) => self.fail(placed, lease, &error),
            }
        }
        self.task.is_none() && self.not_before.is_none_or(|it| it <= Instant::now())
    }

    fn fail(&mut self, placed: &Placed, lease: Duration, error: &Error) {
        if self.failures == 0 && !matches!(error, Error::Moved) {
            tracing::warn!(sandbox = %placed.record.name, host = %placed.host.name, %error, "cannot stand in for another host");
        }
        self.failures += 1;
        self.not_before = Some(Instant::now() + lease * self.failures.min(4 * MAX_BACKOFF) / 4);
    }
}

pub async fn watch_others(coordinator: Weak<Coordinator>) {
    let (mut orphans, mut wards) = Default::default();
    while let Some(this) = coordinator.upgrade()
        && let Some(member) = &this.fleet
    {
        // The keeper reports a catalog that is away.
        if this.has_lease() && !this.is_drained() {
            let _ = this.tend_orphans(member, &mut orphans).await;
            let _ = this.tend_wards(member, &mut wards).await;
        }
        let period = member.period();
        drop(this);
        sleep(period).await;
    }
}

fn keep_only(errands: &mut Errands, placed: &[Placed]) {
    let wanted =
        HashSet::<_>::from_iter(placed.iter().map(|it| (it.record.key.id, it.record.key.tenure)));
    errands.retain(|place, _| wanted.contains(place));
}

impl Coordinator {
    async fn tend_orphans(self: &Arc<Self>, member: &Member, errands: &mut Errands) -> Result<()> {
        let (mut orphans, lease) = (member.catalog.orphans().await?, member.catalog.lease);
        // Kubernetes says where one of those goes.
        orphans.retain(|it| it.record.spec.berth.is_none());
        keep_only(errands, &orphans);
        let hosts = if orphans.is_empty() { Vec::new() } else { member.catalog.hosts().await? };
        for placed in orphans {
            let SandboxRecord { key, spec, .. } = &placed.record;
            let errand = errands.entry((key.id, key.tenure)).or_default();
            if !errand.is_due(&placed, lease).await {
                continue;
            }
            if errand.saved_on.is_none() {
                match async {
                    self.saved_on(key, latest(&self.refuge(member, &placed).await?)).await
                }
                .await
                {
                    Ok(saved_on) => errand.saved_on = Some(saved_on),
                    Err(error) => errand.fail(&placed, lease, &error),
                }
            }
            let Some(saved_on) = &errand.saved_on else { continue };
            let heirs = heirs(key.id, spec, saved_on.as_ref(), hosts.iter().map(|it| &it.0));
            let own = heirs.iter().enumerate().find(|it| it.1.id == member.catalog.host);
            if own.is_some_and(|(place, own)| own.is_due(&placed.host, place, lease)) {
                let this = self.clone();
                errand.task = Some(tokio::spawn(async move {
                    this.check_loss(&placed.record).await?;
                    this.take(placed, Title::Lapse).await.map(drop)
                }));
            }
        }
        Ok(())
    }

    /// Keeps up with the sandboxes that have this host as their standby.
    async fn tend_wards(self: &Arc<Self>, member: &Member, errands: &mut Errands) -> Result<()> {
        let wards = member.catalog.wards(&member.name).await?;
        keep_only(errands, &wards);
        lock(&member.at_hand.0).retain(|&id, it| {
            let is_kept =
                it.until > Instant::now() || wards.iter().any(|ward| ward.record.key.id == id);
            if !is_kept {
                self.standbys.forget(id);
            }
            is_kept
        });
        for placed in wards {
            let SandboxRecord { key, head, asleep, .. } = &placed.record;
            let is_current =
                |it: &Fetched| (it.refuge.head.turn, it.refuge.sleep.is_some()) == (*head, *asleep);
            let (errand, this) = (errands.entry((key.id, key.tenure)).or_default(), self.clone());
            if errand.is_due(&placed, member.catalog.lease).await
                && !lock(&member.at_hand.0).get(&key.id).is_some_and(is_current)
            {
                errand.task = Some(tokio::spawn(async move { this.stand_by(placed).await }));
            }
        }
        Ok(())
    }

    async fn stand_by(self: &Arc<Self>, placed: Placed) -> Result<()> {
        let (member, SandboxRecord { key, spec, .. }) = (self.member_for("that")?, &placed.record);
        let _alone = member.arriving.lock(key.id).await;
        if let Some(refuge) = member.catalog.refuge(key).await? {
            self.fetch(member, &placed, &refuge, Duration::ZERO).await?;
            if refuge.sleep.is_none() {
                self.standbys.wish(
                    Reason::Head,
                    plan(key, random().into(), spec.clone()),
                    &refuge.head.state,
                );
            }
        }
        Ok(())
    }

    /// Fetches what is remote so far of a sandbox that is about to be moved here.
    pub(crate) async fn expect(self: &Arc<Self>, placed: Placed) -> Result<()> {
        let this = self.clone();
        to_the_end(async move {
            let member = this.member_for("that")?;
            let _alone = member.arriving.lock(placed.record.key.id).await;
            this.fetch(member, &placed, &this.refuge(member, &placed).await?, EXPECTATION).await
        })
        .await
    }

    /// One that was running has crashed, as far as its agents can tell, and recovers as after any crash.
    pub(crate) async fn take(
        self: &Arc<Self>,
        placed: Placed,
        title: Title,
    ) -> Result<Arc<Sandbox>> {
        let this = self.clone();
        to_the_end(async move {
            let (member, SandboxRecord { key, name, .. }) = (this.member_for("that")?, &placed.record);
            let (_alone, id, began) = (member.arriving.lock(key.id).await, key.id, Instant::now());
            // What is left of its last stay goes first.
            while let Some(old) = this.registry.get(&key.tenant, name) {
                if began.elapsed() > 4 * member.catalog.lease {
                    return Err(Error::Unavailable(format!("{name} is still being cleared from this host")));
                }
                if old.key.id == id && old.key.tenure > key.tenure {
                    return if old.tenancy.has_left() { Err(Error::Moved) } else { Ok(old) };
                }
                this.registry.recount.notify_one();
                sleep(member.period() / 10).await;
            }
            let (record, listeners) = match this.claim_from(member, &placed, title).await {
                Ok(claimed) => claimed,
                Err(error) => {
                    this.remove_blobs(id).await;
                    return Err(error);
                }
            };
            lock(&member.at_hand.0).remove(&id);
            let listeners = Mutex::new(listeners);
            let adopt = || this.adopt(record.clone(), std::mem::take(&mut lock(&listeners)));
            // It is this host's now, so no other would try.
            let sandbox = loop {
                match Tenancy::new(None).outlast(adopt).await {
                    Err(error) if !matches!(member.catalog.held(id).await, Ok(None)) => {
                        tracing::warn!(sandbox = %name, %error, "a sandbox is not taken up yet");
                        sleep(member.catalog.lease).await;
                    }
                    adopted => break adopted?,
                }
            };
            this.registry.insert(sandbox.clone());
            this.metrics.takeovers.inc_by((title == Title::Lapse).into());
            let (from, fetch_ms) = (&placed.host.name, began.elapsed().as_secs_f64() * 1e3);
            tracing::info!(sandbox = %name, %from, head = %record.head, fetch_ms, "a sandbox has come from another host");
            Ok(sandbox)
        })
        .await
    }

    async fn claim_from(
        self: &Arc<Self>,
        member: &Member,
        placed: &Placed,
        title: Title,
    ) -> Result<(SandboxRecord, Vec<tokio::net::TcpListener>)> {
        let (SandboxRecord { key, name, .. }, mut spec) =
            (&placed.record, placed.record.spec.clone());
        let (refuge, id) = (self.refuge(member, placed).await?, key.id);
        self.fetch(member, placed, &refuge, 4 * member.catalog.lease).await?;
        self.engine(move |engine| engine.store.blobs(id).create()).await?;
        for manifest in [&refuge.head].into_iter().chain(&refuge.sleep) {
            self.bring(key, &spec, manifest, None).await?;
        }
        let berth = self.engine.store.state.berth(&key.tenant, name);
        spec.berth = spec.berth.map(|_| berth.to_string_lossy().into());
        let listeners = network::bind_anew(&mut spec).await?;
        self.refuse_if_drained()?;
        Ok((member.catalog.claim(placed, &member.name, title, spec).await?, listeners))
    }

    async fn refuge(&self, member: &Member, placed: &Placed) -> Result<Refuge> {
        let name = &placed.record.name;
        member
            .catalog
            .refuge(&placed.record.key)
            .await?
            .ok_or_else(|| Error::Refused(format!("{name} has no remote checkpoint")))
    }

    /// Its files and processes, once it is clear that they could run here.
    async fn fetch(
        self: &Arc<Self>,
        member: &Member,
        placed: &Placed,
        refuge: &Refuge,
        expected: Duration,
    ) -> Result<()> {
        let SandboxRecord { key, spec, .. } = &placed.record;
        self.refuse_if_drained()?;
        self.check_fit(key, spec, latest(refuge)).await?;
        if let Some(why) = self.engine.traits().objection(spec.runtime, None) {
            return Err(Error::Refused(why));
        }
        for share in spec.shares.iter().filter(|_| spec.berth.is_none()) {
            self.engine
                .shareable(&share.host)
                .map_err(|error| Error::Refused(error.to_string()))?;
        }
        let (manifests, mut parts) = ([&refuge.head, latest(refuge)], refuge.head.state.parts());
        let more = latest(refuge).state.parts();
        (parts.snapshots, parts.images) =
            (&parts.snapshots | &more.snapshots, &parts.images | &more.images);
        let (_slot, hold) = (member.fetches.acquire().await, self.hold(parts).await);
        let last = lock(&member.at_hand.0)
            .get(&key.id)
            .map(|it| (latest(&it.refuge).state.image, it.until));
        let (mut like, until) = last.unwrap_or((None, Instant::now()));
        // What it sleeps in is made from its head.
        for manifest in manifests {
            let mut names = PartName::in_manifest(manifest);
            names.retain(|it| !matches!(it, PartName::Blob(_)));
            self.bring_some(key, spec, names, (manifest.state.image, like.map(|it| it.id))).await?;
            like = manifest.state.image.or(like);
        }
        let fetched = Fetched {
            refuge: refuge.clone(),
            until: until.max(Instant::now() + expected),
            _hold: hold,
        };
        lock(&member.at_hand.0).insert(key.id, fetched);
        Ok(())
    }
}

fn latest(refuge: &Refuge) -> &Manifest {
    refuge.sleep.as_ref().unwrap_or(&refuge.head)
}
