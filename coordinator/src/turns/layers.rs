//! An agent's state in layers: named blobs, and references to outside memory. They are saved whole with a
//! turn, or the turn is refused, so that no restore mixes two moments.
//!
//! They are stored as the agent's state: [`MARK`], and then the API's `Layers` message.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use prost::Message;
use turnpoint_model::{AgentId, Digest, excerpt};
use turnpoint_proto::{MAX_AGENT_STATE_BYTES, v1::Layers};

use super::AgentState;
use crate::{Coordinator, Error, Result, run::Run, sandbox::Sandbox};

const MARK: &[u8] = b"\0turnpoint layers 1\0";

/// What an agent gives with a turn.
#[derive(Default)]
pub struct Given {
    pub state: Option<AgentState>,
    /// If its state is in layers.
    pub outline: Option<Outline>,
}

pub struct Outline {
    pub names: BTreeSet<String>,
    pub references: BTreeMap<String, String>,
    dropped: Vec<String>,
}

/// What each agent's next turn must have, in one epoch.
#[derive(Default)]
pub struct Owed {
    /// An agent that is missing has yet to be looked up in the head.
    names: HashMap<AgentId, BTreeSet<String>>,
    /// They have run a command since they last gave any.
    acted: HashSet<AgentId>,
    /// Those that are known not to have, if an earlier daemon saw part of the epoch.
    rested: Option<HashSet<AgentId>>,
}

impl Owed {
    pub fn unseen() -> Self {
        Self { rested: Some(HashSet::new()), ..Self::default() }
    }

    pub fn acted(&mut self, agent: &AgentId) {
        self.acted.insert(agent.clone());
    }

    pub fn gave(&mut self, agent: &AgentId, names: BTreeSet<String>) {
        self.acted.remove(agent);
        self.rested.iter_mut().for_each(|it| _ = it.insert(agent.clone()));
        self.names.insert(agent.clone(), names);
    }

    fn may_have_acted(&self, agent: &AgentId) -> bool {
        self.acted.contains(agent) || self.rested.as_ref().is_some_and(|it| !it.contains(agent))
    }
}

impl Given {
    /// It hashes the state, so it may block.
    pub fn new(
        plain: Option<Vec<u8>>,
        layers: Option<Layers>,
        dropped: Vec<String>,
    ) -> Result<Self> {
        let bytes = match (plain, &layers) {
            (None, None) => return Ok(Self::default()),
            (Some(_), Some(_)) => {
                return Err(Error::Invalid("give a state or layers, not both".into()));
            }
            (Some(plain), None) if plain.starts_with(MARK) => {
                return Err(Error::Invalid("a plain state may not start as layers do".into()));
            }
            (Some(plain), None) => plain,
            (None, Some(layers)) => [MARK, &layers.encode_to_vec()].concat(),
        };
        if let length = unmarked(&bytes).len()
            && length > MAX_AGENT_STATE_BYTES
        {
            return Err(Error::Invalid(format!(
                "an agent's state may have up to 64 MiB; this one has {length} bytes"
            )));
        }
        let state = Some(AgentState { digest: Digest::of(&bytes), bytes: Some(Arc::new(bytes)) });
        let outline =
            layers.map(|it| Outline { names: names(&it), references: it.references, dropped });
        Ok(Self { state, outline })
    }
}

/// `None` for a plain state. Its digest has been checked.
pub fn decode(state: &[u8]) -> Option<Layers> {
    Layers::decode(state.strip_prefix(MARK)?).ok()
}

pub fn unmarked(state: &[u8]) -> &[u8] {
    state.strip_prefix(MARK).unwrap_or(state)
}

fn names(layers: &Layers) -> BTreeSet<String> {
    layers.blobs.keys().chain(layers.references.keys()).cloned().collect()
}

impl Coordinator {
    /// Fails if a turn that gives this would leave out a layer that the agent has.
    pub(crate) async fn check_layers(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        run: &Run,
        agent: &AgentId,
        (has_state, outline): (bool, Option<&Outline>),
    ) -> Result<()> {
        if !has_state && !run.board.borrow().layers.may_have_acted(agent) {
            return Ok(());
        }
        let known = run.board.borrow().layers.names.get(agent).cloned();
        let owed = match known {
            Some(names) => names,
            None => {
                // A damaged head must not keep a sound turn from replacing it.
                let names = match self.layers_at_head(sandbox, run, agent).await {
                    Err(error @ Error::Unavailable(_)) => return Err(error),
                    names => names.unwrap_or_default(),
                };
                run.board.send_modify(|it| {
                    _ = it.layers.names.entry(agent.clone()).or_insert(names.clone())
                });
                names
            }
        };
        let is_given =
            |name| outline.is_some_and(|it| it.names.contains(name) || it.dropped.contains(name));
        match owed.iter().find(|name| !is_given(name)) {
            None => Ok(()),
            Some(name) => Err(Error::Invalid(format!(
                "this turn leaves out the layer \"{}\", so a restore would bring that from another moment; give it, or name it as dropped",
                excerpt(name.as_bytes(), 80)
            ))),
        }
    }

    async fn layers_at_head(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        run: &Run,
        agent: &AgentId,
    ) -> Result<BTreeSet<String>> {
        let head = run.board.borrow().head;
        let state =
            self.agent_state(sandbox, &self.manifest(&sandbox.key, head).await?, agent).await?;
        Ok(state.as_deref().and_then(decode).as_ref().map(names).unwrap_or_default())
    }
}
