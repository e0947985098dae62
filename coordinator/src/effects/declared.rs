//! Effects that a runtime declares, does itself, and reports on.

use std::sync::Arc;

use turnpoint_catalog::Beside;
use turnpoint_model::{
    AgentId, EffectId, EffectKind, EffectState, Entry, Epoch, Intent, Oversight, Ruling, excerpt,
};

use super::no_such;
use crate::{Coordinator, Error, Result, commands::Caller, sandbox::Sandbox, to_the_end};

impl Coordinator {
    /// It passes the gate, so that the effect is after the agent's last cut.
    pub(crate) async fn declare(
        self: &Arc<Self>,
        caller: &Caller,
        intent: Intent,
    ) -> Result<Ruling> {
        loop {
            let mut news = caller.sandbox.minutes.known.subscribe();
            let (this, admission, intent) =
                (self.clone(), self.admit(caller).await?, intent.clone());
            let Caller { sandbox, run, agent, seat } = caller.clone();
            let ruled = to_the_end(async move {
                let _admission = admission;
                this.rule_on(&sandbox, &run, &intent, Default::default(), |known| {
                    seated(known, &agent, seat)
                })
                .await
            });
            match ruled.await? {
                Ruling::Wait => {}
                ruling => return Ok(ruling),
            }
            tokio::select! {
                _ = news.changed() => {}
                stopped = caller.run.stopped() => return Err(stopped),
            }
        }
    }

    /// `happened` is `None` if that is not known, and `result` then says why.
    pub(crate) async fn finish(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        (agent, seat): (AgentId, u64),
        (effect, epoch): (EffectId, Epoch),
        happened: Option<bool>,
        result: Vec<u8>,
    ) -> Result<()> {
        let (this, said) = (self.clone(), excerpt(&result, 500));
        let result = (happened == Some(true)).then_some((effect, result));
        let beside = Beside { epoch: Some(epoch), result, logged: None };
        let entries = move |known: &Oversight| {
            use EffectState::*;
            seated(known, &agent, Some(seat))?;
            let record = known.ledger.effects.get(&effect).ok_or_else(|| no_such(effect))?;
            let (kind, ended) =
                (record.intent.kind, |happened| Entry::EffectEnded { effect, happened });
            let doubted = |why| Entry::EffectDoubted {
                effect,
                why,
                escalates: kind != EffectKind::Idempotent,
            };
            Ok(match (&record.state, happened) {
                _ if kind == EffectKind::Guarded => {
                    return Err(Error::Invalid(format!(
                        "effect {effect} is a guarded one; resolve its escalation"
                    )));
                }
                (Open, Some(true)) => vec![ended(true), Entry::EffectDelivered { effect }],
                // Its agent may have moved on, so it is owed until its key is declared again.
                (InDoubt { .. } | NotDone, Some(true)) => vec![ended(true)],
                (Open, _) if kind == EffectKind::Read => vec![ended(false)],
                (Open, Some(false)) if known.ledger.was_retried(effect) => {
                    vec![doubted("a retry failed, and the first attempt has no result".into())]
                }
                (Open | InDoubt { .. }, Some(false)) => vec![ended(false)],
                (Open, None) => {
                    vec![doubted(format!("its runtime does not know its outcome: {said}"))]
                }
                (Done | Compensating(_) | Compensated, Some(false)) => {
                    return Err(Error::Refused(format!(
                        "effect {effect} is on record as having happened"
                    )));
                }
                _ => Vec::new(),
            })
        };
        to_the_end(async move { this.enter(&sandbox, beside, entries).await }).await
    }
}

fn seated(known: &Oversight, agent: &AgentId, seat: Option<u64>) -> Result<()> {
    seat.is_none_or(|seat| seat == known.seat(agent)).then_some(()).ok_or(Error::Fenced)
}
