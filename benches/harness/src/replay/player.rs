//! The agent's loop: wait for the model, pass the gate, call tools, end the turn.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use turnpoint_proto::{
    Client,
    v1::{
        BeginTurnRequest, EndTurnRequest, GetTurnRequest, KillRequest, ListTurnsRequest,
        RestoreRequest, Turn, TurnState,
    },
};

use super::{Compared, CrashAt, Event, Played, ReplayError, Report, Speed, cannot};
use crate::{
    tools::{Memory, Outcome, Remote, Tools},
    trace::Trace,
};

/// All that the player needs in order to go on. It is the agent state of every turn.
#[derive(Default, Serialize, Deserialize)]
struct Position {
    turns_done: usize,
    memory: Memory,
}

/// What the last `EndTurn` was given and answered, and so what a restore must bring back.
#[derive(Default)]
struct Ended {
    turn: u64,
    state: Option<Vec<u8>>,
}

pub struct Player<'a, 't> {
    client: Client,
    sandbox: String,
    machine: Remote,
    trace: &'t Trace,
    observe: &'a dyn Fn(Event<'_>),
    position: Position,
    ended: Ended,
    report: Report<'t>,
}

impl<'a, 't> Player<'a, 't> {
    pub fn new(
        client: Client,
        sandbox: &str,
        trace: &'t Trace,
        observe: &'a dyn Fn(Event<'_>),
    ) -> Self {
        let sandbox = sandbox.to_owned();
        let machine = Remote::new(client.clone(), &sandbox, Duration::ZERO);
        let (position, ended, report) = Default::default();
        Self { client, sandbox, machine, trace, observe, position, ended, report }
    }

    pub async fn play(
        mut self,
        speed: Speed,
        crash_at: Option<CrashAt>,
    ) -> Result<Report<'t>, ReplayError> {
        let mut calls_took = Duration::ZERO;
        while let Some(recorded) = self.trace.turns.get(self.position.turns_done) {
            let turn = self.position.turns_done + 1;
            let time = recorded.wait.map_or(Duration::ZERO, |wait| speed.scale(wait, calls_took));
            if !time.is_zero() {
                (self.observe)(Event::Waiting { turn, time });
                tokio::time::sleep(time).await;
            }
            let mut outcomes;
            (outcomes, calls_took) = self.run_turn().await?;

            if crash_at == Some(CrashAt::Turn(turn)) {
                self.crash_and_recover(CrashAt::Turn(turn)).await?;
                // The model has already answered, so there is no second wait.
                let first = outcomes;
                (outcomes, calls_took) = self.run_turn().await?;
                for ((call, first), second) in recorded.calls.iter().zip(first).zip(&outcomes) {
                    if first.is_ok() != second.is_ok() {
                        (self.observe)(Event::RedoDiffered { turn, call });
                    }
                }
            }
            let calls = recorded.calls.iter().zip(outcomes);
            let compared = calls.filter(|(call, _)| call.expected().is_some());
            let place = recorded.place;
            self.report.compared.extend(compared.map(|(call, outcome)| Compared {
                turn,
                place,
                call,
                outcome,
            }));
            self.end_turn().await?;
        }

        // No model call follows the last turn, so waiting for it is not exposed time.
        (self.observe)(Event::Saving { turn: self.position.turns_done });
        let request = GetTurnRequest {
            sandbox: self.sandbox.clone(),
            turn: self.ended.turn,
            wait: true,
            ..Default::default()
        };
        let last = self.client.get_turn(request).await.map_err(cannot("wait for the last turn"))?;
        self.record(last.into_inner())?;
        if crash_at == Some(CrashAt::End) {
            self.crash_and_recover(CrashAt::End).await?;
        }

        let request = ListTurnsRequest { sandbox: self.sandbox, include_left_behind: false };
        let log = self.client.list_turns(request).await.map_err(cannot("list the turns"))?;
        Ok(Report { log: log.into_inner().turns, ..self.report })
    }

    /// Passes the gate and makes the next turn's calls. Returns their outcomes and their time.
    async fn run_turn(&mut self) -> Result<(Vec<Outcome>, Duration), ReplayError> {
        let turn = self.position.turns_done + 1;
        (self.observe)(Event::AtGate { turn });
        let request = BeginTurnRequest { sandbox: self.sandbox.clone(), ..Default::default() };
        let gate = self.client.begin_turn(request).await;
        let gate =
            gate.map_err(cannot(format!("begin turn {turn} of the recording")))?.into_inner();
        if let Some(last) = gate.last.filter(|_| self.report.played.len() + 1 < turn) {
            self.record(Turn { exposed_ms: last.exposed_ms.max(gate.exposed_ms), ..last })?;
        }
        let tools = Tools { machine: &self.machine, trace: self.trace };
        if turn == 1 && tools.prepare().await? {
            (self.observe)(Event::MadeHome);
        }

        let start = Instant::now();
        let mut outcomes = Vec::new();
        for call in &self.trace.turns[turn - 1].calls {
            (self.observe)(Event::Calling { turn, call });
            let outcome = tools.call(&call.action, &mut self.position.memory).await;
            let outcome = outcome.map_err(cannot(format!("play turn {turn}'s {}", call.tool)))?;
            tracing::debug!(turn, tool = ?call.tool, outcome.code, "played a call");
            outcomes.push(Outcome { output: Vec::new(), ..outcome });
        }
        Ok((outcomes, start.elapsed()))
    }

    async fn end_turn(&mut self) -> Result<(), ReplayError> {
        self.position.turns_done += 1;
        let state = Some(serde_json::to_vec(&self.position).expect("a position is plain data"));
        let sandbox = self.sandbox.clone();
        let request = EndTurnRequest { sandbox, agent_state: state.clone(), ..Default::default() };
        let what = format!("end turn {} of the recording", self.position.turns_done);
        let turn = self.client.end_turn(request).await.map_err(cannot(what))?.into_inner().turn;
        self.ended = Ended { turn, state };
        Ok(())
    }

    /// Reports the turn that was last ended.
    fn record(&mut self, saved: Turn) -> Result<(), ReplayError> {
        let turn = self.position.turns_done;
        if saved.state() != TurnState::Durable {
            return Err(ReplayError::NotSaved { turn, reason: saved.reason });
        }
        let played = Played { turn, recorded: &self.trace.turns[turn - 1], saved };
        (self.observe)(Event::Played(&played));
        self.report.played.push(played);
        Ok(())
    }

    /// Afterwards the player knows only what the restore handed back.
    async fn crash_and_recover(&mut self, at: CrashAt) -> Result<(), ReplayError> {
        (self.observe)(Event::Crashing(at));
        let request = KillRequest { sandbox: self.sandbox.clone(), ..Default::default() };
        self.client.kill(request).await.map_err(cannot("kill the sandbox"))?;

        let start = Instant::now();
        let request = RestoreRequest { sandbox: self.sandbox.clone(), ..Default::default() };
        let restored = self.client.restore(request).await.map_err(cannot("restore the sandbox"))?;
        let (restored, took) = (restored.into_inner(), start.elapsed());

        let turn = restored.turn.unwrap_or_default().turn;
        if turn != self.ended.turn {
            return Err(ReplayError::WrongTurn { restored: turn, durable: self.ended.turn });
        }
        if restored.agent_state != self.ended.state {
            return Err(ReplayError::WrongState(turn));
        }
        self.position = match restored.agent_state {
            Some(state) => serde_json::from_slice(&state).or(Err(ReplayError::WrongState(turn)))?,
            None => Position::default(),
        };
        (self.observe)(Event::Recovered { turn: self.position.turns_done, took });
        Ok(())
    }
}
