//! The escalations that are about effects. They park nothing, and several may be open.

use serde::{Deserialize, Serialize};

use super::EffectState;
use crate::{Digest, EffectId, Entry, Escalation, Oversight, TurnNumber};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Did it happen?
    Doubt { effect: EffectId },
    /// Is that request new, or a retry of one of these?
    Held { request: Digest, effects: Vec<EffectId> },
    /// Its compensation keeps failing.
    Compensation { effect: EffectId },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Done,
    NotDone,
    Send,
    /// With none, the oldest that is still owed.
    Same(Option<EffectId>),
    Refuse,
    Retry,
    Accept,
}

impl Question {
    pub fn effects(&self) -> &[EffectId] {
        match self {
            Self::Doubt { effect } | Self::Compensation { effect } => std::slice::from_ref(effect),
            Self::Held { effects, .. } => effects,
        }
    }

    pub fn choices(&self) -> Vec<Decision> {
        use Decision::*;
        match self {
            Self::Doubt { .. } => vec![Done, NotDone],
            Self::Held { .. } => vec![Same(None), Send, Refuse],
            Self::Compensation { .. } => vec![Retry, Done, Accept],
        }
    }

    /// What one of its choices does to the ledger at once.
    pub fn consequence(&self, decision: Decision) -> Option<Entry> {
        Some(match (self, decision) {
            (&Self::Doubt { effect }, _) => {
                Entry::EffectEnded { effect, happened: decision == Decision::Done }
            }
            (&Self::Compensation { effect }, Decision::Done) => Entry::Compensated { effect },
            (&Self::Compensation { effect }, Decision::Retry) => {
                Entry::CompensationOrdered { effects: vec![effect] }
            }
            (&Self::Compensation { effect }, _) => Entry::EffectsAccepted { effects: vec![effect] },
            (Self::Held { .. }, _) => return None,
        })
    }
}

impl Decision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::NotDone => "not_done",
            Self::Send => "send",
            Self::Same(_) => "same",
            Self::Refuse => "refuse",
            Self::Retry => "retry",
            Self::Accept => "accept",
        }
    }
}

impl Oversight {
    /// Those that are open.
    pub fn questions(&self) -> impl Iterator<Item = (u64, &Question)> {
        let open = self.escalations.iter().filter(|it| it.1.resolution.is_none());
        open.filter_map(|(&id, it)| Some((id, it.question.as_ref()?)))
    }

    pub fn asking(&self, question: &Question) -> Option<u64> {
        self.questions().find(|it| it.1 == question).map(|it| it.0)
    }

    /// Raises the questions that the ledger calls for, and closes those that it has answered.
    pub fn review(&self, unix_ms: u64, head: TurnNumber) -> Vec<Entry> {
        let (mut entries, mut id) = (Vec::new(), self.escalations.len() as u64);
        for (&effect, record) in &self.ledger.effects {
            let (question, why, details) = match &record.state {
                EffectState::InDoubt { why, escalates: true } => (
                    Question::Doubt { effect },
                    format!("effect {effect} is in doubt: {why}"),
                    Vec::new(),
                ),
                EffectState::Compensating(progress) if progress.is_stuck => {
                    let script = record.intent.compensation.iter().map(|it| {
                        format!("its compensation: {}", crate::excerpt(it.script.as_bytes(), 1000))
                    });
                    let last = progress.failures.iter().rev().take(5).cloned();
                    let why = format!("effect {effect} could not be compensated");
                    (Question::Compensation { effect }, why, script.chain(last).collect())
                }
                _ => continue,
            };
            if self.asking(&question).is_none() {
                let findings = [record.describe(effect)].into_iter().chain(details).collect();
                let question = Some(question);
                let escalation =
                    Escalation { unix_ms, why, head, findings, question, ..Escalation::default() };
                id += 1;
                entries.push(Entry::Escalated { id, escalation });
            }
        }
        let moot = self.questions().filter(|it| self.is_moot(it.1)).map(|(id, _)| {
            Entry::EscalationResolved {
                id,
                answer: "none is needed any more".into(),
                decision: None,
            }
        });
        entries.into_iter().chain(moot).collect()
    }

    pub fn is_moot(&self, question: &Question) -> bool {
        use EffectState::*;
        question.effects().iter().all(|id| match (question, &self.ledger.effects[id].state) {
            (Question::Doubt { .. }, state) => !matches!(state, InDoubt { .. }),
            (Question::Compensation { .. }, state) => {
                !matches!(state, Compensating(it) if it.is_stuck)
            }
            (Question::Held { .. }, state) => {
                self.ledger.effects[id].is_accepted || matches!(state, NotDone | Compensated)
            }
        })
    }
}
