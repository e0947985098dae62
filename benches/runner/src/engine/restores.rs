//! A turn, a full checkpoint, a crash and a restore, by turns in Turnpoint and in runc.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tokio::time::sleep;
use turnpoint_proto::v1::StatusRequest;

use super::{Bench, MEMORY_MIB, PYTHON, Subject, bash};
use crate::{
    Progress,
    hosts::{Host, Look, StockTemplate, Yard},
    rig::Daemon,
};

const REDIS: Subject = Subject {
    name: "256 MB of redis",
    start: r#"setsid -f redis-server --save '' </dev/null &>/dev/null
        until redis-cli ping &>/dev/null; do sleep 0.05; done
        python3 -c 'import os
for key in range(200000): print("SET", key, os.urandom(500).hex(), end="\r\n")' | redis-cli --pipe"#,
    ask: r#"exec 3<>/dev/tcp/127.0.0.1/6379; printf 'GET 123456\r\n' >&3; read -r size <&3; [[ $size = '$1000'? ]]"#,
};
const NOTHING: Subject = Subject { name: "no process", start: "true", ask: "true" };
/// For what a step leaves going on, such as a lazy restore, to end before the next is timed.
const PAUSE: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Times {
    frozen: Vec<f64>,
    restore: Vec<f64>,
}

impl Bench<'_> {
    pub(super) async fn restores(&mut self) -> Result<()> {
        let (_, plain) = self.origin(0, &[]).await?;
        let (keeper, kept) = self.origin(1, &["--standby-memory", "1G"]).await?;
        let yard = Rc::new(Yard::make(&self.scratches[0].stock(), &self.tools.criu).await?);
        let template = Rc::new(StockTemplate::copy(yard, &plain, MEMORY_MIB).await?);
        for subject in [PYTHON, REDIS, NOTHING] {
            let hosts: [Rc<dyn Host>; 3] = [
                template.clone().start().await?,
                Rc::new(plain.copy().await?),
                Rc::new(kept.copy().await?),
            ];
            for host in &hosts {
                bash(&**host, subject.start).await?;
            }
            let mut times = <[Times; 3]>::default();
            // The first round warms the caches.
            for round in 0..=self.sizes.rounds {
                (self.tell)(Progress::Doing(format!("{}, round {round}", subject.name)));
                for at in [0, 1, 2].map(|step| (round + step) % 3) {
                    let (frozen, restore) = cycle(&*hosts[at], subject, &keeper, at == 2).await?;
                    times[at].frozen.extend((round > 0).then_some(frozen));
                    times[at].restore.extend((round > 0).then_some(restore));
                }
            }
            let ([stock, disk, standby], name) = (times, subject.name);
            self.add(format!("frozen, with {name}"), "ms", "stock", [&disk.frozen, &stock.frozen]);
            for (how, ours) in [("from disk", disk), ("to a standby", standby)] {
                let measure = format!("restore {how}, with {name}");
                self.add(measure, "ms", "stock", [&ours.restore, &stock.restore]);
            }
            for host in hosts {
                host.remove().await?;
            }
        }
        plain.remove().await.and(kept.remove().await)
    }
}

/// Returns the time frozen, and that from the request for a restore to the first answer.
async fn cycle(
    host: &dyn Host,
    subject: Subject,
    keeper: &Daemon,
    is_kept: bool,
) -> Result<(f64, f64)> {
    let status = async || anyhow::Ok(keeper.client().status(StatusRequest {}).await?.into_inner());
    let until_ready = async || {
        // A checkpoint is wished for just after it is durable.
        sleep(Duration::from_millis(20)).await;
        let start = Instant::now();
        while status().await?.standbys_due > 0 {
            ensure!(start.elapsed() < PATIENCE, "the host is too busy to make a standby");
            sleep(Duration::from_millis(20)).await;
        }
        sleep(PAUSE).await;
        Ok(())
    };
    bash(host, &format!("echo $RANDOM >/turn; {}", subject.ask)).await?;
    let saved = host.checkpoint(None, None, Look::None, Duration::ZERO).await?;
    until_ready().await?;
    host.kill().await?;
    while host.is_running().await? {
        sleep(Duration::from_millis(5)).await;
    }
    sleep(PAUSE).await;

    let (used, start) = (status().await?.standbys_used, Instant::now());
    host.restore(None).await?;
    bash(host, subject.ask).await?;
    let restore = start.elapsed();
    ensure!(status().await?.standbys_used == used + u64::from(is_kept), "a standby was not used");
    // A checkpoint waits for all memory.
    host.checkpoint(None, None, Look::None, Duration::ZERO).await?;
    until_ready().await?;
    Ok((saved.record.frozen_ms, restore.as_secs_f64() * 1e3))
}
