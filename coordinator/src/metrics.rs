//! What Prometheus is told. No label names a tenant or a sandbox.

use std::time::Duration;

use prometheus_client::{
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use turnpoint_catalog::Checkpoint;
use turnpoint_model::{EffectState, Verdict};

use crate::{Coordinator, Error, registry::Slot};

type Labels = Vec<(&'static str, String)>;
type Times = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    checkpoints: Times,
    frozen: Histogram,
    exposed: Histogram,
    restores: Times,
    bytes: Family<Labels, Counter>,
    calls: Family<Labels, Counter>,
    files_only: Counter,
    pub failures: Counter,
    pub crashes: Counter,
    pub upload_failures: Counter,
    pub takeovers: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        // From 1 ms to a minute.
        let times: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 17));
        let this = Self {
            checkpoints: Family::new_with_constructor(times),
            frozen: times(),
            exposed: times(),
            restores: Family::new_with_constructor(times),
            bytes: Family::default(),
            calls: Family::default(),
            files_only: Counter::default(),
            failures: Counter::default(),
            crashes: Counter::default(),
            upload_failures: Counter::default(),
            takeovers: Counter::default(),
        };
        // A series that starts at 1 shows no rise.
        for verdict in [Verdict::None, Verdict::Filesystem, Verdict::Process, Verdict::Full] {
            drop(this.checkpoints.get_or_create(&verdict_label(verdict)));
        }
        ["asked", "imposed"]
            .iter()
            .for_each(|kind| drop(this.restores.get_or_create(&label("kind", kind))));
        this
    }
}

impl Metrics {
    pub fn saved(&self, Checkpoint { manifest, checkpoint_ms, frozen_ms, cost, .. }: &Checkpoint) {
        self.checkpoints
            .get_or_create(&verdict_label(manifest.rule.verdict()))
            .observe(checkpoint_ms / 1e3);
        self.frozen.observe(frozen_ms / 1e3);
        self.files_only.inc_by(manifest.rule.is_files_only().into());
        for (part, bytes) in [("files", cost.file_bytes), ("processes", cost.process_bytes)] {
            self.bytes.get_or_create(&label("part", part)).inc_by(bytes);
        }
    }

    pub fn held(&self, time: Duration) {
        self.exposed.observe(time.as_secs_f64());
    }

    pub fn restored(&self, was_asked: bool, time: Duration) {
        let kind = label("kind", if was_asked { "asked" } else { "imposed" });
        self.restores.get_or_create(&kind).observe(time.as_secs_f64());
    }

    /// `outcome` is `OK`, or an error's reason.
    pub fn answered(&self, outcome: &str) {
        self.calls.get_or_create(&label("outcome", outcome)).inc();
    }
}

impl Coordinator {
    /// In OpenMetrics' text format.
    pub(crate) fn exposition(&self) -> String {
        let (mut registry, own) = (Registry::with_prefix("turnpoint"), &self.metrics);
        registry.register(
            "checkpoint_seconds",
            "From a turn's end until it is on disk",
            own.checkpoints.clone(),
        );
        registry.register(
            "frozen_seconds",
            "How long a checkpoint froze its sandbox",
            own.frozen.clone(),
        );
        registry.register(
            "exposed_seconds",
            "Of each call that had to wait at the gate",
            own.exposed.clone(),
        );
        registry.register(
            "restore_seconds",
            "Of restores that were asked for, and of recoveries and remedies",
            own.restores.clone(),
        );
        registry.register(
            "checkpoint_bytes",
            "What checkpoints added to the store",
            own.bytes.clone(),
        );
        registry.register("checkpoint_failures", "Turns that were not saved", own.failures.clone());
        registry.register(
            "checkpoints_files_only",
            "Turns whose processes could not be saved",
            own.files_only.clone(),
        );
        registry.register("crashes", "Instances that died or were killed", own.crashes.clone());
        registry.register(
            "calls",
            "Calls to the API, by how their answers began",
            own.calls.clone(),
        );

        registry.register(
            "upload_failures",
            "Tries at the remote store that failed",
            own.upload_failures.clone(),
        );
        registry.register(
            "takeovers",
            "Sandboxes taken from hosts whose leases had lapsed",
            own.takeovers.clone(),
        );
        let uploads = self.uploads().unwrap_or_default();
        registry.register(
            "upload_lag_seconds",
            "The age of the oldest checkpoint that is not in the remote store",
            ConstGauge::new(uploads.lag_ms as f64 / 1e3),
        );

        let (counts, overload) =
            (*self.engine.store.counters.lock(), self.engine.inspector.overload());
        for (name, help, count) in [
            ("uploaded_bytes", "To the remote store", uploads.uploaded_bytes),
            ("downloaded_bytes", "From it", uploads.downloaded_bytes),
            ("events_lost", "Events that did not fit the probes' ring", overload.events_lost),
            (
                "missed_by_probes",
                "Changed files that only the filesystem showed",
                counts.missed_by_probes,
            ),
            ("verdicts_audited", "Verdicts that the oracle judged", counts.verdicts_audited),
            ("verdicts_missed", "Those that would have saved too little", counts.verdicts_missed),
            (
                "restores_inexact",
                "Audited restores that differed from their cut",
                counts.restores_inexact,
            ),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }

        let sandboxes = Family::<Labels, Gauge>::default();
        let states = ["creating", "running", "asleep", "recovering", "crashed"];
        let [creating, running, asleep, recovering, crashed] =
            states.map(|it| sandboxes.get_or_create_owned(&label("state", it)));
        let (mut escalations, mut doubts) = (0, 0);
        for slot in self.registry.list().into_values() {
            let Slot::Ready(sandbox) = slot else {
                creating.inc();
                continue;
            };
            let (run, known) = (sandbox.run(), sandbox.minutes.known.borrow());
            match run.running() {
                Ok(_) => running.inc(),
                Err(_) if run.is_asleep() => asleep.inc(),
                Err(Error::NotRunning) if run.is_recovering() || run.is_superseded() => {
                    recovering.inc()
                }
                Err(_) => crashed.inc(),
            };
            escalations += known.escalations.values().filter(|it| it.resolution.is_none()).count();
            doubts += known
                .ledger
                .owed()
                .filter(|it| matches!(it.1.state, EffectState::InDoubt { .. }))
                .count();
        }
        registry.register("sandboxes", "By state", sandboxes);
        let disk = rustix::fs::statvfs(self.engine.store.state.path());
        let (free, whole) =
            disk.map_or((0, 0), |it| (it.f_bavail * it.f_frsize, it.f_blocks * it.f_frsize));
        for (name, help, amount) in [
            ("escalations_open", "Questions that wait for a person", escalations as u64),
            ("effects_in_doubt", "Effects whose outcome is not known", doubts as u64),
            ("drained", "1 while the host is drained", self.is_drained().into()),
            ("leased", "0 while a host of a fleet cannot renew its lease", self.has_lease().into()),
            ("upload_backlog", "Checkpoints that are not in the remote store yet", uploads.backlog),
            ("disk_free_bytes", "On the state directory's filesystem", free),
            ("disk_bytes", "The size of that", whole),
        ] {
            registry.register(name, help, ConstGauge::new(amount as i64));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("a string takes any text");
        text
    }
}

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.to_lowercase())]
}

fn verdict_label(verdict: Verdict) -> Labels {
    label("verdict", &format!("{verdict:?}"))
}
