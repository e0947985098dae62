//! What becomes of an effect that a runtime declares, or of a request to a guarded endpoint.

use std::collections::BTreeSet;

use super::{Decision, Effect, EffectKind, EffectState, Intent, Question};
use crate::{Digest, EffectId, Entry, Escalation, Oversight, TurnNumber};

const MAX_EFFECTS: usize = 100_000;
const MAX_HELD: usize = 100;
const MAX_FINDINGS: usize = 20;

pub struct Scene {
    pub unix_ms: u64,
    pub head: TurnNumber,
    pub is_denied: bool,
    /// Their responses are on the way to a client that is still there.
    pub on_the_way: BTreeSet<EffectId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    GoAhead(EffectId),
    Done(EffectId),
    InDoubt(EffectId),
    /// For that escalation's answer.
    Held(u64),
    /// Until the compensations have run.
    Wait,
    Refused(String),
    /// The key is that effect's, whose arguments are others.
    Conflict(EffectId),
}

type Ruled = (Ruling, Vec<Entry>);

impl Oversight {
    /// The ruling holds only once its entries are on record.
    pub fn rule_on(&self, intent: &Intent, scene: &Scene) -> Ruled {
        if let Some(ruled) = self.as_a_repeat(intent, scene) {
            return ruled;
        }
        if let Some(why) = self.objection_to(intent, scene) {
            return (Ruling::Refused(why), Vec::new());
        }
        if intent.kind == EffectKind::Read {
            return begin(self.ledger.next_id(), intent, scene);
        }
        if intent.kind != EffectKind::Guarded
            && let Some(ruling) = self.behind_compensations()
        {
            return (ruling, Vec::new());
        }
        let rivals = Vec::from_iter(self.rivals(intent, scene));
        match rivals.iter().find(|it| it.1.state != EffectState::Done) {
            Some(&(id, effect)) => doubted(id, effect),
            None => self.as_decided(intent, scene, &rivals),
        }
    }

    fn as_a_repeat(&self, intent: &Intent, scene: &Scene) -> Option<Ruled> {
        use EffectState::*;
        let (id, fingerprint) = match intent.kind {
            EffectKind::Read => return None,
            EffectKind::Guarded => {
                let mut rivals = self.rivals(intent, scene);
                (
                    rivals.find(|it| it.1.intent.fingerprint == intent.fingerprint)?.0,
                    intent.fingerprint,
                )
            }
            _ => *self.ledger.keys.get(&intent.key)?,
        };
        let effect = &self.ledger.effects[&id];
        let is_same_call =
            !intent.request_id.is_empty() && effect.intent.request_id == intent.request_id;
        Some(match effect.state {
            NotDone | Compensated => return None,
            Compensating(_) => (self.behind_compensations()?, Vec::new()),
            _ if fingerprint != intent.fingerprint => (Ruling::Conflict(id), Vec::new()),
            Done => done(id, effect),
            Open if is_same_call => (Ruling::GoAhead(id), Vec::new()),
            _ if intent.kind == EffectKind::Idempotent && !scene.is_denied => {
                let approval = effect.intent.approval.clone();
                begin(id, &Intent { approval, ..intent.clone() }, scene)
            }
            Open | InDoubt { .. } => doubted(id, effect),
        })
    }

    /// Those that it could be a retry of, oldest first.
    fn rivals<'a>(
        &'a self,
        intent: &'a Intent,
        scene: &'a Scene,
    ) -> impl Iterator<Item = (EffectId, &'a Effect)> {
        let is_guarded = |it: &Intent| it.kind == EffectKind::Guarded;
        self.ledger.owed().filter(move |(id, effect)| {
            is_guarded(&effect.intent) == is_guarded(intent)
                && effect.intent.group == intent.group
                && !scene.on_the_way.contains(id)
        })
    }

    fn objection_to(&self, intent: &Intent, scene: &Scene) -> Option<String> {
        if let Some(id) = &intent.approval {
            let Some(approval) = self.ledger.approvals.get(id) else {
                return Some(
                    "the approval was not given to this sandbox, and a fork inherits none".into(),
                );
            };
            if let Some(effect) = approval.spent_on {
                return Some(format!("the approval was spent on effect {effect}; ask for another"));
            }
            if (&approval.group, &approval.arguments) != (&intent.group, &intent.arguments) {
                return Some("the approval is for another group or other arguments".into());
            }
            if approval.expires_unix_ms.is_some_and(|at| at <= scene.unix_ms) {
                return Some("the approval has expired; ask for another".into());
            }
        }
        if scene.is_denied && intent.kind != EffectKind::Read {
            return Some("this fork is denied effects".into());
        }
        (self.ledger.effects.len() >= MAX_EFFECTS)
            .then(|| format!("a sandbox may have up to {MAX_EFFECTS} effects"))
    }

    fn behind_compensations(&self) -> Option<Ruling> {
        let (effect, ..) = self.ledger.next_compensation()?;
        Some(self.asking(&Question::Compensation { effect }).map_or(Ruling::Wait, Ruling::Held))
    }

    fn as_decided(&self, intent: &Intent, scene: &Scene, rivals: &[(EffectId, &Effect)]) -> Ruled {
        let request = Digest::of(format!("{}{}", intent.fingerprint, intent.key).as_bytes());
        let asked = self.escalations.iter().rev().find_map(|(&id, it)| match &it.question {
            Some(Question::Held { request: held, effects }) if *held == request => {
                Some((id, it, effects))
            }
            _ => None,
        });
        if let Some((id, escalation, weighed)) = asked {
            let (ruling, mut entries) = match escalation.decision {
                _ if escalation.resolution.is_none() => return (Ruling::Held(id), Vec::new()),
                Some(Decision::Send)
                    if rivals.iter().all(|it| weighed.binary_search(&it.0).is_ok()) =>
                {
                    begin(self.ledger.next_id(), intent, scene)
                }
                Some(Decision::Same(named))
                    if let oldest =
                        rivals.iter().map(|it| it.0).find(|it| weighed.contains(it))
                        && let effect = named.or(oldest).unwrap_or(weighed[0])
                        && self.ledger.effects[&effect].state == EffectState::Done =>
                {
                    let (ruling, mut entries) = done(effect, &self.ledger.effects[&effect]);
                    let (key, fingerprint) = (intent.key.clone(), intent.fingerprint);
                    let is_declared = intent.kind != EffectKind::Guarded;
                    entries.extend(is_declared.then_some(Entry::EffectAliased {
                        effect,
                        key,
                        fingerprint,
                    }));
                    (ruling, entries)
                }
                Some(Decision::Refuse) => {
                    (Ruling::Refused(format!("it was turned down in escalation {id}")), Vec::new())
                }
                _ => return self.as_new(intent, scene, rivals, request),
            };
            entries.push(Entry::DecisionUsed { id });
            return (ruling, entries);
        }
        self.as_new(intent, scene, rivals, request)
    }

    fn as_new(
        &self,
        intent: &Intent,
        scene: &Scene,
        rivals: &[(EffectId, &Effect)],
        request: Digest,
    ) -> Ruled {
        if rivals.is_empty() {
            return begin(self.ledger.next_id(), intent, scene);
        }
        if self.questions().filter(|it| matches!(it.1, Question::Held { .. })).count() >= MAX_HELD {
            return (Ruling::Refused(format!("{MAX_HELD} requests are held already")), Vec::new());
        }
        let earlier = rivals.iter().take(MAX_FINDINGS).map(|(id, it)| it.describe(*id));
        let escalation = Escalation {
            unix_ms: scene.unix_ms,
            why: "a request is held, since it may be a retry of an effect that the sandbox knows nothing of".into(),
            head: scene.head,
            findings: [format!("held: {}", intent.summary())].into_iter().chain(earlier).collect(),
            question: Some(Question::Held { request, effects: rivals.iter().map(|it| it.0).collect() }),
            ..Escalation::default()
        };
        let id = self.escalations.len() as u64 + 1;
        (Ruling::Held(id), vec![Entry::Escalated { id, escalation }])
    }
}

fn begin(effect: EffectId, intent: &Intent, scene: &Scene) -> Ruled {
    let began =
        Entry::EffectBegan { effect, unix_ms: scene.unix_ms, intent: intent.clone().into() };
    (Ruling::GoAhead(effect), vec![began])
}

/// Only the gateway knows when a guarded one's response has been read.
fn done(id: EffectId, effect: &Effect) -> Ruled {
    let is_delivered = effect.is_owed && effect.intent.kind != EffectKind::Guarded;
    (
        Ruling::Done(id),
        Vec::from_iter(is_delivered.then_some(Entry::EffectDelivered { effect: id })),
    )
}

fn doubted(id: EffectId, effect: &Effect) -> Ruled {
    let why = match &effect.state {
        EffectState::InDoubt { escalates: true, .. } => return (Ruling::InDoubt(id), Vec::new()),
        EffectState::InDoubt { why, .. } => why.clone(),
        _ => "it was asked for again before its result was recorded".into(),
    };
    (Ruling::InDoubt(id), vec![Entry::EffectDoubted { effect: id, why, escalates: true }])
}
