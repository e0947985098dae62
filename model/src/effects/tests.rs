//! Stories told to the ledger, entry by entry.

use super::{EffectKind::*, Ruling::*, *};
use crate::{Entry, Oversight, TurnNumber};

const FIRST: EffectId = EffectId(1);
const SECOND: EffectId = EffectId(2);

#[derive(Default)]
struct Story {
    known: Oversight,
    position: u64,
}

impl Story {
    fn tell(&mut self, entries: Vec<Entry>) {
        for entry in &entries {
            self.position += 1;
            let stored = serde_json::from_str(&serde_json::to_string(entry).unwrap()).unwrap();
            self.known.apply_at(JournalPosition(self.position), &stored);
        }
        if !entries.is_empty() {
            self.tell(self.known.review(0, TurnNumber(0)));
        }
    }

    fn ask(&mut self, kind: EffectKind, key: &str) -> Ruling {
        let intent = Intent {
            kind,
            group: String::new(),
            key: key.into(),
            arguments: String::new(),
            fingerprint: Digest::of(key.as_bytes()),
            agent: AgentId::default(),
            compensation: None,
            approval: None,
            request_id: String::new(),
        };
        let scene =
            Scene { unix_ms: 0, head: TurnNumber(0), is_denied: false, on_the_way: [].into() };
        let (ruling, entries) = self.known.rule_on(&intent, &scene);
        self.tell(entries);
        ruling
    }

    fn perform(&mut self, kind: EffectKind, key: &str) {
        let GoAhead(effect) = self.ask(kind, key) else { panic!("{key} may not go ahead") };
        self.tell(vec![
            Entry::EffectEnded { effect, happened: true },
            Entry::EffectDelivered { effect },
        ]);
    }

    fn rewind(&mut self, route: Option<EffectRoute>) -> Result<(), RouteError> {
        let ledger = &self.known.ledger;
        ledger.go_past(ledger.unknown_to(|_| false), route).map(|entries| self.tell(entries))
    }

    fn decide(&mut self, id: u64, decision: Decision) {
        let consequence =
            self.known.escalations[&id].question.as_ref().unwrap().consequence(decision);
        let resolved =
            Entry::EscalationResolved { id, answer: String::new(), decision: Some(decision) };
        self.tell([resolved].into_iter().chain(consequence).collect());
    }
}

#[test]
fn what_was_under_way_at_a_restore_is_retried_only_if_that_is_safe() {
    for (kind, repeat, fresh) in [
        (Read, GoAhead(SECOND), GoAhead(SECOND)),
        (Idempotent, GoAhead(FIRST), InDoubt(FIRST)),
        (Irreversible, InDoubt(FIRST), InDoubt(FIRST)),
    ] {
        for (key, expected) in [("a", repeat), ("fresh", fresh)] {
            let mut story = Story::default();
            story.ask(kind, "a");
            story.rewind(Some(EffectRoute::Replay)).unwrap();
            assert_eq!(story.ask(kind, key), expected, "{kind:?} {key}");
            assert_eq!(story.known.questions().count(), usize::from(expected == InDoubt(FIRST)));
        }
    }
}

#[test]
fn equal_requests_get_their_records_once_and_in_order() {
    let mut story = Story::default();
    (0..2).for_each(|_| story.perform(Guarded, "pay"));
    assert_eq!(story.rewind(None), Err(RouteError::Unstated(vec![FIRST, SECOND])));
    story.rewind(Some(EffectRoute::Replay)).unwrap();
    for effect in [FIRST, SECOND] {
        assert_eq!(story.ask(Guarded, "pay"), Done(effect));
        story.tell(vec![Entry::EffectDelivered { effect }]);
    }
    assert_eq!(story.ask(Guarded, "pay"), GoAhead(EffectId(3)));
}

#[test]
fn a_held_request_needs_its_own_answer_which_serves_once() {
    let mut story = Story::default();
    story.perform(Guarded, "a");
    story.rewind(Some(EffectRoute::Replay)).unwrap();
    assert_eq!([story.ask(Guarded, "b"), story.ask(Guarded, "b")], [Held(1), Held(1)]);
    story.decide(1, Decision::Send);
    story.perform(Guarded, "b");
    assert_eq!(story.ask(Guarded, "b"), Held(2));
    // The first is replayed after all, which does not make the held one new.
    story.tell(vec![Entry::EffectDelivered { effect: FIRST }]);
    assert_eq!(story.ask(Guarded, "b"), Held(2));
}

#[test]
fn an_answer_does_not_cover_an_effect_that_it_was_not_weighed_against() {
    let mut story = Story::default();
    story.perform(Irreversible, "a");
    story.rewind(Some(EffectRoute::Replay)).unwrap();
    assert_eq!([story.ask(Irreversible, "b"), story.ask(Irreversible, "c")], [Held(1), Held(2)]);
    [1, 2].into_iter().for_each(|id| story.decide(id, Decision::Send));
    story.perform(Irreversible, "b");
    story.rewind(Some(EffectRoute::Replay)).unwrap();
    assert_eq!(story.ask(Irreversible, "c"), Held(3));
    story.decide(3, Decision::Same(Some(SECOND)));
    assert_eq!(
        [story.ask(Irreversible, "c"), story.ask(Irreversible, "c")],
        [Done(SECOND), Done(SECOND)]
    );
}

#[test]
fn a_fork_knows_what_its_source_did_and_doubts_what_was_under_way() {
    let (mut source, mut fork) = (Story::default(), Story::default());
    source.perform(Irreversible, "a");
    source.ask(Irreversible, "b");
    let ledger = &source.known.ledger;
    let unknown = || ledger.unknown_to(|_| true);
    assert_eq!(
        ledger.bequeath(unknown(), Some(EffectRoute::Accept)),
        Err(RouteError::Unsettled(SECOND))
    );
    fork.tell(ledger.bequeath(unknown(), Some(EffectRoute::Replay)).unwrap());
    assert_eq!(
        [fork.ask(Irreversible, "a"), fork.ask(Irreversible, "b")],
        [Done(FIRST), InDoubt(SECOND)]
    );
    fork.decide(1, Decision::NotDone);
    assert_eq!(fork.ask(Irreversible, "b"), GoAhead(EffectId(3)));
}

#[test]
fn two_retries_are_not_given_one_result_and_accepting_frees_a_third() {
    let mut story = Story::default();
    ["a", "b", "c"].into_iter().for_each(|key| story.perform(Irreversible, key));
    story.rewind(Some(EffectRoute::Replay)).unwrap();
    assert_eq!(
        ["x", "y", "z"].map(|key| story.ask(Irreversible, key)),
        [Held(1), Held(2), Held(3)]
    );
    [1, 2].into_iter().for_each(|id| story.decide(id, Decision::Same(None)));
    assert_eq!(["x", "y"].map(|key| story.ask(Irreversible, key)), [Done(FIRST), Done(SECOND)]);
    story.tell(vec![story.known.ledger.accept(&[FIRST, SECOND, EffectId(3)]).unwrap()]);
    assert_eq!(story.ask(Irreversible, "z"), GoAhead(EffectId(4)));
}
