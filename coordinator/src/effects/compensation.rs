//! Runs a sandbox's compensations in it, one at a time. Each attempt is a command with a request id of its
//! own, so a daemon that starts in the middle of one rejoins it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use turnpoint_catalog::Beside;
use turnpoint_engine::random;
use turnpoint_model::{AgentId, Breaker, Compensation, Effect, EffectId, Entry, Question, excerpt};
use turnpoint_proto::v1::ExecRequest;

use crate::{
    Coordinator, Error, Result,
    api::order,
    commands::{Caller, Event},
    requests::Stamp,
    run::Run,
    sandbox::Sandbox,
};

const AGENT: &str = "compensation";
const MAX_RESULT_BYTES: usize = 100 << 10;
/// Of the end of its output.
const NOTED_BYTES: usize = 500;
/// Between two looks at a sandbox that cannot run one, or at an open breaker.
const PERIOD: Duration = Duration::from_millis(250);

/// By group; effects with none have their sandbox's.
#[derive(Default)]
pub struct Breakers(Mutex<HashMap<String, Breaker>>);

impl Coordinator {
    pub(super) fn start_compensating(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if !is_due(sandbox) {
            return;
        }
        let (this, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            while is_due(&sandbox)
                && let Ok(_alone) = sandbox.compensating.try_lock()
            {
                while is_due(&sandbox) {
                    if sandbox.run().is_superseded() {
                        return;
                    }
                    if let Err(error) = this.compensate_next(&sandbox).await {
                        tracing::debug!(sandbox = %sandbox.name, %error, "a compensation waits");
                        sleep(PERIOD).await;
                    }
                }
            }
        });
    }

    /// Waits until none can run. Returns the escalation that the rest wait for, if any do.
    pub(crate) async fn compensated(&self, sandbox: &Sandbox) -> Result<Option<u64>> {
        let mut news = sandbox.minutes.known.subscribe();
        loop {
            {
                let known = news.borrow_and_update();
                let Some((effect, ..)) = known.ledger.next_compensation() else { return Ok(None) };
                if let Some(id) = known.asking(&Question::Compensation { effect }) {
                    return Ok(Some(id));
                }
            }
            sandbox.minutes.refuse_if_escalated().and(self.refuse_if_drained())?;
            let run = sandbox.recovered().await;
            if !run.is_asleep()
                && let Err(error) = run.running()
                && !sandbox.run().is_recovering()
                && Arc::ptr_eq(&run, &sandbox.run())
            {
                return Err(error);
            }
            let _ = timeout(PERIOD, news.changed()).await;
        }
    }

    pub(super) fn close_breaker(&self, sandbox: &Sandbox, effect: EffectId) {
        let name = breaker_of(sandbox, &sandbox.minutes.known.borrow().ledger.effects[&effect]);
        self.breakers.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&name);
    }

    fn with_breaker(
        &self,
        sandbox: &Sandbox,
        effect: &Effect,
        step: fn(&mut Breaker, Instant) -> bool,
    ) -> bool {
        let mut breakers = self.breakers.0.lock().unwrap_or_else(PoisonError::into_inner);
        step(breakers.entry(breaker_of(sandbox, effect)).or_default(), Instant::now())
    }

    async fn compensate_next(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let next = sandbox
            .minutes
            .known
            .borrow()
            .ledger
            .next_compensation()
            .map(|it| (it.0, it.1.clone(), it.2.clone()));
        let Some((id, mut effect, progress)) = next.filter(|it| !it.2.is_stuck) else {
            return Ok(());
        };
        let plan = effect.intent.compensation.clone().ok_or_else(|| super::no_such(id))?;
        let failures = progress.failures.len() as u32;
        if progress.running.is_none() {
            sleep(plan.wait(failures, random::<1>()[0])).await;
            if !self.with_breaker(sandbox, &effect, Breaker::admits) {
                return Err(Error::Refused("its breaker is open".into()));
            }
        }
        let _visit = self.visit(sandbox).await?;
        let run = sandbox.recovered().await;
        let epoch = run.running().map(|_| run.lease.epoch)?;
        if progress.running.is_none() {
            let beside = Beside { epoch: Some(epoch), ..Beside::default() };
            let started = self.record_with(sandbox, beside, |known| {
                // A newer one may have been ordered during the wait.
                let is_next = known.ledger.next_compensation().is_some_and(|it| it.0 == id);
                Ok(Vec::from_iter(
                    is_next.then_some(Entry::CompensationStarted { effect: id, epoch }),
                ))
            });
            if started.await?.is_empty() {
                return Ok(());
            }
            effect.runs += 1;
        }
        let failed = |why, is_last| Entry::CompensationFailed { effect: id, why, is_last };
        let mut entries = Vec::new();
        if progress.running.is_some_and(|it| it != epoch) {
            entries.push(failed(
                "the sandbox was restored while it ran, so it may have worked".into(),
                true,
            ));
        } else if let Some(why) = self.attempt(sandbox, run, id, &effect, &plan).await? {
            entries.push(failed(why, failures + 1 >= plan.attempts));
            let has_opened = self.with_breaker(sandbox, &effect, Breaker::failed);
            entries
                .extend(has_opened.then_some(Entry::BreakerOpened { group: effect.intent.group }));
        } else {
            self.close_breaker(sandbox, id);
            entries.push(Entry::Compensated { effect: id });
        }
        self.enter(sandbox, Beside::default(), |_| Ok(entries)).await
    }

    /// Returns why it failed, if it did.
    async fn attempt(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: Arc<Run>,
        id: EffectId,
        effect: &Effect,
        plan: &Compensation,
    ) -> Result<Option<String>> {
        let result = String::from_utf8(self.catalog.result(&sandbox.key, id).await?).ok();
        let result = result.filter(|it| it.len() <= MAX_RESULT_BYTES && !it.contains('\0'));
        let given = [
            ("KEY", Some(effect.intent.key.clone())),
            ("ARGUMENTS", Some(effect.intent.arguments.clone())),
            ("RESULT", result),
        ];
        let environment = given
            .into_iter()
            .filter_map(|(name, value)| Some((format!("TURNPOINT_EFFECT_{name}"), value?)));
        let request = ExecRequest {
            argv: vec!["/bin/sh".into(), "-c".into(), plan.script.clone()],
            environment: environment.collect(),
            timeout_ms: plan.timeout_ms,
            ..ExecRequest::default()
        };
        let stamp = Stamp::of(&format!("compensation-{id}-{}", effect.runs), &request)?;
        let caller =
            Caller { sandbox: sandbox.clone(), run, agent: AgentId(AGENT.into()), seat: None };
        let _no_cut = sandbox.undoing.lock().await;
        let mut events = match self.exec(caller, order(request)?, stamp).await {
            // The daemon died before the shim had it, or the shim has no room for it.
            Err(Error::NotFound(_)) => return Ok(Some("it was never started".into())),
            events => events?,
        };
        let mut said = Vec::new();
        loop {
            match events.next().await?.ok_or_else(Error::superseded)? {
                Event::Output { data, .. } => said.extend(data),
                Event::Exit(result) => {
                    let said = excerpt(said.trim_ascii(), NOTED_BYTES);
                    return Ok((result.code != 0).then(|| format!("exit {}: {said}", result.code)));
                }
            }
            said.drain(..said.len().saturating_sub(NOTED_BYTES));
        }
    }
}

fn is_due(sandbox: &Sandbox) -> bool {
    sandbox.minutes.known.borrow().ledger.next_compensation().is_some_and(|it| !it.2.is_stuck)
}

fn breaker_of(sandbox: &Sandbox, effect: &Effect) -> String {
    match &*effect.intent.group {
        "" => sandbox.key.id.to_string(),
        group => format!("{}/{group}", sandbox.key.tenant.0),
    }
}
