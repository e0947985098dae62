//! Plays agents against a scheduler, on a clock of its own.
//!
//! Only workers are scarce: a call or a checkpoint takes as long as it did when it was recorded,
//! whatever else is running.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use crate::{Cost, Forecast, JobId, Next, Scheduler};

#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// For the model, before the calls.
    pub wait: Duration,
    pub calls: Duration,
    pub checkpoint: Cost,
    /// Not if the checkpoint needs no freeze.
    pub needs_worker: bool,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// For each turn, from its end until it was durable.
    pub checkpoints: Vec<Duration>,
    /// For each turn but an agent's last.
    pub exposed: Vec<Duration>,
    /// For each agent, until its last call ended.
    pub job_times: Vec<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Durable(usize),
    Answered(usize),
    CallsEnded(usize),
    Alarm,
}

#[derive(Default)]
struct Agent {
    turns_done: usize,
    forecast: Forecast,
    /// When its last turn ended, if that is not durable yet.
    saving_since: Option<Duration>,
    job: Option<JobId>,
    at_gate_since: Option<Duration>,
}

struct Host<'a> {
    scheduler: &'a mut dyn Scheduler,
    scripts: &'a [&'a [Turn]],
    agents: Vec<Agent>,
    owners: HashMap<JobId, usize>,
    events: BTreeSet<(Duration, Event)>,
    outcome: Outcome,
}

/// All agents start together, each with one of `scripts`.
pub fn run(scheduler: &mut dyn Scheduler, scripts: &[&[Turn]]) -> Outcome {
    let first =
        |(agent, script): (usize, &&[Turn])| Some((script.first()?.wait, Event::Answered(agent)));
    let mut host = Host {
        scheduler,
        scripts,
        agents: scripts.iter().map(|_| Agent::default()).collect(),
        owners: HashMap::new(),
        events: scripts.iter().enumerate().filter_map(first).collect(),
        outcome: Outcome::default(),
    };
    while let Some((now, event)) = host.events.pop_first() {
        match event {
            Event::Answered(agent) => host.answered(agent, now),
            Event::CallsEnded(agent) => host.calls_ended(agent, now),
            Event::Durable(agent) => host.durable(agent, now),
            Event::Alarm => {}
        }
        host.start_jobs(now);
    }
    host.outcome
}

impl Host<'_> {
    fn answered(&mut self, index: usize, now: Duration) {
        let agent = &mut self.agents[index];
        if agent.turns_done > 0 {
            agent.forecast.saw_wait(self.scripts[index][agent.turns_done].wait);
        }
        agent.at_gate_since = Some(now);
        if let Some(id) = agent.job {
            self.scheduler.hurry(id, now);
        }
        self.pass_gate(index, now);
    }

    fn pass_gate(&mut self, index: usize, now: Duration) {
        let agent = &mut self.agents[index];
        if let Some(since) = agent.at_gate_since.take_if(|_| agent.saving_since.is_none()) {
            self.outcome.exposed.extend((agent.turns_done > 0).then_some(now - since));
            let calls = self.scripts[index][agent.turns_done].calls;
            self.events.insert((now + calls, Event::CallsEnded(index)));
        }
    }

    fn calls_ended(&mut self, index: usize, now: Duration) {
        let (agent, script) = (&mut self.agents[index], self.scripts[index]);
        let turn = script[agent.turns_done];
        agent.turns_done += 1;
        agent.saving_since = Some(now);
        if turn.needs_worker {
            let id = *agent.job.insert(JobId(self.owners.len() as u64));
            self.owners.insert(id, index);
            self.scheduler.submit(id, agent.forecast.job(Duration::ZERO), now);
        } else {
            self.events.insert((now + turn.checkpoint.time, Event::Durable(index)));
        }
        match script.get(agent.turns_done) {
            Some(next) => _ = self.events.insert((now + next.wait, Event::Answered(index))),
            None => self.outcome.job_times.push(now),
        }
    }

    fn durable(&mut self, index: usize, now: Duration) {
        let cost = self.cost(index);
        let agent = &mut self.agents[index];
        self.outcome.checkpoints.extend(agent.saving_since.take().map(|since| now - since));
        if let Some(id) = agent.job.take() {
            agent.forecast.saw_cost(cost);
            self.scheduler.remove(id);
        }
        self.pass_gate(index, now);
    }

    fn start_jobs(&mut self, now: Duration) {
        loop {
            match self.scheduler.next(now) {
                Next::Start(id) => {
                    let agent = self.owners[&id];
                    self.events.insert((now + self.cost(agent).time, Event::Durable(agent)));
                }
                Next::AskAt(time) => {
                    self.events.insert((time, Event::Alarm));
                    return;
                }
                Next::Nothing => return,
            }
        }
    }

    /// Of its last turn's checkpoint.
    fn cost(&self, agent: usize) -> Cost {
        self.scripts[agent][self.agents[agent].turns_done - 1].checkpoint
    }
}
