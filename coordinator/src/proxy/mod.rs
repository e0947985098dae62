//! The LLM proxy. A request ends the turn, and whatever in its reply would let the agent act waits for the gate.

mod calls;
mod inside;
mod link;
mod outside;

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

pub use calls::Calls;
pub use outside::PATH_AMONG_PEERS;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};
use turnpoint_llm::{Call, End, Head, Request, Tape, Upstream};
use turnpoint_model::{CallId, Wish};
use turnpoint_wire::relay::MAX_PIECE_BYTES;

use self::{calls::Hold, outside::Door};
use crate::{
    Coordinator, Error, Result,
    commands::Caller,
    fleet::Member,
    listener::{Listener, Tls},
    requests::Stamp,
    to_the_end,
    turns::Given,
};

/// The least and the most time between two tries at what an agent inside needs.
const PERIODS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));
/// A checkpoint has all of the model's time, and would slow other requests on their way there. So it starts
/// once none has come for the first of these, or after the second.
const RIGHT_OF_WAY: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(100));
/// Reading a smaller request takes less time than moving other tasks off its thread.
const LARGE_BYTES: usize = 256 << 10;
const BUFFERED_PIECES: usize = 8;

pub struct Options {
    /// For agents on the host. Those inside a sandbox need none.
    pub address: Option<SocketAddr>,
    /// It is used only beyond loopback.
    pub tls: Option<Tls>,
    pub upstream: Upstream,
    /// Patterns for the models whose calls end no turn.
    pub helpers: Vec<String>,
}

pub struct Proxy {
    pub upstream: Upstream,
    helpers: Vec<String>,
    door: Option<Door>,
    /// Told of each request.
    traffic: watch::Sender<()>,
}

/// Of a reply, on its way to an agent.
enum Piece {
    Head(Option<CallId>, Head),
    Body {
        offset: usize,
        data: Vec<u8>,
    },
    /// Answered once all before it is in the sandbox.
    Receipt(oneshot::Sender<()>),
    End(End),
}

#[derive(Clone, Copy)]
enum Place {
    Outside,
    /// With the call whose reply it has part of, and how much.
    Inside(Option<(CallId, usize)>),
}

impl Proxy {
    pub async fn open(
        Options { address, tls, upstream, helpers }: Options,
        state_dir: &Path,
        fleet: Option<&Member>,
    ) -> Result<(Self, Option<Listener>)> {
        let (door, listener) = Door::open(address, tls, state_dir, fleet).await?;
        Ok((Self { upstream, helpers, door, traffic: Default::default() }, listener))
    }

    pub fn url(&self) -> Option<&str> {
        self.door.as_ref()?.url.as_deref()
    }

    async fn give_way(&self) {
        let mut traffic = self.traffic.subscribe();
        let lull = async { while timeout(RIGHT_OF_WAY.0, traffic.changed()).await.is_ok() {} };
        let _ = timeout(RIGHT_OF_WAY.1, lull).await;
    }
}

impl Coordinator {
    /// Sends all of a reply, or an error's. It stops soon after `out` is closed.
    async fn converse(
        self: &Arc<Self>,
        caller: Caller,
        request: Request,
        place: Place,
        out: &mpsc::Sender<Piece>,
    ) {
        let mut sent =
            if let Place::Inside(Some((_, offset))) = place { Some(offset) } else { None };
        if let Err(error) = self.answer(&caller, request, place, &mut sent, out).await {
            tracing::debug!(sandbox = %caller.sandbox.name, %error, "a call to a model was not answered");
            match sent {
                None => refuse(&error, out).await,
                Some(_) => drop(out.send(Piece::End(End::Broken)).await),
            }
        }
    }

    /// `sent` is how much of the body has been, once the head has.
    async fn answer(
        self: &Arc<Self>,
        caller: &Caller,
        request: Request,
        place: Place,
        sent: &mut Option<usize>,
        out: &mpsc::Sender<Piece>,
    ) -> Result<()> {
        let Caller { sandbox, run, agent, .. } = caller;
        self.proxy.traffic.send_replace(());
        let call = match request.body.len() {
            ..LARGE_BYTES => Call::read(request),
            _ => tokio::task::block_in_place(|| Call::read(request)),
        };
        let call = call.map_err(Error::NotFound)?;
        let ends_turn =
            call.is_chat && !call.is_for_a_helper(&self.proxy.helpers) && sent.is_none();
        // A host that may have lost the sandbox pays for no call.
        sandbox.tenancy.leased().await?;
        run.running()?;
        if ends_turn {
            // Nothing is paid for a turn that would be refused.
            sandbox
                .tenancy
                .outlast(|| self.check_layers(sandbox, run, agent, (false, None)))
                .await?;
            sandbox.pulse.beat(agent);
        }
        let hold = match place {
            Place::Inside(Some((id, _))) => {
                drop(call);
                self.rejoin(caller, id, out).await?
            }
            _ => self.join_or_send(caller, call, out).await?,
        };
        let is_inside = matches!(place, Place::Inside(_));
        // It takes locks, so it must not stall with a slow reader.
        let (this, ender) = (self.clone(), caller.clone());
        let gate = to_the_end(async move {
            if !ends_turn {
                return Ok(());
            }
            this.proxy.give_way().await;
            this.end_turn_and_wait(&ender, is_inside).await
        });
        let end = play(&hold, gate, is_inside, sent, out).await?;
        let finish = async || drop(out.send(Piece::End(end)).await);
        // Inside, a cut before the record must find the relay with this reply, and one after its end must
        // find the record. An agent outside is in no cut, and need not wait.
        if is_inside {
            let (receipt, taken) = oneshot::channel();
            if out.send(Piece::Receipt(receipt)).await.is_err() || taken.await.is_err() {
                run.running()?;
            }
        } else {
            finish().await;
        }
        if hold.is_stored().await {
            sandbox
                .tenancy
                .outlast(|| self.catalog.deliver(&run.lease, hold.id, hold.is_replay))
                .await?;
        }
        if is_inside {
            finish().await;
        }
        Ok(())
    }

    /// An agent inside cannot be told of a failed checkpoint, so it waits until one succeeds.
    async fn end_turn_and_wait(self: &Arc<Self>, caller: &Caller, is_inside: bool) -> Result<()> {
        let Caller { sandbox, run, agent, .. } = caller;
        let end =
            || self.end_turn(caller.clone(), Given::default(), Wish::default(), Stamp::none());
        let turn = sandbox.tenancy.outlast(end).await?.number;
        let mut wait = PERIODS.0;
        loop {
            // Its subagents may keep on ending later turns, which this one need not wait for.
            let overtaken = run
                .wait_for(|it| it.head >= turn && it.gate(agent).is_some_and(|it| it.turn != turn));
            let passed = tokio::select! {
                biased;
                passed = self.pass_gate(sandbox, run, agent, false) => passed.map(drop),
                () = overtaken => Ok(()),
            };
            match passed {
                Err(Error::NotDurable(..) | Error::Overdue(..) | Error::Unavailable(_))
                    if is_inside =>
                {
                    tokio::time::sleep(wait).await
                }
                passed => return passed.and(sandbox.minutes.check_seat(agent, caller.seat)),
            }
            wait = PERIODS.1.min(2 * wait);
        }
    }
}

/// Passes on the head and the body as soon as each byte may go. An agent inside gets nothing before its
/// checkpoint, and nothing to act on before the reply is stored.
async fn play(
    hold: &Hold,
    gate: impl Future<Output = Result<()>>,
    is_inside: bool,
    sent: &mut Option<usize>,
    out: &mpsc::Sender<Piece>,
) -> Result<End> {
    let (mut gate, mut tape) = (std::pin::pin!(gate), hold.tape.subscribe());
    let (mut is_open, mut is_settled, mut has_all) = (false, !is_inside, false);
    let hung_up = || Error::Refused("the agent hung up".into());
    loop {
        let (next, last) = {
            let (tape, may) =
                (tape.borrow_and_update(), (is_open || !is_inside, is_open && is_settled));
            let is_final = may.1 && (tape.has_last_event || tape.end.is_some());
            (next_piece(&tape, hold.id, *sent, may), is_final.then_some(tape.body.len()))
        };
        let piece = match next {
            Some(Piece::End(end)) => return Ok(end).inspect(|_| hold.has_all()),
            Some(piece) => piece,
            None => {
                tokio::select! {
                    biased;
                    passed = &mut gate, if !is_open => is_open = passed.map(|()| true)?,
                    _ = hold.is_stored(), if !is_settled => is_settled = true,
                    _ = tape.changed() => {}
                    () = out.closed(), if !has_all => return Err(hung_up()),
                }
                continue;
            }
        };
        let length = if let Piece::Body { data, .. } = &piece { data.len() } else { 0 };
        *sent = Some(sent.unwrap_or(0) + length);
        if *sent == last && !out.is_closed() {
            has_all = true;
            hold.has_all();
        }
        out.send(piece).await.or_else(|_| if has_all { Ok(()) } else { Err(hung_up()) })?;
    }
}

fn next_piece(
    tape: &Tape,
    id: CallId,
    sent: Option<usize>,
    (may_read, may_act): (bool, bool),
) -> Option<Piece> {
    let limit = if may_act { tape.body.len() } else { tape.free.filter(|_| may_read)? };
    match sent {
        None => Some(Piece::Head(Some(id), tape.head.clone()?)),
        Some(offset) if offset < limit => Some(Piece::Body {
            offset,
            data: tape.body[offset..limit.min(offset + MAX_PIECE_BYTES)].into(),
        }),
        Some(_) => tape.end.filter(|_| may_act).map(Piece::End),
    }
}

async fn refuse(error: &Error, out: &mpsc::Sender<Piece>) {
    let status = error.http_status();
    let Tape { head, body, .. } = Tape::refusal(status, error.kind().1, &error.to_string());
    let head = head.map(|head| Piece::Head(None, head));
    for piece in
        head.into_iter().chain([Piece::Body { offset: 0, data: body }, Piece::End(End::Whole)])
    {
        let _ = out.send(piece).await;
    }
}
