//! The same turn and restore in an old sandbox and a young one, and beside many sleepers and few.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Bench, PYTHON, bash};
use crate::{
    Progress,
    hosts::{Host, Look, Ours},
};

const FEW: usize = 10;

impl Bench<'_> {
    pub(super) async fn scale(&mut self) -> Result<()> {
        let ((crowded, origin), (quiet, other)) =
            (self.origin(0, &[]).await?, self.origin(1, &[]).await?);
        for origin in [&origin, &other] {
            bash(origin, PYTHON.start).await?;
            turn(origin).await?;
        }
        let (many, old) = (self.sizes.many, origin.copy().await?);
        for done in 0..many {
            (self.tell)(Progress::Doing(format!("turn {done}")));
            turn(&old).await?;
        }
        let young = other.copy().await?;
        for _ in 0..FEW {
            turn(&young).await?;
        }
        self.compare(&format!("after {many} turns"), "after 10", [&old, &young]).await?;
        old.remove().await.and(young.remove().await)?;

        for (origin, count) in [(&origin, many), (&other, FEW)] {
            for done in 0..count {
                (self.tell)(Progress::Doing(format!("{done} sandboxes are asleep")));
                let sleeper = origin.copy().await?;
                turn(&sleeper).await?;
                sleeper.sleep().await?;
            }
        }
        let (case, against) = (format!("beside {many} sleeping sandboxes"), "beside 10");
        self.compare(&case, against, [&origin.copy().await?, &other.copy().await?]).await?;
        let [ours, baseline] =
            [crowded.usage()?, quiet.usage()?].map(|it| [it.peak_bytes as f64 / 1e6]);
        self.add(format!("the daemon's peak, {case}"), "MB", against, [&ours, &baseline]);
        Ok(())
    }

    async fn compare(&mut self, case: &str, against: &str, hosts: [&Ours; 2]) -> Result<()> {
        let [mut turns, mut restores] = <[[Vec<f64>; 2]; 2]>::default();
        for round in 0..self.sizes.rounds {
            for at in [round % 2, 1 - round % 2] {
                turns[at].push(turn(hosts[at]).await?);
                hosts[at].kill().await?;
                let start = Instant::now();
                hosts[at].restore(None).await?;
                bash(hosts[at], PYTHON.ask).await?;
                restores[at].push(start.elapsed().as_secs_f64() * 1e3);
            }
        }
        for (what, [ours, baseline]) in [("a turn", turns), ("a restore", restores)] {
            self.add(format!("{what}, {case}"), "ms", against, [&ours, &baseline]);
        }
        Ok(())
    }
}

/// From its command's start until its full checkpoint is durable, in milliseconds.
async fn turn(host: &Ours) -> Result<f64> {
    let start = Instant::now();
    bash(host, &format!("echo $RANDOM >/turn; {}", PYTHON.ask)).await?;
    host.checkpoint(None, None, Look::None, Duration::ZERO).await?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
