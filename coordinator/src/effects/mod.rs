//! Keeps the ledger of what a sandbox does to the world. The rules are the model's; here each ruling is
//! journalled, under the epoch that asked for it, before anyone hears of it.

mod compensation;
mod declared;
mod guarded;
mod outflow;
mod routes;

use std::{collections::BTreeSet, sync::Arc};

pub use compensation::Breakers;
pub use guarded::lull;
pub use outflow::Outflow;
pub use routes::misrouted;
use turnpoint_catalog::{Beside, unix_ms};
use turnpoint_gateway::Response;
use turnpoint_model::{
    Decision, EffectId, EffectKind, EffectState, Entry, Intent, Oversight, Question, Ruling, Scene,
};

use crate::{Coordinator, Error, Result, run::Run, sandbox::Sandbox, to_the_end};

impl Coordinator {
    /// Journals entries, and does what follows from them.
    pub(crate) async fn enter(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        beside: Beside,
        decide: impl FnOnce(&Oversight) -> Result<Vec<Entry>>,
    ) -> Result<()> {
        let entries = self.record_with(sandbox, beside, decide).await?;
        self.make_any_known(sandbox, &entries);
        if !entries.is_empty() {
            self.review_effects(sandbox).await;
        }
        Ok(())
    }

    /// Raises and closes questions, and starts any compensations. What fails is done by the next review.
    pub(crate) async fn review_effects(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if sandbox.minutes.known.borrow().ledger.effects.is_empty() {
            return;
        }
        let head = sandbox.run().board.borrow().head;
        match self.record(sandbox, |known| Ok(known.review(unix_ms(), head))).await {
            Ok(entries) => self.make_any_known(sandbox, &entries),
            Err(error) => {
                tracing::warn!(sandbox = %sandbox.name, %error, "a question about an effect is not on record")
            }
        }
        self.start_compensating(sandbox);
    }

    /// For a daemon that is starting, whose forerunner may have died with a request on the wire.
    pub(crate) async fn take_up_effects(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        let doubted = self.record(sandbox, |known| {
            let effects = known.ledger.effects.iter();
            let open = effects.filter(|(_, it)| {
                it.intent.kind == EffectKind::Guarded && it.state == EffectState::Open
            });
            let why = "the daemon stopped before its response was recorded";
            Ok(open
                .map(|(&effect, _)| Entry::EffectDoubted {
                    effect,
                    why: why.into(),
                    escalates: true,
                })
                .collect())
        });
        if let Err(error) = doubted.await {
            tracing::warn!(sandbox = %sandbox.name, %error, "a doubt about an effect is not on record");
        }
        self.review_effects(sandbox).await;
    }

    /// Answers a question about effects.
    pub(crate) async fn decide_on(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        id: u64,
        decision: Decision,
        mut result: Vec<u8>,
        note: String,
    ) -> Result<()> {
        let (this, mut beside) = (self.clone(), Beside::default());
        let question = open_question(&sandbox.minutes.known.borrow(), id)?;
        match (&question, decision) {
            (&Question::Doubt { effect }, Decision::Done) => {
                if sandbox.minutes.known.borrow().ledger.effects[&effect].intent.kind
                    == EffectKind::Guarded
                {
                    result = Response::vouched(result).for_the_record();
                }
                beside.result = Some((effect, result));
            }
            _ if !result.is_empty() => {
                return Err(Error::Invalid(
                    "only an effect in doubt that is `done` takes a result".into(),
                ));
            }
            (&Question::Compensation { effect }, Decision::Retry) => {
                self.close_breaker(&sandbox, effect)
            }
            _ => {}
        }
        let answer = [decision.name(), &note].into_iter().filter(|it| !it.is_empty());
        let answer = Vec::from_iter(answer).join(": ");
        let resolved = Entry::EscalationResolved { id, answer, decision: Some(decision) };
        to_the_end(async move {
            // The review that would close it may be yet to come.
            let entries = |known: &Oversight| match known.is_moot(&open_question(known, id)?) {
                true => Err(Error::Refused(format!("escalation {id} needs no answer any more"))),
                false => Ok([resolved].into_iter().chain(question.consequence(decision)).collect()),
            };
            this.enter(&sandbox, beside, entries).await
        })
        .await
    }

    async fn rule_on(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        run: &Run,
        intent: &Intent,
        on_the_way: BTreeSet<EffectId>,
        may_ask: impl FnOnce(&Oversight) -> Result<()>,
    ) -> Result<Ruling> {
        let (head, is_denied) = (run.board.borrow().head, sandbox.spec.effects_denied);
        let (scene, mut ruling) =
            (Scene { unix_ms: unix_ms(), head, is_denied, on_the_way }, Ruling::Wait);
        let beside = Beside { epoch: Some(run.lease.epoch), ..Beside::default() };
        self.enter(sandbox, beside, |known| {
            may_ask(known)?;
            let entries;
            (ruling, entries) = known.rule_on(intent, &scene);
            Ok(entries)
        })
        .await?;
        Ok(ruling)
    }

    fn make_any_known(self: &Arc<Self>, sandbox: &Arc<Sandbox>, entries: &[Entry]) {
        for entry in entries {
            if let &Entry::Escalated { id, .. } = entry {
                self.make_known(sandbox, id);
            }
        }
    }
}

pub fn no_such(effect: EffectId) -> Error {
    Error::NotFound(format!("there is no effect {effect}; `turnpoint effects` lists them"))
}

fn open_question(known: &Oversight, id: u64) -> Result<Question> {
    let found = known.questions().find(|it| it.0 == id).map(|it| it.1.clone());
    found.ok_or_else(|| {
        Error::NotFound(format!(
            "there is no open escalation {id}; `turnpoint escalations` lists them"
        ))
    })
}
