//! Takes a job back to the end of a turn, in the way that its policy has.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use turnpoint_proto::v1::Verdict;

use super::{Asked, Player, Position, Purpose, clock::ms};
use crate::{
    hosts::Restored,
    results::{Judgement, RestoreRecord},
    workload::Saves,
};

/// The end of a turn.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub turn: usize,
    pub cut: u64,
}

impl Player<'_> {
    pub(super) fn mark(&self) -> Mark {
        Mark { turn: self.position.turns_done, cut: self.cut }
    }

    pub(super) fn only_has_the_start(&self) -> bool {
        self.part.policy.saves == Saves::OnlyTheStart
    }

    /// After a crash, which leaves nothing of the conversation but what was saved.
    pub(super) async fn recover(&mut self, durable: Mark) -> Result<()> {
        let start = self.clock.now();
        if self.only_has_the_start() {
            self.take_over(self.host.restore(Some(0)).await?)?;
            self.asked = Asked::default();
            self.play_to(durable.turn).await?;
            return self.judge_replay(durable, start).await;
        }
        let recovered = async {
            let restored = self.host.restore(None).await.context("cannot recover")?;
            // A checkpoint may have become durable just as the crash came.
            let landed = position(&restored)?.turns_done;
            ensure!(
                (durable.turn..=durable.turn + 1).contains(&landed),
                "it came back at turn {landed}, though turn {} was durable",
                durable.turn
            );
            Ok(restored)
        };
        let restored = recovered.await.map_err(|error| self.not_restored(durable, error))?;
        self.arrive(restored, start)?;
        let landed = self.position.turns_done;
        for row in self.record.turns.iter_mut().filter(|row| row.turn > landed) {
            row.is_lost = true;
        }
        Ok(())
    }

    /// By choice, so the model's answers up to there are still at hand.
    pub(super) async fn rewind(&mut self, to: Mark) -> Result<()> {
        let start = self.clock.now();
        if self.only_has_the_start() {
            self.take_over(self.host.restore(Some(0)).await?)?;
            self.redo_calls(to.turn).await?;
            self.judge_replay(to, start).await?;
        } else {
            let restored = self.host.restore(Some(to.cut)).await.context("cannot rewind");
            let restored = restored.map_err(|error| self.not_restored(to, error))?;
            self.arrive(restored, start)?;
        }
        self.asked = Asked::default();
        Ok(())
    }

    pub(super) async fn redo_calls(&mut self, last: usize) -> Result<()> {
        while self.position.turns_done < last {
            let now = self.clock.now();
            self.asked = Asked { turn: self.position.turns_done + 1, from: now, until: now };
            self.act().await?;
            self.position.turns_done += 1;
        }
        Ok(())
    }

    pub(super) fn arrive(&mut self, mut restored: Restored, start: Duration) -> Result<()> {
        let differences = restored.differences.take();
        ensure!(
            differences.is_some() || self.part.purpose == Purpose::Timing,
            "the oracle could not read the sandbox; set `oracle = false` to do without"
        );
        self.take_over(restored)?;
        self.record_restore(start, differences);
        Ok(())
    }

    /// From here on the agent knows only what the restore handed back.
    pub(super) fn take_over(&mut self, restored: Restored) -> Result<()> {
        self.clock.excuse(restored.oracle);
        self.position = position(&restored)?;
        if matches!(self.part.policy.saves, Saves::Always(Verdict::None | Verdict::Filesystem)) {
            self.position.memory.forget_processes();
        }
        (self.cut, self.is_later) = (restored.id, true);
        Ok(())
    }

    /// It counts as inexact, with or without the oracle.
    pub(super) fn not_restored(&mut self, to: Mark, error: anyhow::Error) -> anyhow::Error {
        self.record
            .judgements
            .push(Judgement { turn: to.turn, differences: vec![crate::run::describe(&error)] });
        error
    }

    async fn judge_replay(&mut self, first: Mark, start: Duration) -> Result<()> {
        let (end, mut differences) = (self.clock.now(), None);
        if self.part.purpose != Purpose::Timing {
            differences = Some(self.host.compare(first.cut).await?);
            self.clock.set_back(end);
        }
        self.record_restore(start, differences);
        Ok(())
    }

    pub(super) fn record_restore(&mut self, start: Duration, differences: Option<Vec<String>>) {
        self.record.restores.push(RestoreRecord {
            turn: self.position.turns_done,
            from_ms: ms(start),
            restore_ms: ms(self.clock.now().saturating_sub(start)),
        });
        let turn = self.position.turns_done;
        self.record
            .judgements
            .extend(differences.map(|differences| Judgement { turn, differences }));
    }
}

fn position(restored: &Restored) -> Result<Position> {
    let state = restored.agent_state.as_deref().map(serde_json::from_slice).transpose();
    Ok(state.context("the agent's state came back damaged")?.unwrap_or_default())
}
