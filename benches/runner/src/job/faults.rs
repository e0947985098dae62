//! The faults. Each strikes in a turn that has not begun yet, or in the wait before it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use turnpoint_proto::v1::ExecRequest;

use super::{Player, clock::ms};
use crate::{hosts::own_command, plan::Fault, results::FaultRecord, workload::FaultKind};

/// A fault in a call strikes within this long, or else as the turn's last call returns.
const CALL_SPAN: Duration = Duration::from_millis(100);
/// Makes init the kernel's first choice, and then takes memory until the kernel chooses it. Two
/// processes share the memory, because one that held all of it would score as high as init.
const HOG: &str = "echo 1000 >/proc/1/oom_score_adj && \
                   while :; do tail /dev/zero & tail /dev/zero; wait; done";
const HOG_PATIENCE: Duration = Duration::from_secs(120);

impl Player<'_> {
    pub(super) async fn play_with(&mut self, fault: Fault) -> Result<()> {
        let Fault { kind, turn, lateness } = fault;
        if kind != FaultKind::Daemon {
            self.to_judge.insert(turn - 1);
        }
        self.play_to(turn - 1).await?;
        let mut durable = self.mark();
        if kind == FaultKind::Wait {
            let (now, until) = (self.clock.now(), self.ask(self.clock.now()));
            self.clock.reach(now + until.saturating_sub(now).mul_f64(lateness)).await;
        } else {
            self.hear().await;
        }

        let notice = Duration::from_secs_f64(self.part.settings.notice);
        let mut is_dead = false;
        match kind {
            FaultKind::Wait => {}
            FaultKind::Daemon => return self.lose_daemon(fault).await,
            FaultKind::Call => _ = self.act_within(CALL_SPAN.mul_f64(lateness)).await?,
            FaultKind::Oom => {
                self.act().await?;
                self.run_out_of_memory().await?;
                is_dead = true;
            }
            FaultKind::Checkpoint | FaultKind::Preempt => {
                let (start, is_noticed) = (self.clock.now(), kind == FaultKind::Preempt);
                if self.act_within(if is_noticed { notice } else { Duration::MAX }).await?
                    && !self.only_has_the_start()
                {
                    let left = notice.saturating_sub(self.clock.now() - start);
                    // The last checkpoint is the best guess at how long this one will take.
                    if self
                        .kill_in_checkpoint(if is_noticed {
                            left
                        } else {
                            self.cut_took.mul_f64(lateness)
                        })
                        .await?
                    {
                        durable = self.mark();
                    }
                    is_dead = true;
                }
            }
        }
        self.record.fault = Some(FaultRecord { kind, turn, at_ms: ms(self.clock.now()) });
        if !is_dead {
            self.host.kill().await?;
        }
        if self.only_has_the_start() && kind != FaultKind::Wait {
            self.last_row().is_lost = true;
        }
        self.recover(durable).await
    }

    /// Says whether the calls ended in time.
    async fn act_within(&mut self, time: Duration) -> Result<bool> {
        let start = self.clock.now();
        let ended = timeout(time, self.act()).await.ok().transpose()?.is_some();
        self.last_row().calls_ms = ms(self.clock.now() - start);
        Ok(ended)
    }

    /// Kills after `delay`, or once the checkpoint is durable. Says whether it became so.
    async fn kill_in_checkpoint(&mut self, delay: Duration) -> Result<bool> {
        self.to_judge.insert(self.position.turns_done + 1);
        let (host, ended, start, oracle) =
            (self.host.clone(), Notify::new(), self.clock.now(), self.cut_oracle);
        let saving = async {
            let saved = self.save().await;
            ended.notify_one();
            saved
        };
        let killing = async {
            let is_early = timeout(delay + oracle, ended.notified()).await.is_err();
            host.kill().await.map(|()| is_early)
        };
        match tokio::join!(saving, killing) {
            (Err(_), Ok(true)) => {
                self.clock.excuse(oracle.min(self.clock.now() - start));
                Ok(false)
            }
            (saved, killed) => saved.and(killed).map(|_| true),
        }
    }

    /// The time that it takes to fill the memory is no policy's fault.
    async fn run_out_of_memory(&mut self) -> Result<()> {
        let (start, began) = (self.clock.now(), Instant::now());
        let argv = ["bash", "-c", HOG].map(String::from).into();
        let hog = ExecRequest {
            argv,
            timeout_ms: HOG_PATIENCE.as_millis() as u64,
            ..ExecRequest::default()
        };
        let _ = own_command(&*self.host, hog).await;
        while self.host.is_running().await? {
            ensure!(
                began.elapsed() < HOG_PATIENCE,
                "running out of memory did not end the sandbox"
            );
            sleep(Duration::from_millis(5)).await;
        }
        self.clock.set_back(start);
        Ok(())
    }

    /// The sandbox lives on, and each call is made again under its request id. runc has no daemon.
    async fn lose_daemon(&mut self, Fault { kind, turn, lateness }: Fault) -> Result<()> {
        let (part, delay) = (self.part, CALL_SPAN.mul_f64(lateness));
        self.record.fault = Some(FaultRecord { kind, turn, at_ms: ms(self.clock.now() + delay) });
        self.is_later = true;
        let (ended, acting) = (Notify::new(), self.act());
        let killing = async {
            let _ = timeout(delay, ended.notified()).await;
            if part.policy.is_stock { Ok(()) } else { part.daemon.kill_and_restart().await }
        };
        let (acted, killed) = tokio::join!(async { (acting.await, ended.notify_one()).0 }, killing);
        killed.and(acted)?;
        self.save().await
    }
}
