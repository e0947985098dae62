//! The keys of a workload file, with their defaults and limits.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Policy;

/// A day, in seconds.
const LONGEST: f64 = 86_400.0;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct Settings {
    pub seed: u64,
    /// How many jobs run at once.
    pub sandboxes: usize,
    /// Seconds over which their starts are spread.
    pub ramp: f64,
    /// What waits are divided by.
    pub speed: f64,
    pub wait: Waits,
    /// Each job gets one of these.
    pub faults: Vec<FaultKind>,
    /// Seconds from a pre-emption's notice to the kill.
    pub notice: f64,
    pub oracle: bool,
    pub shape: Shape,
    pub branches: usize,
    /// How many turns a search's branch has.
    pub depth: usize,
    /// The share of a trace that rollouts have in common.
    pub prefix: f64,
    pub memory_mib: u64,
    pub runtime: RuntimeKind,

    // No stored result depends on these, or else a job's identity covers them.
    #[serde(skip_serializing)]
    pub repeats: usize,
    #[serde(skip_serializing)]
    pub policies: Vec<String>,
    #[serde(skip_serializing)]
    pub custom: BTreeMap<String, Vec<String>>,
    #[serde(skip_serializing)]
    pub trace: Vec<Entry>,
    #[serde(skip_serializing)]
    pub rootfs: Option<String>,
    #[serde(skip_serializing)]
    pub image: Option<String>,
    #[serde(skip_serializing)]
    pub setup: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Entry {
    /// May have wildcards.
    pub path: String,
    pub rootfs: Option<String>,
    pub image: Option<String>,
    pub setup: Option<String>,
}

/// A log-normal distribution of seconds, for turns whose recording has no wait.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Waits {
    pub median: f64,
    pub p95: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    Call,
    Wait,
    Checkpoint,
    Oom,
    Daemon,
    Preempt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    Replay,
    Search,
    Rollouts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuntimeKind {
    Container,
    Microvm,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            seed: 1,
            sandboxes: 1,
            ramp: 0.0,
            speed: 1.0,
            wait: Waits { median: 4.4, p95: 14.9 },
            faults: Vec::new(),
            notice: 30.0,
            oracle: true,
            shape: Shape::Replay,
            branches: 3,
            depth: 2,
            prefix: 0.5,
            memory_mib: 2048,
            runtime: RuntimeKind::Container,
            repeats: 1,
            policies: ["none", "restart", "chat", "files", "full", "no-overlap", "turnpoint"]
                .map(Into::into)
                .into(),
            custom: BTreeMap::new(),
            trace: Vec::new(),
            rootfs: None,
            image: None,
            setup: String::new(),
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        within("sandboxes", self.sandboxes, 1..=1024)?;
        within("repeats", self.repeats, 1..=1000)?;
        within("branches", self.branches, 1..=256)?;
        within("depth", self.depth, 1..=10_000)?;
        within("prefix", self.prefix, 0.0..=1.0)?;
        within("ramp", self.ramp, 0.0..=LONGEST)?;
        within("notice", self.notice, 0.0..=LONGEST)?;
        within("memory_mib", self.memory_mib, 64..=1 << 24)?;
        within("wait.median", self.wait.median, 0.0..=LONGEST)?;
        within("wait.p95", self.wait.p95, self.wait.median..=LONGEST)?;
        ensure!(self.speed >= 0.001, "`speed` must be 0.001 or more, or `inf` for no waits");
        ensure!(!self.trace.is_empty(), "it names no trace; add a [[trace]] with a `path`");
        ensure!(!self.policies.is_empty(), "`policies` is empty");
        ensure!(
            self.faults.is_empty() || self.shape == Shape::Replay,
            "`faults` are only for the shape `replay`"
        );
        let is_stock =
            |name: &&String| Policy::built_in(name).is_some_and(|policy| policy.is_stock);
        if let (RuntimeKind::Microvm, Some(name)) =
            (self.runtime, self.policies.iter().find(is_stock))
        {
            bail!("the policy `{name}` runs in runc's containers, and not in microVMs");
        }
        for (name, command) in &self.custom {
            ensure!(
                Policy::built_in(name).is_none(),
                "custom.{name} has the name of a built-in policy"
            );
            ensure!(!command.is_empty(), "custom.{name} names no program");
        }
        Ok(())
    }
}

fn within<T: PartialOrd + fmt::Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    ensure!(
        range.contains(&value),
        "`{key}` must be from {} to {}, not {value}",
        range.start(),
        range.end()
    );
    Ok(())
}
