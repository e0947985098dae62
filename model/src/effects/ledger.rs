//! The sum of a journal's entries about effects, and what a restore or a fork would make of it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Approval, Effect, EffectKind, EffectRoute, EffectState, Progress};
use crate::{Digest, EffectId, Entry, JournalPosition};

#[derive(Debug, Default)]
pub struct Ledger {
    pub effects: BTreeMap<EffectId, Effect>,
    /// The latest effect under each declared key, and the fingerprint that a repeat must have.
    pub(super) keys: BTreeMap<String, (EffectId, Digest)>,
    pub approvals: BTreeMap<String, Approval>,
    /// What each restore went back past.
    pub passes: BTreeMap<JournalPosition, Vec<EffectId>>,
}

#[derive(Debug, PartialEq)]
pub enum RouteError {
    /// With the effects that need one.
    Unstated(Vec<EffectId>),
    NoCompensation(EffectId),
    Unsettled(EffectId),
}

impl Ledger {
    pub(crate) fn apply(&mut self, position: JournalPosition, entry: &Entry) {
        use EffectState::*;
        match entry {
            Entry::EffectBegan { effect, unix_ms, intent } => {
                let record = Effect {
                    intent: (**intent).clone(),
                    unix_ms: *unix_ms,
                    state: Open,
                    // Until its client has the response.
                    is_owed: intent.kind == EffectKind::Guarded,
                    is_accepted: false,
                    was_retried: self.effects.contains_key(effect),
                    is_routed: false,
                    deliveries: Vec::new(),
                    runs: 0,
                };
                self.add(*effect, record);
            }
            Entry::EffectInherited { effect, record } => {
                let deliveries = Vec::from_iter((!record.is_owed).then_some(JournalPosition(0)));
                let is_routed = record.is_owed;
                self.add(*effect, Effect { deliveries, is_routed, ..(**record).clone() });
            }
            &Entry::EffectEnded { effect, happened } => self.change(&[effect], |it| {
                (it.state, it.is_owed) = (if happened { Done } else { NotDone }, happened);
            }),
            Entry::EffectDoubted { effect, why, escalates } => {
                self.change(&[*effect], |it| it.doubt(why, *escalates));
            }
            Entry::TakenOver { agent, .. } => {
                let declared =
                    self.effects.values_mut().filter(|it| it.intent.kind != EffectKind::Guarded);
                declared
                    .filter(|it| it.intent.agent == *agent)
                    .for_each(|it| it.orphan("its agent was taken over"));
            }
            &Entry::EffectDelivered { effect } => self.change(&[effect], |it| {
                (it.is_owed, it.is_routed) = (false, false);
                it.deliveries.push(position);
            }),
            Entry::EffectAliased { effect, key, fingerprint } => {
                self.keys.insert(key.clone(), (*effect, *fingerprint));
            }
            Entry::EffectsForgotten { effects } => self.change(effects, |it| it.is_owed = true),
            Entry::EffectsAccepted { effects } => self.change(effects, |it| {
                it.is_accepted = true;
                if let Compensating(_) = it.state {
                    it.state = Done;
                }
            }),
            Entry::WentPast { effects, .. } => {
                self.effects
                    .values_mut()
                    .for_each(|it| (it.is_owed, it.is_routed) = (false, false));
                self.change(effects, |it| {
                    (it.is_owed, it.is_routed) = (true, true);
                    // The daemon itself sees a guarded one to its end.
                    if it.intent.kind != EffectKind::Guarded {
                        it.orphan("the sandbox was restored");
                    }
                });
                self.passes.insert(position, effects.clone());
            }
            Entry::CompensationOrdered { effects } => {
                self.change(effects, |it| it.state = Compensating(Progress::default()));
            }
            &Entry::CompensationStarted { effect, epoch } => self.change(&[effect], |it| {
                it.runs += 1;
                if let Compensating(progress) = &mut it.state {
                    progress.running = Some(epoch);
                }
            }),
            Entry::CompensationFailed { effect, why, is_last } => self.change(&[*effect], |it| {
                if let Compensating(progress) = &mut it.state {
                    (progress.running, progress.is_stuck) = (None, *is_last);
                    progress.failures.push(why.clone());
                }
            }),
            &Entry::Compensated { effect } => self.change(&[effect], |it| it.state = Compensated),
            Entry::ApprovalGiven { id, approval } => {
                self.approvals.insert(id.clone(), approval.clone());
            }
            _ => {}
        }
    }

    pub fn next_id(&self) -> EffectId {
        EffectId(self.effects.last_key_value().map_or(1, |(last, _)| last.0 + 1))
    }

    pub fn owed(&self) -> impl Iterator<Item = (EffectId, &Effect)> {
        self.standing().filter(|it| it.1.is_owed)
    }

    /// The effects that a state knows nothing of.
    pub fn unknown_to(&self, knows: impl Fn(&Effect) -> bool) -> Vec<EffectId> {
        let unknown = self.standing().filter(|(_, it)| it.state != EffectState::Done || !knows(it));
        unknown.map(|it| it.0).collect()
    }

    /// The entries for a restore that goes back past these.
    pub fn go_past(
        &self,
        effects: Vec<EffectId>,
        route: Option<EffectRoute>,
    ) -> Result<Vec<Entry>, RouteError> {
        let route = self.stated(&effects, route)?;
        let then = match route {
            EffectRoute::Replay => None,
            EffectRoute::Accept => Some(self.accept(&effects)?),
            EffectRoute::Compensate => Some(self.compensate(&effects)?),
        };
        let has_news = !effects.is_empty() || self.owed().next().is_some();
        Ok([Entry::WentPast { effects, route }]
            .into_iter()
            .chain(then)
            .filter(|_| has_news)
            .collect())
    }

    /// The first entries of a fork that knows nothing of these. It gets no approval and no compensation,
    /// which would then be two.
    pub fn bequeath(
        &self,
        mut unknown: Vec<EffectId>,
        route: Option<EffectRoute>,
    ) -> Result<Vec<Entry>, RouteError> {
        let route = self.stated(&unknown, route)?;
        let accepted = (route == EffectRoute::Accept).then(|| self.accept(&unknown)).transpose()?;
        let (owed, mut entries) = (BTreeSet::from_iter(unknown.iter().copied()), Vec::new());
        let is_inherited =
            |it: &Effect| it.may_stand() || matches!(it.state, EffectState::Compensating(_));
        for (&effect, record) in self.effects.iter().filter(|it| is_inherited(it.1)) {
            let mut record = Effect { is_owed: owed.contains(&effect), ..record.clone() };
            (record.intent.compensation, record.intent.request_id) = Default::default();
            record.orphan("the sandbox was forked");
            if let EffectState::Compensating(_) = record.state {
                record.doubt("it was being compensated at the fork", true);
                unknown.push(effect);
            }
            entries.push(Entry::EffectInherited { effect, record: record.into() });
        }
        for (key, &(effect, fingerprint)) in &self.keys {
            if is_inherited(&self.effects[&effect]) && self.effects[&effect].intent.key != *key {
                entries.push(Entry::EffectAliased { effect, key: key.clone(), fingerprint });
            }
        }
        entries
            .extend((!unknown.is_empty()).then_some(Entry::WentPast { effects: unknown, route }));
        Ok(entries.into_iter().chain(accepted).collect())
    }

    /// One that is not settled may not be forgotten.
    pub fn accept(&self, effects: &[EffectId]) -> Result<Entry, RouteError> {
        self.settled(effects).map(|effects| Entry::EffectsAccepted { effects })
    }

    /// It leaves out those that never happened, or are compensated already.
    pub fn compensate(&self, effects: &[EffectId]) -> Result<Entry, RouteError> {
        let effects = self.settled(effects)?;
        match effects.iter().find(|id| self.effects[id].intent.compensation.is_none()) {
            Some(&id) => Err(RouteError::NoCompensation(id)),
            None => Ok(Entry::CompensationOrdered { effects }),
        }
    }

    /// The newest, unless an older one has begun to run.
    pub fn next_compensation(&self) -> Option<(EffectId, &Effect, &Progress)> {
        let due = self.effects.iter().filter_map(|(&id, effect)| match &effect.state {
            EffectState::Compensating(progress) => Some((id, effect, progress)),
            _ => None,
        });
        due.max_by_key(|(id, _, progress)| (progress.running.is_some(), *id))
    }

    /// Whether a failure now would leave the first attempt's outcome unknown.
    pub fn was_retried(&self, id: EffectId) -> bool {
        self.effects.get(&id).is_some_and(|it| it.was_retried && it.state == EffectState::Open)
    }

    fn settled(&self, effects: &[EffectId]) -> Result<Vec<EffectId>, RouteError> {
        let standing =
            effects.iter().filter(|id| self.effects.get(id).is_some_and(Effect::may_stand));
        standing
            .map(|&id| {
                (self.effects[&id].state == EffectState::Done)
                    .then_some(id)
                    .ok_or(RouteError::Unsettled(id))
            })
            .collect()
    }

    fn stated(
        &self,
        effects: &[EffectId],
        route: Option<EffectRoute>,
    ) -> Result<EffectRoute, RouteError> {
        let unrouted =
            Vec::from_iter(effects.iter().copied().filter(|id| !self.effects[id].is_routed));
        route
            .or(unrouted.is_empty().then_some(EffectRoute::Replay))
            .ok_or(RouteError::Unstated(unrouted))
    }

    fn standing(&self) -> impl Iterator<Item = (EffectId, &Effect)> {
        self.effects
            .iter()
            .filter(|(_, it)| it.may_stand() && !it.is_accepted)
            .map(|(&id, it)| (id, it))
    }

    fn add(&mut self, id: EffectId, effect: Effect) {
        let intent = &effect.intent;
        if !matches!(intent.kind, EffectKind::Read | EffectKind::Guarded) {
            self.keys.insert(intent.key.clone(), (id, intent.fingerprint));
        }
        if let Some(approval) = intent.approval.as_ref().and_then(|it| self.approvals.get_mut(it)) {
            approval.spent_on = Some(id);
        }
        self.effects.insert(id, effect);
    }

    fn change(&mut self, ids: &[EffectId], mut change: impl FnMut(&mut Effect)) {
        ids.iter().for_each(|id| self.effects.get_mut(id).into_iter().for_each(&mut change));
    }
}

impl Effect {
    fn doubt(&mut self, why: &str, escalates: bool) {
        (self.state, self.is_owed) = (EffectState::InDoubt { why: why.into(), escalates }, true);
    }

    /// Whoever began it can no longer end it.
    fn orphan(&mut self, event: &str) {
        if self.state == EffectState::Open && self.may_stand() {
            let why = format!("{event} before its result was recorded");
            self.doubt(&why, self.intent.kind != EffectKind::Idempotent);
        }
    }
}
