//! The hooks of containers that other runtimes started. Their turns are judged at once, and kept in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    time::Instant,
};

use turnpoint_catalog::unix_ms;
use turnpoint_engine::{Observed, Subject};
use turnpoint_model::{Changes, Name, Rule, Tenant, Verdict};
use turnpoint_proto::v1::{self, observe_request};

use super::{service::Service, view};
use crate::{Error, Result, locks::lock};

const KEPT_DIFFS: usize = 256;
const CAVEAT: &str = "nothing was saved, and its files have no second witness";

#[derive(Default)]
pub struct Observations(Mutex<BTreeMap<(Tenant, Name), Arc<Observation>>>);

pub struct Observation {
    observed: Mutex<Observed>,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    turns: Vec<v1::Turn>,
    /// Those of the last turns.
    diffs: VecDeque<Changes>,
    /// Of each agent's request id, the turn that it ended.
    requests: BTreeMap<(String, String), u64>,
}

impl Service {
    pub(super) fn observed(&self, name: &str) -> Option<Arc<Observation>> {
        let place = (self.1.tenant.clone(), name.parse().ok()?);
        lock(&self.0.observations.0).get(&place).filter(|_| !self.1.is_an_agents()).cloned()
    }

    pub(super) fn stop_observing(&self, name: &Name) -> bool {
        !self.1.is_an_agents()
            && lock(&self.0.observations.0).remove(&(self.1.tenant.clone(), name.clone())).is_some()
    }

    pub(super) fn refuse_if_observed(&self, name: &Name) -> Result<()> {
        match lock(&self.0.observations.0).contains_key(&(self.1.tenant.clone(), name.clone())) {
            true => Err(taken(name)),
            false => Ok(()),
        }
    }

    pub(super) async fn begin_observing(&self, request: v1::ObserveRequest) -> Result<v1::Turn> {
        let name: Name = request.sandbox.parse()?;
        let subject = match request
            .subject
            .ok_or(Error::Invalid("give a cgroup, a process or a container".into()))?
        {
            observe_request::Subject::Cgroup(path) => Subject::Cgroup(path),
            observe_request::Subject::Pid(pid) => Subject::Process(pid),
            observe_request::Subject::Container(id) => Subject::Container(id),
        };
        self.refuse_if_observed(&name)?;
        let observed = self.0.engine(move |engine| engine.observe(&subject)).await?.into();
        let observation = Observation { observed, history: Mutex::default() };
        let first = lock(&observation.history)
            .add("attached", Verdict::Full, "it was attached to", Changes::default())
            .clone();
        let (mut all, place) =
            (lock(&self.0.observations.0), (self.1.tenant.clone(), name.clone()));
        if all.contains_key(&place) || self.0.registry.slot(&self.1, &name).is_ok() {
            return Err(taken(&name));
        }
        all.insert(place, observation.into());
        Ok(first)
    }
}

impl Observation {
    pub async fn end_turn(self: Arc<Self>, request: v1::EndTurnRequest) -> Result<v1::Turn> {
        if request.agent_state.is_some() || request.layers.is_some() || request.save != 0 {
            return Err(Error::Invalid(
                "nothing is saved of an attached container, so give no state".into(),
            ));
        }
        let key = (request.agent.clone(), request.request_id.clone());
        let judge = move || {
            let (start, mut observed) = (Instant::now(), lock(&self.observed));
            if let Some(number) = { lock(&self.history).requests.get(&key).copied() } {
                return self.turn(number);
            }
            let judged = observed.judge();
            let mut history = lock(&self.history);
            let turn = match judged {
                Ok((rule, changes)) => {
                    history.add(rule.name(), rule.verdict(), &Rule::reason(&rule), changes)
                }
                Err(why) => {
                    history.add("unseen", Verdict::Full, &why.to_string(), Changes::default())
                }
            };
            (turn.agent, turn.checkpoint_ms) = (request.agent, start.elapsed().as_secs_f64() * 1e3);
            let turn = turn.clone();
            history.requests.extend((!request.request_id.is_empty()).then_some((key, turn.turn)));
            Ok(turn)
        };
        tokio::task::spawn_blocking(judge).await?
    }

    pub fn turns(&self) -> Vec<v1::Turn> {
        lock(&self.history).turns.clone()
    }

    pub fn last(&self) -> Option<v1::Turn> {
        lock(&self.history).turns.last().cloned()
    }

    pub fn turn(&self, number: u64) -> Result<v1::Turn> {
        let found = lock(&self.history).turns.get(number as usize).cloned();
        found.ok_or_else(|| Error::NotFound(format!("there is no turn {number}")))
    }

    pub fn diff(&self, number: u64) -> Result<v1::DiffResponse> {
        let (turn, history) = (self.turn(number)?, lock(&self.history));
        let changes = history.diffs.iter().nth_back(history.turns.len() - 1 - number as usize);
        let changes = changes
            .ok_or_else(|| Error::NotFound(format!("only the last {KEPT_DIFFS} diffs are kept")))?;
        Ok(view::diff(turn, changes.clone()))
    }
}

impl History {
    fn add(
        &mut self,
        rule: &str,
        verdict: Verdict,
        reason: &str,
        changes: Changes,
    ) -> &mut v1::Turn {
        self.diffs.push_back(changes);
        self.diffs.drain(..self.diffs.len().saturating_sub(KEPT_DIFFS));
        let turn = self.turns.len() as u64;
        self.turns.push_mut(v1::Turn {
            turn,
            parent: turn.checked_sub(1),
            state: v1::TurnState::Durable.into(),
            verdict: view::verdict(verdict).into(),
            rule: rule.into(),
            reason: format!("{reason} ({CAVEAT})"),
            ended_unix_ms: unix_ms(),
            ..Default::default()
        })
    }
}

fn taken(name: &Name) -> Error {
    turnpoint_catalog::Error::Exists(name.clone()).into()
}
