//! Plays one script under one policy: wait for the model, make the calls, save the turn.

mod chooser;
mod clock;
mod faults;
mod restores;
mod shapes;

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use anyhow::{Context, Result};
use chooser::Chooser;
pub use chooser::verdict_name;
use clock::{Clock, ms};
use serde::{Deserialize, Serialize};
use turnpoint_harness::{
    tools::{Memory, Tools},
    trace::{Action, Skip, Trace, plain_submission},
};
use turnpoint_proto::v1::Verdict;

use crate::{
    hosts::{Host, Look},
    plan::Script,
    results::{CheckpointRecord, JobRecord, TurnRecord},
    rig::Daemon,
    workload::{Policy, Saves, Settings},
};

/// What is the same for all of a job's sandboxes.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub script: &'a Script<'a>,
    pub policy: &'a Policy,
    pub settings: &'a Settings,
    pub daemon: &'a Daemon,
    pub purpose: Purpose,
    /// Is told of each turn that is played.
    pub tick: &'a dyn Fn(),
}

/// A job can take the oracle's time off its own clock, but not off its neighbours'.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Timing,
    /// It has no waits, and ends with its last restore.
    Judging,
    Both,
}

/// The agent's state at the end of a turn.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Position {
    turns_done: usize,
    memory: Memory,
}

/// A call of the model, on the job's clock.
#[derive(Clone, Copy, Default)]
struct Asked {
    turn: usize,
    from: Duration,
    until: Duration,
}

pub struct Player<'a> {
    part: Part<'a>,
    host: Rc<dyn Host>,
    chooser: Option<Chooser>,
    clock: Clock,
    position: Position,
    asked: Asked,
    /// The number of the last checkpoint, how long it took, and how much longer for the oracle.
    cut: u64,
    cut_took: Duration,
    cut_oracle: Duration,
    /// Turns whose next end is to be fingerprinted.
    to_judge: BTreeSet<usize>,
    branch: usize,
    is_later: bool,
    record: JobRecord,
    forks: Vec<Player<'a>>,
}

impl<'a> Player<'a> {
    pub fn new(part: Part<'a>, host: Rc<dyn Host>) -> Result<Self> {
        let chooser = match &part.policy.saves {
            Saves::Chosen { command, folder } => Some(Chooser::start(command, folder)?),
            _ => None,
        };
        Ok(Self {
            part,
            host,
            chooser,
            clock: Clock::start(),
            position: Position::default(),
            asked: Asked::default(),
            cut: 0,
            cut_took: Duration::ZERO,
            cut_oracle: Duration::ZERO,
            to_judge: BTreeSet::new(),
            branch: 0,
            is_later: false,
            record: JobRecord { trace: part.script.task.name.clone(), ..JobRecord::default() },
            forks: Vec::new(),
        })
    }

    /// A job that fails is a result like any other.
    pub async fn play(&mut self) {
        self.clock = Clock::start();
        let played = self.play_shape().await;
        self.note(played);
    }

    fn note(&mut self, played: Result<()>) {
        let turn = self.record.turns.last().map_or(1, |turn| turn.turn);
        self.record.error =
            played.err().map(|error| format!("at turn {turn}: {}", crate::run::describe(&error)));
    }

    /// Removes its sandboxes.
    pub async fn finish(mut self) -> Result<JobRecord> {
        let mut forks = Vec::new();
        for fork in std::mem::take(&mut self.forks) {
            forks.push(Box::pin(fork.finish()).await?);
        }
        for checkpoint in self.record.turns.iter_mut().filter_map(|turn| turn.checkpoint.as_mut()) {
            self.host.complete(checkpoint).await?;
        }
        self.host.remove().await?;
        let (recorded, mut record) = (&self.trace().submission, self.record);
        for fork in forks {
            record.time_ms = record.time_ms.max(fork.time_ms);
            record.turns.extend(fork.turns);
            record.restores.extend(fork.restores);
            record.judgements.extend(fork.judgements);
            (record.error, record.submission) =
                (record.error.or(fork.error), record.submission.or(fork.submission));
        }
        record.submission_as_recorded =
            recorded.as_ref().map(|text| record.submission == Some(plain_submission(text)));
        Ok(record)
    }

    fn trace(&self) -> &'a Trace {
        &self.part.script.task.recording.trace
    }

    async fn play_to(&mut self, last: usize) -> Result<()> {
        while self.position.turns_done < last {
            self.hear().await;
            self.act().await?;
            self.save().await?;
        }
        Ok(())
    }

    /// Calls the model for the next turn at `from`, unless that has been done. Gives when it answers.
    fn ask(&mut self, from: Duration) -> Duration {
        let turn = self.position.turns_done + 1;
        if self.asked.turn != turn {
            let wait = self.part.script.waits.get(turn - 1).copied();
            let wait = wait.filter(|_| self.part.purpose != Purpose::Judging).unwrap_or_default();
            self.asked = Asked { turn, from, until: from + wait };
        }
        self.asked.until
    }

    async fn hear(&mut self) {
        let until = self.ask(self.clock.now());
        self.clock.reach(until).await;
    }

    /// Makes the next turn's calls. If this is dropped, the turn's record stays marked as lost.
    async fn act(&mut self) -> Result<()> {
        let (turn, trace) = (self.position.turns_done + 1, self.trace());
        let (recorded, Asked { from, until, .. }) = (&trace.turns[turn - 1], self.asked);
        let start = self.clock.now();
        self.record.turns.push(TurnRecord {
            turn,
            branch: self.branch,
            is_todo_only: recorded.is_todo_only(),
            is_later: self.is_later,
            is_lost: true,
            wait_from_ms: ms(from),
            wait_ms: ms(until - from),
            calls_from_ms: ms(start),
            ..TurnRecord::default()
        });
        let row = self.record.turns.last_mut().expect("one was just added");
        self.host.gate().await?;
        for call in &recorded.calls {
            let outcome = Tools { machine: self.host.machine(), trace }
                .call(&call.action, &mut self.position.memory)
                .await;
            let outcome = outcome.with_context(|| format!("cannot play its {}", call.tool))?;
            row.codes.push(outcome.code);
            row.compared += usize::from(call.expected().is_some());
            row.agreed += usize::from(call.expected() == Some(outcome.is_ok()));
            row.unplayable += usize::from(matches!(call.action, Action::Skip(Skip::Unplayable(_))));
            if trace.submission.is_some() && turn == trace.turns.len() {
                self.record.submission =
                    Some(plain_submission(&String::from_utf8_lossy(&outcome.output)));
            }
        }
        let end = self.clock.now();
        (row.calls_ms, row.is_lost, self.record.time_ms) = (ms(end - start), false, ms(end));
        (self.part.tick)();
        Ok(())
    }

    /// Ends the turn, and returns once its checkpoint is durable.
    async fn save(&mut self) -> Result<()> {
        self.position.turns_done += 1;
        let (turn, start) = (self.position.turns_done, self.clock.now());
        let look = match self.to_judge.remove(&turn) {
            _ if self.part.purpose == Purpose::Timing => Look::None,
            true => Look::Fingerprint,
            false => Look::Glance,
        };
        let state = Some(serde_json::to_vec(&self.position)?);
        let save = match &self.part.policy.saves {
            Saves::Never | Saves::OnlyTheStart => {
                if look == Look::Fingerprint {
                    self.cut = self
                        .host
                        .checkpoint(state, Some(Verdict::None), look, Duration::ZERO)
                        .await?
                        .record
                        .id;
                    self.clock.set_back(start);
                }
                return Ok(());
            }
            Saves::Always(verdict) => Some(*verdict),
            Saves::WhatIsNeeded => None,
            Saves::Chosen { .. } => Some(self.choose(turn).await?),
        };
        let wait = self.part.script.waits.get(turn).filter(|_| self.part.policy.overlaps);
        let saved =
            self.host.checkpoint(state, save, look, wait.copied().unwrap_or_default()).await?;
        self.clock.excuse(saved.oracle);
        let took = self.clock.now().saturating_sub(start);
        (self.cut, self.cut_took, self.cut_oracle) = (saved.record.id, took, saved.oracle);

        let exposed = match (self.part.script.waits.get(turn), self.part.policy.overlaps) {
            // No call waits for the last turn's checkpoint.
            (None, _) => None,
            (Some(_), true) => Some((start + took).saturating_sub(self.ask(start))),
            (Some(_), false) => Some(took),
        };
        let record = CheckpointRecord {
            checkpoint_ms: ms(took),
            exposed_ms: exposed.map(ms),
            ..saved.record
        };
        self.last_row().checkpoint = Some(record);
        Ok(())
    }

    async fn choose(&mut self, turn: usize) -> Result<Verdict> {
        let (changes, calls) = (self.host.preview().await?, &self.trace().turns[turn - 1].calls);
        let question = chooser::question(
            &self.part.script.task.name,
            turn,
            calls,
            &self.last_row().codes,
            &changes,
        );
        self.chooser.as_mut().expect("this policy has a program").ask(&question).await
    }

    fn last_row(&mut self) -> &mut TurnRecord {
        self.record.turns.last_mut().expect("a turn has been played")
    }
}
