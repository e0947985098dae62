//! Puts a sandbox to sleep once nobody uses it, and it does nothing of its own.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{Coordinator, Result, run::Run, sandbox::Sandbox};

/// It is at work if it uses more than one part in this many of a core.
const IDLE_SHARE: u32 = 100;
/// Each try freezes it, and makes its next checkpoint a full one.
const RETRY_PERIOD: Duration = Duration::from_secs(60);

impl Coordinator {
    /// Lasts as long as the instance.
    pub(crate) async fn sleep_when_idle(self: Arc<Self>, sandbox: Arc<Sandbox>, run: Arc<Run>) {
        let Some(period) = sandbox.spec.sleep_after_ms.map(Duration::from_millis) else { return };
        let (mut endings, mut wait) = (sandbox.visits.endings(), period);
        while let Ok(instance) = run.running() {
            let before = instance.cpu_time();
            let its_turn = async {
                tokio::time::sleep(wait).await;
                // It lets the checkpoints that agents wait for go first.
                let job = sandbox.habits.job(Duration::ZERO);
                self.engine.workers.acquire(job, pending()).await;
            };
            let start = Instant::now();
            tokio::select! {
                biased;
                _ = run.stopped() => return,
                _ = endings.changed() => continue,
                () = its_turn => {}
            }
            let is_idle = || -> Result<bool> {
                let used = instance.cpu_time()?.saturating_sub(before?);
                Ok(used <= start.elapsed() / IDLE_SHARE && !instance.is_connected()?)
            };
            if run.board.borrow().last_queued().is_none()
                && let Some(_alone) = sandbox.visits.exclude()
                && is_idle().unwrap_or(false)
                && let Err(error) = self.put_to_sleep(&sandbox).await
            {
                tracing::warn!(sandbox = %sandbox.name, %error, "an idle sandbox stays awake");
                wait = period.max(RETRY_PERIOD);
            }
        }
    }
}
