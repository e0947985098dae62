//! The `Effects` service.

use std::ops::Bound::{Excluded, Unbounded};

use tonic::{Request, Response};
use turnpoint_catalog::Beside;
use turnpoint_engine::random;
use turnpoint_model::{
    Approval, CallId, Decision, Effect, EffectId, EffectKind, Entry, Epoch, Ledger, Question,
    RouteError, Ruling,
};
use turnpoint_proto::v1::{self, effects_server::Effects};

use super::{
    check,
    service::{Answer, Service},
};
use crate::{
    Error, Result,
    effects::{misrouted, no_such},
    lifecycle::MAX_LISTED,
    to_the_end,
};

const MAX_APPROVALS: usize = 100_000;
const SHOWN_CHARACTERS: usize = 1000;

impl Service {
    async fn change(
        &self,
        v1::EffectsRequest { sandbox, agent, effects }: v1::EffectsRequest,
        change: fn(&Ledger, &[EffectId]) -> std::result::Result<Entry, RouteError>,
    ) -> Result<()> {
        let (this, sandbox) = (self.0.clone(), self.find(&sandbox)?);
        self.seated(&sandbox, &agent)?;
        let effects = Vec::from_iter(effects.into_iter().map(EffectId));
        to_the_end(async move {
            this.enter(&sandbox, Beside::default(), |known| {
                let ledger = &known.ledger;
                if let Some(&unknown) = effects.iter().find(|id| !ledger.effects.contains_key(id)) {
                    return Err(no_such(unknown));
                }
                let entry = change(ledger, &effects).map_err(|error| misrouted(ledger, error))?;
                Ok(Vec::from_iter(
                    effects.iter().any(|id| ledger.effects[id].may_stand()).then_some(entry),
                ))
            })
            .await
        })
        .await
    }
}

#[tonic::async_trait]
impl Effects for Service {
    async fn declare(&self, request: Request<v1::DeclareRequest>) -> Answer<v1::DeclareResponse> {
        let request = request.into_inner();
        let (caller, _visit) = self.caller(&request.sandbox, &request.agent).await?;
        let (sandbox, intent) = (&caller.sandbox, check::intent(request, caller.agent.clone())?);
        let mut answer =
            v1::DeclareResponse { epoch: caller.run.lease.epoch.0, ..Default::default() };
        let (ruling, effect) = match self.0.declare(&caller, intent).await? {
            Ruling::GoAhead(effect) => (v1::Ruling::GoAhead, effect),
            Ruling::Done(effect) => {
                answer.result =
                    self.0.catalog.result(&sandbox.key, effect).await.map_err(Error::from)?;
                (v1::Ruling::Done, effect)
            }
            Ruling::InDoubt(effect) => {
                answer.escalation =
                    sandbox.minutes.known.borrow().asking(&Question::Doubt { effect });
                (v1::Ruling::InDoubt, effect)
            }
            Ruling::Held(id) => {
                answer.escalation = Some(id);
                (v1::Ruling::Held, EffectId(0))
            }
            Ruling::Wait => (v1::Ruling::Held, EffectId(0)),
            Ruling::Refused(why) => return Err(Error::Refused(why).into()),
            Ruling::Conflict(effect) => {
                let why = format!(
                    "that key is effect {effect}'s, which has other arguments, or another kind or group"
                );
                return Err(Error::Invalid(why).into());
            }
        };
        Ok(Response::new(v1::DeclareResponse { ruling: ruling.into(), effect: effect.0, ..answer }))
    }

    async fn finish(&self, request: Request<v1::FinishRequest>) -> Answer<v1::Effect> {
        let v1::FinishRequest { sandbox, agent, effect, epoch, outcome, result } =
            request.into_inner();
        let (sandbox, id) = (self.find(&sandbox)?, EffectId(effect));
        let happened = match v1::Outcome::try_from(outcome) {
            Ok(v1::Outcome::Done) => Some(true),
            Ok(v1::Outcome::NotDone) => Some(false),
            _ => None,
        };
        let is_in_doubt =
            |it: &Effect| matches!(it.state, turnpoint_model::EffectState::InDoubt { .. });
        let settles =
            sandbox.minutes.known.borrow().ledger.effects.get(&id).is_some_and(is_in_doubt);
        self.1.only_if(
            !(self.1.is_an_agents() && settles && happened == Some(false)),
            "clear an effect that is in doubt",
        )?;
        let (agent, result) = (check::seated(&agent)?, check::result(result)?);
        self.0.finish(sandbox.clone(), agent, (id, Epoch(epoch)), happened, result).await?;
        let effect = shown(id, &sandbox.minutes.known.borrow().ledger.effects[&id]);
        Ok(Response::new(effect))
    }

    async fn get_effect(
        &self,
        request: Request<v1::GetEffectRequest>,
    ) -> Answer<v1::GetEffectResponse> {
        let (sandbox, id) =
            (self.find(&request.get_ref().sandbox)?, EffectId(request.get_ref().effect));
        let whole =
            |it: &Effect| v1::Effect { arguments: it.intent.arguments.clone(), ..shown(id, it) };
        let effect = sandbox
            .minutes
            .known
            .borrow()
            .ledger
            .effects
            .get(&id)
            .map(whole)
            .ok_or_else(|| no_such(id))?;
        let result = self.0.catalog.result(&sandbox.key, id).await.map_err(Error::from)?;
        Ok(Response::new(v1::GetEffectResponse { effect: Some(effect), result }))
    }

    async fn list_effects(
        &self,
        request: Request<v1::ListEffectsRequest>,
    ) -> Answer<v1::ListEffectsResponse> {
        let (sandbox, after) =
            (self.find(&request.get_ref().sandbox)?, EffectId(request.get_ref().after));
        let _ = self.0.collect_notes(&sandbox, &sandbox.run()).await;
        let ledger = &sandbox.minutes.known.borrow().ledger;
        let page = ledger.effects.range((Excluded(after), Unbounded)).take(MAX_LISTED / 2);
        Ok(Response::new(v1::ListEffectsResponse {
            effects: page.map(|(id, it)| shown(*id, it)).collect(),
        }))
    }

    async fn compensate(
        &self,
        request: Request<v1::EffectsRequest>,
    ) -> Answer<v1::CompensateResponse> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        self.change(request.into_inner(), Ledger::compensate).await?;
        Ok(Response::new(v1::CompensateResponse {
            escalation: self.0.compensated(&sandbox).await?,
        }))
    }

    async fn accept(&self, request: Request<v1::EffectsRequest>) -> Answer<v1::Done> {
        Ok(self
            .change(request.into_inner(), Ledger::accept)
            .await
            .map(|()| Response::new(v1::Done {}))?)
    }

    async fn approve(&self, request: Request<v1::ApproveRequest>) -> Answer<v1::Approval> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        let (id, approval) =
            (CallId::from(random()).to_string(), check::approval(request.into_inner())?);
        let answer = approval_shown(&id, &approval);
        let given = self.0.record(&sandbox, |known| match known.ledger.approvals.len() {
            ..MAX_APPROVALS => Ok(vec![Entry::ApprovalGiven { id, approval }]),
            _ => Err(Error::Refused(format!("a sandbox may have up to {MAX_APPROVALS} approvals"))),
        });
        Ok(given.await.map(|_| Response::new(answer))?)
    }

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Answer<v1::ListApprovalsResponse> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        let ledger = &sandbox.minutes.known.borrow().ledger;
        let approvals = ledger.approvals.iter().map(|(id, it)| approval_shown(id, it)).collect();
        Ok(Response::new(v1::ListApprovalsResponse { approvals }))
    }
}

pub fn shown(id: EffectId, effect: &Effect) -> v1::Effect {
    let intent = &effect.intent;
    let kind = match intent.kind {
        EffectKind::Read => v1::EffectKind::Read,
        EffectKind::Idempotent => v1::EffectKind::Idempotent,
        EffectKind::Compensable => v1::EffectKind::Compensable,
        EffectKind::Irreversible => v1::EffectKind::Irreversible,
        EffectKind::Guarded => v1::EffectKind::Guarded,
    };
    v1::Effect {
        id: id.0,
        kind: kind.into(),
        group: intent.group.clone(),
        key: intent.key.clone(),
        arguments: intent.arguments.chars().take(SHOWN_CHARACTERS).collect(),
        agent: intent.agent.0.clone(),
        unix_ms: effect.unix_ms,
        state: effect.state.name().into(),
        owed: effect.is_owed && effect.may_stand() && !effect.is_accepted,
        accepted: effect.is_accepted,
        compensable: intent.compensation.is_some(),
    }
}

pub fn decision(decision: Decision) -> v1::Decision {
    match decision {
        Decision::Done => v1::Decision::Done,
        Decision::NotDone => v1::Decision::NotDone,
        Decision::Send => v1::Decision::Send,
        Decision::Same(_) => v1::Decision::Same,
        Decision::Refuse => v1::Decision::Refuse,
        Decision::Retry => v1::Decision::Retry,
        Decision::Accept => v1::Decision::Accept,
    }
}

fn approval_shown(id: &str, approval: &Approval) -> v1::Approval {
    let Approval { group, arguments, expires_unix_ms, note, spent_on } = approval.clone();
    v1::Approval {
        id: id.into(),
        group,
        arguments,
        expires_unix_ms,
        note,
        spent_on: spent_on.map(|it| it.0),
    }
}
