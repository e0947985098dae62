//! A sandbox's calls to models. Each goes on to its end though its agent is gone, and its reply waits for
//! the same request to come again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed};

use tokio::sync::{mpsc, watch};
use turnpoint_catalog::Reply;
use turnpoint_engine::random;
use turnpoint_llm::{Call, Outcome, Tape};
use turnpoint_model::{AgentId, CallId, Digest, Entry};

use super::Piece;
use crate::{Coordinator, Error, Result, commands::Caller, run::Run, sandbox::Sandbox};

const MAX_CALLS: usize = 128;
const MAX_REQUESTS_BYTES: usize = 256 << 20;

/// Those that are under way, or being passed on.
#[derive(Default)]
pub struct Calls(Mutex<Vec<Slot>>);

struct Slot {
    id: CallId,
    agent: AgentId,
    /// `None` if no other request may have its reply.
    request: Option<Digest>,
    tape: watch::Sender<Tape>,
    /// Once it is over, whether its reply is in the catalog.
    stored: watch::Sender<Option<bool>>,
    /// Of its request.
    bytes: usize,
    holder: Option<Holder>,
}

struct Holder {
    run: Arc<Run>,
    out: mpsc::Sender<Piece>,
    /// It has had the whole reply, though the catalog may not say so yet.
    has_all: bool,
}

/// The right to pass a reply on.
pub(super) struct Hold {
    pub id: CallId,
    pub tape: watch::Sender<Tape>,
    pub is_replay: bool,
    stored: watch::Sender<Option<bool>>,
    sandbox: Arc<Sandbox>,
    agent: AgentId,
    out: mpsc::Sender<Piece>,
}

impl Calls {
    pub fn is_waiting(&self, agent: &AgentId) -> bool {
        self.slots().iter().any(|it| it.agent == *agent && it.holder.is_some())
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn trim(&self) {
        self.slots().retain(|it| it.holder.is_some() || it.stored.borrow().is_none());
    }
}

impl Slot {
    fn new(id: CallId, agent: &AgentId, request: Option<Digest>, stored: Option<Tape>) -> Self {
        let (stored, tape) =
            (watch::Sender::new(stored.as_ref().map(|_| true)), stored.unwrap_or_default());
        Self {
            id,
            agent: agent.clone(),
            request,
            tape: watch::Sender::new(tape),
            stored,
            bytes: 0,
            holder: None,
        }
    }

    fn is_held(&self) -> bool {
        self.holder
            .as_ref()
            .is_some_and(|it| it.run.running().is_ok() && (it.has_all || !it.out.is_closed()))
    }

    fn hold(&mut self, caller: &Caller, out: &mpsc::Sender<Piece>, is_replay: bool) -> Hold {
        self.holder = Some(Holder { run: caller.run.clone(), out: out.clone(), has_all: false });
        let (tape, stored) = (self.tape.clone(), self.stored.clone());
        Hold {
            id: self.id,
            tape,
            is_replay,
            stored,
            sandbox: caller.sandbox.clone(),
            agent: caller.agent.clone(),
            out: out.clone(),
        }
    }
}

impl Hold {
    pub fn has_all(&self) {
        let mut slots = self.sandbox.calls.slots();
        let holders = slots.iter_mut().filter(|it| it.id == self.id).flat_map(|it| &mut it.holder);
        holders.filter(|it| it.out.same_channel(&self.out)).for_each(|it| it.has_all = true);
    }

    /// Waits until the call is over.
    pub async fn is_stored(&self) -> bool {
        self.stored.subscribe().wait_for(Option::is_some).await.is_ok_and(|it| *it == Some(true))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.sandbox.pulse.refresh(&self.agent);
        for slot in self.sandbox.calls.slots().iter_mut().filter(|it| it.id == self.id) {
            slot.holder.take_if(|it| it.out.same_channel(&self.out));
        }
        self.sandbox.calls.trim();
    }
}

impl Coordinator {
    /// A reply that nobody has had, or whose delivery a restore undid, is given in place of a new one.
    pub(super) async fn join_or_send(
        self: &Arc<Self>,
        caller: &Caller,
        call: Call,
        out: &mpsc::Sender<Piece>,
    ) -> Result<Hold> {
        let Caller { sandbox, agent, .. } = caller;
        let request = call.is_chat.then_some(call.digest);
        if call.is_chat && !call.wants_a_fresh_reply() {
            let taken = {
                let mut slots = sandbox.calls.slots();
                let is_free =
                    |it: &&mut Slot| it.request == request && it.agent == *agent && !it.is_held();
                // One that is over is for the catalog to offer, which knows whether it was delivered.
                if let Some(slot) =
                    slots.iter_mut().filter(is_free).find(|it| it.stored.borrow().is_none())
                {
                    return Ok(slot.hold(caller, out, true));
                }
                Vec::from_iter(slots.iter().filter(|it| it.is_held()).map(|it| it.id))
            };
            for id in sandbox
                .tenancy
                .outlast(|| self.catalog.undelivered(&sandbox.key, agent, call.digest))
                .await?
            {
                if !taken.contains(&id)
                    && let Some(hold) = self.load(caller, id, out, false).await?
                {
                    return Ok(hold);
                }
            }
        }
        let mut slots = sandbox.calls.slots();
        refuse_if_full(slots.len(), slots.iter().map(|it| it.bytes).sum::<usize>() + call.bytes())?;
        let mut slot =
            Slot { bytes: call.bytes(), ..Slot::new(random().into(), agent, request, None) };
        let (hold, ends) =
            (slot.hold(caller, out, false), (slot.tape.clone(), slot.stored.clone()));
        slots.push(slot);
        tokio::spawn(self.clone().fly(caller.clone(), hold.id, call, ends));
        Ok(hold)
    }

    /// For an agent that was restored with part of a reply.
    pub(super) async fn rejoin(
        &self,
        caller: &Caller,
        id: CallId,
        out: &mpsc::Sender<Piece>,
    ) -> Result<Hold> {
        let under_way = caller
            .sandbox
            .calls
            .slots()
            .iter_mut()
            .find(|it| it.id == id)
            .map(|it| it.hold(caller, out, true));
        match under_way {
            Some(hold) => Ok(hold),
            None => self
                .load(caller, id, out, true)
                .await?
                .ok_or_else(|| Error::NotFound("its reply is lost".into())),
        }
    }

    /// `None` if it is damaged, or is another's and not `by_right`.
    async fn load(
        &self,
        caller: &Caller,
        id: CallId,
        out: &mpsc::Sender<Piece>,
        by_right: bool,
    ) -> Result<Option<Hold>> {
        let stored =
            caller.sandbox.tenancy.outlast(|| self.catalog.reply(&caller.sandbox.key, id)).await?;
        let Some(tape) = stored.as_deref().and_then(Tape::decode) else { return Ok(None) };
        let mut slots = caller.sandbox.calls.slots();
        if let Some(slot) = slots.iter_mut().find(|it| it.id == id) {
            return Ok((by_right || !slot.is_held()).then(|| slot.hold(caller, out, true)));
        }
        let mut slot = Slot::new(id, &caller.agent, None, Some(tape));
        let hold = slot.hold(caller, out, true);
        slots.push(slot);
        Ok(Some(hold))
    }

    async fn fly(
        self: Arc<Self>,
        Caller { sandbox, agent, .. }: Caller,
        id: CallId,
        call: Call,
        (tape, stored): (watch::Sender<Tape>, watch::Sender<Option<bool>>),
    ) {
        let Outcome { retries, tokens, text } = self.proxy.upstream.send(&call, &tape).await;
        let (model, status) =
            (call.model.clone(), tape.borrow().head.as_ref().map_or(0, |it| it.status));
        let is_answer = call.is_chat && text.is_some();
        let entry = match text {
            Some(_) => {
                Entry::ModelAnswered { call: id, agent: agent.clone(), model, tokens, retries }
            }
            None => Entry::ModelFailed {
                call: id,
                agent: agent.clone(),
                model,
                status,
                tokens,
                retries,
            },
        };
        sandbox.minutes.known.send_modify(|known| known.apply(&entry));
        let recorded = match text.filter(|_| is_answer) {
            Some(text) => {
                // Its agent is getting further, so this is no loop of crashes.
                sandbox.recoveries.store(0, Relaxed);
                let (bytes, messages) =
                    tokio::task::block_in_place(|| (tape.borrow().encode(), call.messages(text)));
                let reply = Reply { call: id, agent, request: call.digest, bytes, messages };
                self.catalog.add_reply(&sandbox.key, reply, &entry).await
            }
            None => self.catalog.record(&sandbox.key, &[entry], Default::default()).await.map(drop),
        };
        if let Err(error) = &recorded {
            tracing::warn!(sandbox = %sandbox.name, %error, "a model's answer is not on record");
        }
        stored.send_replace(Some(is_answer && recorded.is_ok()));
        sandbox.calls.trim();
    }
}

pub(super) fn refuse_if_full(calls: usize, bytes: usize) -> Result<()> {
    match calls < MAX_CALLS && bytes <= MAX_REQUESTS_BYTES {
        true => Ok(()),
        false => {
            Err(Error::NoSpace("too many of the sandbox's calls to models are under way".into()))
        }
    }
}
