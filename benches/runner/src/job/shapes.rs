//! The ways in which a job goes through its trace.

use anyhow::{Context, Result};
use futures_util::future::join_all;

use super::{Player, Purpose, restores::Mark};
use crate::workload::{Saves, Shape};

impl<'a> Player<'a> {
    pub(super) async fn play_shape(&mut self) -> Result<()> {
        let turns = self.trace().turns.len();
        match (self.part.settings.shape, self.part.script.fault) {
            _ if self.part.policy.saves == Saves::Never => {}
            (Shape::Replay, None) => {}
            (Shape::Replay, Some(fault)) => self.play_with(fault).await?,
            (Shape::Search, _) => self.search(turns).await?,
            (Shape::Rollouts, _) => return self.roll_out(turns).await,
        }
        self.play_out(turns).await
    }

    async fn play_out(&mut self, turns: usize) -> Result<()> {
        if self.part.purpose == Purpose::Judging { Ok(()) } else { self.play_to(turns).await }
    }

    /// From every `depth`-th turn, plays the next `depth` once for each branch, and keeps the last.
    async fn search(&mut self, turns: usize) -> Result<()> {
        let (depth, branches) = (self.part.settings.depth, self.part.settings.branches);
        for node in (depth..turns).step_by(depth) {
            let mark = self.reach_mark(node).await?;
            for branch in 1..branches {
                self.branch = branch;
                self.play_to(turns.min(node + depth)).await?;
                // The model looks at where that led.
                self.hear().await;
                self.rewind(mark).await?;
            }
            self.branch = 0;
        }
        Ok(())
    }

    /// Plays a prefix, and then the rest in several forks at once.
    async fn roll_out(&mut self, turns: usize) -> Result<()> {
        let prefix = (turns as f64 * self.part.settings.prefix).round() as usize;
        let mark = self.reach_mark(prefix.min(turns - 1).max(1)).await?;
        let this = &*self;
        let forks = join_all((1..=this.part.settings.branches).map(|branch| async move {
            let mut fork = this.fork(mark, branch).await?;
            let played = fork.catch_up_and_play(mark, turns).await;
            fork.note(played);
            anyhow::Ok(fork)
        }));
        let mut failed = Ok(());
        for fork in forks.await {
            match fork {
                Ok(fork) => self.forks.push(fork),
                Err(error) => failed = Err(self.not_restored(mark, error)),
            }
        }
        failed
    }

    async fn reach_mark(&mut self, turn: usize) -> Result<Mark> {
        self.to_judge.insert(turn);
        self.play_to(turn).await.map(|()| self.mark())
    }

    async fn fork(&self, mark: Mark, branch: usize) -> Result<Player<'a>> {
        let start = self.clock.now();
        let (host, restored) = self
            .host
            .fork(if self.only_has_the_start() { 0 } else { mark.cut })
            .await
            .context("cannot fork")?;
        let mut fork =
            Self { clock: self.clock, asked: self.asked, branch, ..Self::new(self.part, host)? };
        if self.only_has_the_start() {
            fork.take_over(restored)?;
        } else {
            fork.arrive(restored, start)?;
        }
        Ok(fork)
    }

    async fn catch_up_and_play(&mut self, mark: Mark, turns: usize) -> Result<()> {
        if self.only_has_the_start() {
            let start = self.clock.now();
            self.redo_calls(mark.turn).await?;
            // The fingerprint is another sandbox's.
            self.record_restore(start, None);
        }
        self.play_out(turns).await
    }
}
