//! Answers the gateway's guarded requests: by sending one, from the record, or not yet.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::{MutexGuard, Semaphore},
    time::{Instant, sleep, timeout_at},
};
use turnpoint_catalog::Beside;
use turnpoint_gateway::{GUARD_SOCKET, Plea, Response, Unanswered, Verdict};
use turnpoint_model::{EffectId, Entry, Ruling};
use turnpoint_wire::frame;

use crate::{Coordinator, Result, run::Run, sandbox::Sandbox};

/// Each holds its body in memory. More wait in the kernel's queue.
const MAX_AT_ONCE: usize = 128;
const LULL_PATIENCE: Duration = Duration::from_secs(5);

/// Gives a request that is under way some time to be answered, and its client to read that. If its
/// connection ended sooner it would stay owed, and hold up every later one. No other is sent meanwhile.
pub async fn lull<'a>(sandbox: &'a Sandbox, run: &Run) -> Option<MutexGuard<'a, ()>> {
    let deadline = Instant::now() + LULL_PATIENCE;
    let alone = timeout_at(deadline, sandbox.guarding.lock()).await.ok()?;
    let is_quiet = || run.outflow.on_the_way().is_empty();
    while !is_quiet() && Instant::now() < deadline {
        sleep(Duration::from_millis(10)).await;
    }
    Some(alone)
}

impl Coordinator {
    /// For as long as the instance runs.
    pub(super) async fn guard(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        run: Arc<Run>,
    ) -> io::Result<()> {
        let directory = File::open(self.engine.store.state.instance(run.instance))?;
        let address = format!("/proc/self/fd/{}/{GUARD_SOCKET}", directory.as_raw_fd());
        let _ = fs::remove_file(&address);
        let (listener, room) =
            (UnixListener::bind(address)?, Arc::new(Semaphore::new(MAX_AT_ONCE)));
        loop {
            let (room, accepted) = tokio::select! {
                _ = run.stopped() => return Ok(()),
                next = async { (room.clone().acquire_owned().await, listener.accept().await) } => next,
            };
            let Ok((gateway, _)) = accepted else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (this, sandbox, run) = (self.clone(), sandbox.clone(), run.clone());
            tokio::spawn(async move { this.hear(&sandbox, &run, gateway).await.map(|()| room) });
        }
    }

    async fn hear(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: &Run,
        mut gateway: UnixStream,
    ) -> io::Result<()> {
        let plea = frame::receive(&mut gateway).await?;
        let verdict = self.judge(sandbox, run, &plea, &mut gateway).await.unwrap_or_else(|error| {
            Some(Verdict::of(&Response::refusal(503, &error.to_string()), None))
        });
        let Some(verdict) = verdict else { return Ok(()) };
        drop(plea);
        // Either fails once the client has gone.
        if frame::send(&mut gateway, &verdict).await.is_ok() {
            let _ = gateway.read_u8().await;
        }
        run.outflow.on_the_way().retain(|it| Some(*it) != verdict.effect);
        Ok(())
    }

    /// `None` if the client gives up while it is held.
    async fn judge(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: &Run,
        plea: &Plea,
        gateway: &mut UnixStream,
    ) -> Result<Option<Verdict>> {
        let intent = plea.intent();
        loop {
            sandbox.tenancy.leased().await?;
            let alone = sandbox.guarding.lock().await;
            // In this order: one that is no longer on its way has its note in the log.
            let on_the_way = &*run.outflow.on_the_way() | &plea.on_the_way;
            self.collect_notes(sandbox, run).await?;
            let mut news = sandbox.minutes.known.subscribe();
            let is_present = |_: &_| run.running().map(drop);
            let verdict = match self.rule_on(sandbox, run, &intent, on_the_way, is_present).await? {
                Ruling::GoAhead(effect) => self.send(sandbox, plea, effect).await?,
                Ruling::Done(effect) => {
                    let response = self.catalog.result(&sandbox.key, effect).await?.into();
                    Verdict { response, effect: Some(effect) }
                }
                Ruling::Refused(why) => Verdict::of(&Response::refusal(403, &why), None),
                _ => {
                    drop(alone);
                    tokio::select! {
                        _ = news.changed() => continue,
                        _ = gateway.read_u8() => return Ok(None),
                    }
                }
            };
            let is_there =
                gateway.try_read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
            run.outflow.on_the_way().extend(verdict.effect.filter(|_| is_there));
            return Ok(Some(verdict));
        }
    }

    /// The outcome is recorded whatever has become of the instance, since it is a fact.
    async fn send(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        plea: &Plea,
        effect: EffectId,
    ) -> Result<Verdict> {
        let (answer, mut result) = (plea.send(|| sandbox.tenancy.is_leased()).await, None);
        let doubted = |why| Entry::EffectDoubted { effect, why, escalates: true };
        let entry = match &answer {
            Ok(response) if response.status < 400 => {
                result = Some((effect, response.for_the_record()));
                Entry::EffectEnded { effect, happened: true }
            }
            Ok(Response { status: status @ 500.., .. }) => {
                doubted(format!("the endpoint answered {status}"))
            }
            Ok(_) | Err(Unanswered::NotSent(_)) => Entry::EffectEnded { effect, happened: false },
            Err(Unanswered::NoAnswer(why)) => {
                doubted(format!("the endpoint gave no answer: {why}"))
            }
        };
        let effect = result.is_some().then_some(effect);
        let beside = || Beside { result: result.clone(), ..Beside::default() };
        sandbox
            .tenancy
            .outlast(|| self.enter(sandbox, beside(), |_| Ok(vec![entry.clone()])))
            .await?;
        Ok(Verdict::of(&answer.unwrap_or_else(|failure| failure.response()), effect))
    }
}
