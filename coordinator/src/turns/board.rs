//! One epoch's turns: which are queued, which gates they hold, and whose state is not saved yet.
//! It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use turnpoint_model::{AgentId, Digest, TurnNumber, Wish};

const MAX_QUEUED_TURNS: usize = 1024;
const MAX_AGENTS: usize = 1024;
const MAX_UNSAVED_STATE_BYTES: usize = 1 << 30;

pub struct Board {
    pub head: TurnNumber,
    /// In the order in which they are cut. The first is under way.
    queue: VecDeque<TurnNumber>,
    /// Those of them that somebody waits for.
    awaited: BTreeSet<TurnNumber>,
    gates: HashMap<AgentId, Gate>,
    /// Kept until a checkpoint has them, so that one which fails loses nothing.
    states: BTreeMap<TurnNumber, (AgentId, AgentState)>,
    /// The last turn of each agent whose gate opened on it. Any not cut by then must never be.
    overdue: HashMap<AgentId, TurnNumber>,
    /// What callers have asked of turns that are not durable yet.
    pub wishes: BTreeMap<TurnNumber, Wish>,
    /// Failures that the catalog could not take, and still shows as pending.
    pub unrecorded: BTreeMap<TurnNumber, String>,
    pub layers: super::layers::Owed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentState {
    pub digest: Digest,
    /// `None` if it is in the store already.
    pub bytes: Option<Arc<Vec<u8>>>,
}

/// An agent's last turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    pub turn: TurnNumber,
    pub standing: Standing,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Pending,
    Durable,
    Failed(String),
    /// It failed, and its agent's state went with an earlier daemon, so no retry can mend it.
    Lost(String),
    Waived,
}

impl Board {
    pub fn new(head: TurnNumber) -> Self {
        Self {
            head,
            queue: VecDeque::new(),
            awaited: BTreeSet::new(),
            gates: HashMap::new(),
            states: BTreeMap::new(),
            overdue: HashMap::new(),
            wishes: BTreeMap::new(),
            unrecorded: BTreeMap::new(),
            layers: Default::default(),
        }
    }

    /// The limit that one more turn would pass.
    pub fn limit_for(&self, agent: &AgentId, state_bytes: usize) -> Option<String> {
        let unsaved =
            self.states.values().flat_map(|(_, state)| &state.bytes).map(|bytes| bytes.len());
        if self.queue.len() >= MAX_QUEUED_TURNS
            || unsaved.sum::<usize>() + state_bytes > MAX_UNSAVED_STATE_BYTES
        {
            return Some("too many of the sandbox's turns are waiting to be saved".into());
        }
        (self.gates.len() >= MAX_AGENTS && !self.gates.contains_key(agent))
            .then(|| format!("the sandbox has {MAX_AGENTS} agents already"))
    }

    /// Makes a turn its agent's last.
    pub fn add(&mut self, agent: &AgentId, gate: Gate, state: Option<AgentState>) {
        if gate.standing == Standing::Pending {
            self.queue.push_back(gate.turn);
        }
        if let Some(state) = state {
            // That of a turn which is neither queued nor saved will never be wanted now.
            self.states.retain(|turn, (owner, _)| owner != agent || self.queue.contains(turn));
            self.states.insert(gate.turn, (agent.clone(), state));
        }
        self.gates.insert(agent.clone(), gate);
    }

    /// Queues a failed turn again, if it still holds its agent's gate.
    pub fn retry(&mut self, agent: &AgentId, turn: TurnNumber) -> bool {
        let failed = self
            .gates
            .get(agent)
            .is_some_and(|gate| gate.turn == turn && matches!(gate.standing, Standing::Failed(_)));
        if failed {
            self.add(agent, Gate { turn, standing: Standing::Pending }, None);
        }
        failed
    }

    pub fn commit(&mut self, turn: TurnNumber) {
        self.head = turn;
        self.states.retain(|&given, _| given > turn);
        self.wishes.retain(|&given, _| given > turn);
        self.unrecorded.remove(&turn);
        self.finish(turn, Standing::Durable);
    }

    pub fn fail(&mut self, turn: TurnNumber, why: String) {
        self.finish(turn, Standing::Failed(why));
    }

    fn finish(&mut self, turn: TurnNumber, standing: Standing) {
        self.queue.retain(|&queued| queued != turn);
        self.awaited.remove(&turn);
        if let Some(gate) = self
            .gates
            .values_mut()
            .find(|gate| gate.turn == turn && gate.standing == Standing::Pending)
        {
            gate.standing = standing;
        }
    }

    pub fn waive(&mut self, agent: &AgentId, turn: TurnNumber) {
        if let Some(gate) = self
            .gates
            .get_mut(agent)
            .filter(|gate| gate.turn == turn && gate.standing != Standing::Pending)
        {
            gate.standing = Standing::Waived;
        }
    }

    /// Opens the gate on a turn that is still queued.
    pub fn overrun(&mut self, agent: &AgentId, turn: TurnNumber) {
        if let Some(gate) = self.gates.get_mut(agent).filter(|gate| gate.turn == turn) {
            gate.standing = Standing::Waived;
            self.overdue.insert(agent.clone(), turn);
        }
    }

    /// Whether its agent has gone on, so that a cut now would hold part of the next turn.
    pub fn is_overdue(&self, agent: &AgentId, turn: TurnNumber) -> bool {
        self.overdue.get(agent).is_some_and(|&last| turn <= last)
    }

    /// The states that a checkpoint of this turn adds to its parent's.
    pub fn states_for(&self, turn: TurnNumber) -> BTreeMap<AgentId, AgentState> {
        self.states.range(..=turn).map(|(_, given)| given.clone()).collect()
    }

    pub fn unsaved_states(&self) -> impl Iterator<Item = Digest> {
        self.states.values().map(|(_, state)| state.digest)
    }

    pub fn gate(&self, agent: &AgentId) -> Option<Gate> {
        self.gates.get(agent).cloned()
    }

    pub fn is_open(&self, agent: &AgentId) -> bool {
        self.gates
            .get(agent)
            .is_none_or(|gate| matches!(gate.standing, Standing::Durable | Standing::Waived))
    }

    /// Notes that somebody waits for a turn. Returns whether that is news.
    pub fn hurry(&mut self, turn: TurnNumber) -> bool {
        self.is_queued(turn) && self.awaited.insert(turn)
    }

    /// Whether somebody waits for the turn that is under way, or for one behind it.
    pub fn is_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn is_next(&self, turn: TurnNumber) -> bool {
        self.queue.front() == Some(&turn)
    }

    pub fn is_queued(&self, turn: TurnNumber) -> bool {
        self.queue.contains(&turn)
    }

    pub fn last_queued(&self) -> Option<TurnNumber> {
        self.queue.back().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent(name: &str) -> AgentId {
        AgentId(name.into())
    }

    fn state(text: &str) -> AgentState {
        AgentState { digest: Digest::of(text.as_bytes()), bytes: Some(Arc::new(text.into())) }
    }

    fn board(turns: &[(&str, Option<&str>)]) -> Board {
        let mut board = Board::new(TurnNumber(0));
        for (&(name, given), number) in turns.iter().zip(1..) {
            board.add(
                &agent(name),
                Gate { turn: TurnNumber(number), standing: Standing::Pending },
                given.map(state),
            );
        }
        board
    }

    #[test]
    fn only_an_agents_last_turn_opens_its_gate() {
        let mut board = board(&[("a", None), ("b", None), ("a", None)]);
        let mut open = Vec::new();
        for turn in 1..=3 {
            board.commit(TurnNumber(turn));
            open.push(["a", "b", "c"].map(|name| board.is_open(&agent(name))));
        }
        assert_eq!(open, [[false, false, true], [false, true, true], [true, true, true]]);
    }

    #[test]
    fn a_failed_turn_holds_the_gate_until_a_retry_or_a_waiver() {
        let (mut board, a, turn) = (board(&[("a", None)]), agent("a"), TurnNumber(1));
        board.fail(turn, "no room".into());
        assert!(!board.is_open(&a));
        assert_eq!([board.retry(&a, turn), board.retry(&a, turn)], [true, false]);
        board.waive(&a, turn);
        assert!(!board.is_open(&a), "a cut that is under way cannot be waived");
        board.fail(turn, "no room".into());
        board.waive(&a, turn);
        assert!(board.is_open(&a));
    }

    #[test]
    fn a_checkpoint_has_the_states_given_up_to_its_turn() {
        let mut board = board(&[("a", Some("first")), ("a", None), ("a", Some("third"))]);
        board.fail(TurnNumber(1), "no room".into());
        assert_eq!(board.states_for(TurnNumber(2)), [(agent("a"), state("first"))].into());
        board.commit(TurnNumber(2));
        assert_eq!(board.states_for(TurnNumber(2)), [].into());
        assert_eq!(board.states_for(TurnNumber(3)), [(agent("a"), state("third"))].into());
    }

    #[test]
    fn a_wait_for_a_turn_hurries_those_before_it_and_no_later_one() {
        let mut board = board(&[("a", None), ("b", None), ("c", None)]);
        assert_eq!([2, 2, 9].map(|turn| board.hurry(TurnNumber(turn))), [true, false, false]);
        let awaited = [1, 2].map(|turn| {
            board.commit(TurnNumber(turn));
            board.is_awaited()
        });
        assert_eq!(awaited, [true, false]);
    }

    #[test]
    fn the_queue_is_bounded() {
        assert_eq!(board(&[("a", None); MAX_QUEUED_TURNS - 1]).limit_for(&agent("a"), 0), None);
        assert!(board(&[("a", None); MAX_QUEUED_TURNS]).limit_for(&agent("a"), 0).is_some());
        assert!(
            board(&[("a", Some("x"))]).limit_for(&agent("a"), MAX_UNSAVED_STATE_BYTES).is_some()
        );
    }
}
