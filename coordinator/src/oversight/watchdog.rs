//! Notices a run that is stuck or has spent its budget, and applies the remedy that its owner chose.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::sleep};
use turnpoint_model::{AgentId, CommandId, Entry, MAX_REMEDIES, Remedy, Symptom, Watch};
use turnpoint_proto::INSIDE_AGENT;
use turnpoint_wire::shim::{Request, Role};

use crate::{Coordinator, Error, Result, commands, run::Run, sandbox::Sandbox, to_the_end};

/// The least and the most time between two looks.
const PERIODS: (Duration, Duration) = (Duration::from_millis(25), Duration::from_secs(1));
const MAX_AGENTS: usize = 1024;

/// When each agent that is expected to give signs of life last did.
#[derive(Default)]
pub struct Pulse(watch::Sender<HashMap<AgentId, Instant>>);

/// What one watch has seen of one instance.
#[derive(Default)]
struct Seen {
    commands: HashMap<u64, Instant>,
    oom_kills: Option<u64>,
}

enum Culprit {
    /// With its last beat.
    Agent(AgentId, Instant),
    Command(CommandId),
    Count,
}

impl Pulse {
    pub fn beat(&self, agent: &AgentId) {
        self.0.send_modify(|beats| {
            if beats.len() < MAX_AGENTS || beats.contains_key(agent) {
                beats.insert(agent.clone(), Instant::now());
            }
        });
    }

    /// Only if it is expected.
    pub fn refresh(&self, agent: &AgentId) {
        self.0.send_modify(|beats| {
            beats.get_mut(agent).into_iter().for_each(|it| *it = Instant::now())
        });
    }

    pub fn stop(&self, agent: &AgentId) {
        self.0.send_modify(|beats| _ = beats.remove(agent));
    }
}

impl Coordinator {
    /// Call before an agent may spend more. It fails if that parks the sandbox.
    pub(crate) async fn enforce_budgets(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let is_budget =
            |it: &&Watch| matches!(it.symptom, Symptom::Turns | Symptom::Tokens | Symptom::Retries);
        for &watch in sandbox.spec.watches.iter().filter(is_budget) {
            sandbox.minutes.refuse_if_escalated()?;
            if sandbox.minutes.known.borrow().is_past(&watch) {
                to_the_end(self.clone().trip(
                    sandbox.clone(),
                    sandbox.recovered().await,
                    watch,
                    Culprit::Count,
                ))
                .await?;
            }
        }
        sandbox.minutes.refuse_if_escalated()
    }

    pub(super) async fn keep_watch(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        run: Arc<Run>,
        watch: Watch,
    ) {
        let period = match watch.symptom {
            Symptom::Heartbeat | Symptom::Command => {
                Duration::from_millis(watch.limit / 8).clamp(PERIODS.0, PERIODS.1)
            }
            Symptom::OutOfMemory => PERIODS.1 / 4,
            Symptom::Turns | Symptom::Tokens | Symptom::Retries => return,
        };
        let (mut seen, mut start) = (Seen::default(), Instant::now());
        while run.running().is_ok() {
            if sandbox.minutes.refuse_if_escalated().is_err() {
                start = Instant::now();
            } else if let Ok(Some(culprit)) =
                self.look(&sandbox, &run, watch, &mut seen, start).await
                && let Err(error) =
                    self.clone().trip(sandbox.clone(), run.clone(), watch, culprit).await
            {
                tracing::warn!(sandbox = %sandbox.name, %error, "a remedy was not applied");
            }
            sleep(period).await;
        }
    }

    /// Time before `start` is not held against an agent.
    async fn look(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        run: &Run,
        watch: Watch,
        seen: &mut Seen,
        start: Instant,
    ) -> Result<Option<Culprit>> {
        let (instance, limit) = (run.running()?, Duration::from_millis(watch.limit));
        let silent = |is_watched: fn(&AgentId) -> bool| {
            let mut beats = sandbox.pulse.0.borrow().clone().into_iter();
            let late = beats.find(|(agent, beat)| {
                is_watched(agent)
                    && start.max(*beat).elapsed() > limit
                    && !sandbox.calls.is_waiting(agent)
            });
            late.map(|(agent, beat)| Culprit::Agent(agent, beat))
        };
        match watch.symptom {
            Symptom::Heartbeat => Ok(silent(|_| true)),
            // The tools of an agent inside are its own children, and run between its calls.
            Symptom::Command if let Some(inside) = silent(|it| it.0 == INSIDE_AGENT) => {
                Ok(Some(inside))
            }
            Symptom::Command => {
                let jobs = commands::jobs(instance.shim()).await?.into_iter();
                let awaited = jobs
                    .filter(|it| it.exit.is_none() && !it.background && it.role == Role::Command);
                let since =
                    |command| seen.commands.get(&command).copied().unwrap_or_else(Instant::now);
                seen.commands = awaited.map(|it| (it.command, since(it.command))).collect();
                let hung = seen.commands.iter_mut().find(|it| it.1.elapsed() > limit);
                Ok(hung.map(|(&command, since)| {
                    *since = Instant::now();
                    Culprit::Command(CommandId(command))
                }))
            }
            _ => {
                let now = self.engine(move |_| instance.oom_kills()).await?;
                if let kills @ 1.. = now.saturating_sub(seen.oom_kills.replace(now).unwrap_or(now))
                {
                    self.record(sandbox, |_| Ok(vec![Entry::OutOfMemory { kills }])).await?;
                }
                Ok(sandbox.minutes.known.borrow().is_past(&watch).then_some(Culprit::Count))
            }
        }
    }

    async fn trip(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        run: Arc<Run>,
        watch: Watch,
        culprit: Culprit,
    ) -> Result<()> {
        let _lifecycle = sandbox.lock().await?;
        let (symptom, mut why) = (watch.symptom, watch.to_string());
        let (is_past, spent, remedies) = {
            let known = sandbox.minutes.known.borrow();
            (known.is_past(&watch), known.spent(symptom), known.remedies(symptom))
        };
        let is_over = match &culprit {
            Culprit::Agent(agent, beat) => sandbox.pulse.0.borrow().get(agent) != Some(beat),
            Culprit::Command(_) => false,
            Culprit::Count => !is_past,
        };
        if is_over || !Arc::ptr_eq(&run, &sandbox.run()) {
            return Ok(());
        }
        let remedy = if remedies < MAX_REMEDIES { watch.remedy } else { Remedy::Escalate };
        why.extend((remedy != watch.remedy).then(|| format!(", after {MAX_REMEDIES} remedies")));
        let tripped = Entry::WatchTripped { symptom, spent, remedy, why: why.clone() };
        if let Culprit::Agent(agent, _) = &culprit {
            sandbox.pulse.beat(agent);
        }
        if remedy == Remedy::Escalate {
            return self.escalate(&sandbox, why, Vec::new(), Some(tripped)).await;
        }
        self.record(&sandbox, |_| Ok(vec![tripped])).await?;
        match self.apply(&sandbox, &run, remedy, culprit, &why).await {
            Ok(()) | Err(Error::Escalated(_)) => Ok(()),
            Err(error) => {
                self.escalate(
                    &sandbox,
                    format!("{why}, and the remedy failed: {error}"),
                    Vec::new(),
                    None,
                )
                .await
            }
        }
    }

    async fn apply(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: &Run,
        remedy: Remedy,
        culprit: Culprit,
        why: &str,
    ) -> Result<()> {
        match (remedy, culprit) {
            (Remedy::Retry, Culprit::Command(command)) => {
                let (_order, signal) =
                    (run.order.read().await, rustix::process::Signal::KILL.as_raw());
                self.catalog.append(&run.lease, Entry::Signal { command, signal }, None).await?;
                // It may have ended by itself, or with its instance.
                if let Ok(instance) = run.running() {
                    let _ = commands::ask(
                        instance.shim(),
                        command,
                        &Request::Signal { command: command.0, signal },
                    )
                    .await;
                }
                Ok(())
            }
            (Remedy::Restore | Remedy::GoBack, _) => {
                run.settled().await;
                let choice = self.decide(sandbox, (remedy == Remedy::GoBack).into(), why).await?;
                self.impose(sandbox, choice).await
            }
            _ => Ok(()),
        }
    }
}
