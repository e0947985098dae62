//! A sandbox's checkpoints that are on this host alone, the task that uploads them, and the waits for that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use turnpoint_catalog::{Holder, Outcome, unix_ms};
use turnpoint_model::TurnNumber;

use super::Remote;
use crate::{Coordinator, Error, Result, sandbox::Sandbox};

/// The least and the most time between two tries.
const PERIODS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
/// After this many failures that are not the store's, later checkpoints go first.
const MAX_FAILURES: u32 = 5;
/// Those that were given up are tried again this often.
const SECOND_WIND: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Backlog(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// Each with when it ended.
    turns: BTreeMap<TurnNumber, u64>,
    /// One leaves `turns` only once a later turn is remote.
    given_up: BTreeMap<TurnNumber, Setback>,
    last_sent: Option<TurnNumber>,
    has_sleep: bool,
    /// The catalog is read again while these differ.
    reviews_asked: u64,
    reviews_done: u64,
    /// Of the last try.
    failure: Option<String>,
    /// No turn up to this one holds the gate.
    excused: Option<TurnNumber>,
}

struct Setback {
    why: String,
    /// It could not be restored here either.
    is_damaged: bool,
}

impl State {
    fn next(&self) -> Option<TurnNumber> {
        self.turns.keys().copied().find(|it| !self.given_up.contains_key(it))
    }

    fn has_work(&self) -> bool {
        self.reviews_asked != self.reviews_done || self.has_sleep || self.next().is_some()
    }

    fn sent(&mut self, turn: TurnNumber) {
        self.turns.retain(|it, _| *it > turn || *it < turn && !self.given_up.contains_key(it));
        self.given_up.remove(&turn);
        self.last_sent = self.last_sent.max(Some(turn));
    }

    fn give_up(&mut self, turn: TurnNumber, setback: Setback) {
        self.given_up.insert(turn, setback);
        if Some(turn) < self.last_sent {
            self.turns.remove(&turn);
        }
    }

    fn take_up_again(&mut self, even_damaged: bool) {
        for (turn, _) in self.given_up.extract_if(.., |_, it| even_damaged || !it.is_damaged) {
            self.turns.entry(turn).or_insert_with(unix_ms);
        }
    }

    /// Why a move would lose something.
    fn loss(&self, head: TurnNumber) -> Option<String> {
        let (turn, setback) = self.given_up.iter().find(|it| *it.0 == head || !it.1.is_damaged)?;
        Some(format!("turn {turn} cannot be uploaded: {}", setback.why))
    }

    /// The turn that holds a gate: that which it needs, or else one that ended before some time.
    fn holder(&self, needed: Option<TurnNumber>, before_unix_ms: u64) -> Option<TurnNumber> {
        let is_unsent = |it: &_| self.turns.contains_key(it) || self.given_up.contains_key(it);
        let late = self.turns.iter().filter(|it| *it.1 < before_unix_ms).map(|it| *it.0);
        needed.filter(is_unsent).into_iter().chain(late).find(|it| Some(*it) > self.excused)
    }
}

impl Backlog {
    /// For a change that the uploader has to look up.
    pub fn review(&self) {
        self.0.send_modify(|it| it.reviews_asked += 1);
    }

    pub async fn reviewed(&self) {
        let asked = self.0.borrow().reviews_asked;
        self.wait_for(|it| it.reviews_done >= asked).await;
    }

    pub fn excuse(&self) {
        self.0.send_modify(|it| {
            it.excused = it.turns.keys().chain(it.given_up.keys()).copied().max().max(it.excused)
        });
    }

    /// How many, since when, and any failure.
    pub fn summary(&self) -> (usize, Option<u64>, Option<String>) {
        let state = self.0.borrow();
        let failure = state.failure.as_ref().or(state.given_up.values().next().map(|it| &it.why));
        (state.turns.len(), state.turns.values().copied().min(), failure.cloned())
    }

    async fn wait_for(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

impl Coordinator {
    /// For a checkpoint that has just been committed.
    pub(crate) fn upload_soon(&self, sandbox: &Sandbox, turn: TurnNumber) {
        if self.remote.is_some() {
            sandbox.backlog.0.send_modify(|it| _ = it.turns.insert(turn, unix_ms()));
        }
    }

    /// For as long as the sandbox is here.
    pub(crate) fn keep_uploading(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if self.remote.is_some() {
            tokio::spawn(upload(
                self.clone(),
                Arc::downgrade(sandbox),
                sandbox.backlog.0.subscribe(),
            ));
        }
    }

    pub(crate) async fn read_backlog(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let asked = sandbox.backlog.0.borrow().reviews_asked;
        let unsent = remote.catalog.unsent(&sandbox.key).await?;
        sandbox.backlog.0.send_modify(|state| {
            for turn in unsent.turns.iter().filter(|it| !state.given_up.contains_key(&it.number)) {
                state
                    .turns
                    .entry(turn.number)
                    .or_insert(turn.ended_unix_ms.max(remote.joined_unix_ms));
            }
            (state.has_sleep, state.reviews_done) = (unsent.sleep, asked);
        });
        Ok(())
    }

    /// Checkpoints that are not remote, and their parents: a stream starts from one, and so may a takeover.
    pub(crate) async fn needed_for_uploads(
        &self,
        sandbox: &Sandbox,
    ) -> Result<BTreeSet<TurnNumber>> {
        let Some(remote) = &self.remote else { return Ok(BTreeSet::new()) };
        let unsent = remote.catalog.unsent(&sandbox.key).await?.turns.into_iter();
        let with_parents = unsent.flat_map(|turn| match turn.outcome {
            Outcome::Durable { parent, .. } => [Some(turn.number), parent],
            _ => [None; 2],
        });
        Ok(with_parents.flatten().collect())
    }

    /// What holds the gate of an agent that is at `turn`, if anything does.
    pub(crate) fn lagging(&self, sandbox: &Sandbox, turn: TurnNumber) -> Option<TurnNumber> {
        let before_unix_ms =
            unix_ms().saturating_sub(self.remote.as_ref()?.max_lag.as_millis() as u64);
        sandbox
            .backlog
            .0
            .borrow()
            .holder(sandbox.spec.policy.wait_for_remote.then_some(turn), before_unix_ms)
    }

    /// Waits until a turn is not in the backlog, or is excused. It says why that will not be, or is not yet.
    pub(crate) async fn await_upload(
        &self,
        sandbox: &Sandbox,
        turn: TurnNumber,
        (patience, stops_at_a_failure): (Duration, bool),
    ) -> Option<String> {
        let is_over = |it: &State| {
            !it.turns.contains_key(&turn)
                || it.given_up.contains_key(&turn)
                || stops_at_a_failure && it.failure.is_some()
        };
        let _ = timeout(patience, sandbox.backlog.wait_for(is_over)).await;
        let state = sandbox.backlog.0.borrow();
        let waiting = || state.failure.clone().unwrap_or("it is still being uploaded".into());
        let given_up = state.given_up.get(&turn).map(|it| it.why.clone());
        given_up.or(state.turns.contains_key(&turn).then(waiting))
    }

    /// Waits for all that has been committed, sleep included. It fails once uploads have for `patience`.
    pub(crate) async fn upload_all(&self, sandbox: &Sandbox, patience: Duration) -> Result<()> {
        let backlog = &sandbox.backlog;
        backlog.0.send_modify(|it| it.take_up_again(false));
        backlog.review();
        let (asked, head) = (backlog.0.borrow().reviews_asked, sandbox.run().board.borrow().head);
        let last = backlog.0.borrow().turns.keys().copied().max();
        let is_done = |it: &State| {
            let is_working = sandbox.run().running().is_ok();
            it.reviews_done >= asked
                && !it.has_sleep
                && it.next().is_none_or(|next| is_working && Some(next) > last)
        };
        let failing = async {
            loop {
                backlog.wait_for(|it| it.failure.is_some()).await;
                if timeout(patience, backlog.wait_for(|it| it.failure.is_none())).await.is_err() {
                    return backlog.0.borrow().failure.clone();
                }
            }
        };
        let failure = tokio::select! {
            () = backlog.wait_for(is_done) => backlog.0.borrow().loss(head),
            failure = failing => failure,
            () = sandbox.tenancy.left() => return Err(Error::Moved),
        };
        failure.map_or(Ok(()), |why| {
            Err(Error::Refused(format!("{} is not all in the remote store: {why}", sandbox.name)))
        })
    }

    /// One piece of a backlog's work.
    async fn upload_next(
        self: &Arc<Self>,
        remote: &Remote,
        sandbox: &Sandbox,
        failures: u32,
    ) -> Result<()> {
        let (state, key) = (&sandbox.backlog.0, &sandbox.key);
        let (is_stale, next) = {
            let state = state.borrow();
            (state.reviews_asked != state.reviews_done, state.next())
        };
        if is_stale {
            return self.read_backlog(sandbox).await;
        }
        let Some(turn) = next else {
            if let Some(saved) = self.catalog.sleep(key).await? {
                // It may have woken meanwhile.
                let holder = Holder::Sleep(saved.manifest.encode().1);
                self.send_checkpoint(remote, sandbox, saved.manifest, holder)
                    .await
                    .inspect_err(|_| sandbox.backlog.review())?;
            }
            state.send_modify(|it| it.has_sleep = false);
            return Ok(());
        };
        let sent = async {
            match self.catalog.turn(key, turn).await?.filter(|it| !it.remote && !it.collected) {
                Some(_) => {
                    self.send_checkpoint(
                        remote,
                        sandbox,
                        self.manifest(key, turn).await?,
                        Holder::Turn(turn),
                    )
                    .await
                }
                None => Ok(()),
            }
        };
        match sent.await {
            Ok(()) => {
                state.send_modify(|it| it.sent(turn));
                sandbox.untidy.notify_one();
            }
            Err(error @ (Error::Damaged(_) | Error::Failed(_))) if failures >= MAX_FAILURES => {
                tracing::error!(sandbox = %sandbox.name, %turn, %error, "a checkpoint cannot be uploaded");
                let is_damaged = matches!(error, Error::Damaged(_));
                state.send_modify(|it| {
                    it.give_up(turn, Setback { why: error.to_string(), is_damaged })
                });
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

async fn upload(this: Arc<Coordinator>, sandbox: Weak<Sandbox>, mut state: watch::Receiver<State>) {
    let (mut failures, mut wait, mut second_wind) = (0, PERIODS.0, Instant::now() + SECOND_WIND);
    loop {
        let has_work = timeout_at(second_wind, state.wait_for(State::has_work)).await.is_ok();
        let (Some(remote), Some(sandbox)) = (&this.remote, sandbox.upgrade()) else { return };
        let backlog = &sandbox.backlog.0;
        if sandbox.tenancy.has_left() {
            return;
        }
        if !has_work || second_wind <= Instant::now() {
            backlog.send_modify(|it| it.take_up_again(true));
            second_wind = Instant::now() + SECOND_WIND;
            continue;
        }
        match this.upload_next(remote, &sandbox, failures).await {
            Ok(()) => {
                // A review that succeeds says nothing of the store.
                if backlog.send_if_modified(|it| {
                    (it.next().is_some() || !it.has_sleep) && it.failure.take().is_some()
                }) {
                    (failures, wait) = (0, PERIODS.0);
                }
            }
            Err(error) => {
                this.metrics.upload_failures.inc();
                failures += u32::from(!matches!(error, Error::Unavailable(_)));
                backlog.send_modify(|it| {
                    if it.failure.replace(error.to_string()).is_none() {
                        tracing::warn!(sandbox = %sandbox.name, %error, "an upload will be tried again");
                    }
                });
                drop(sandbox);
                sleep(wait).await;
                wait = PERIODS.1.min(2 * wait);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(turns: &[u64]) -> State {
        State {
            turns: turns.iter().map(|&it| (TurnNumber(it), it * 10)).collect(),
            ..State::default()
        }
    }

    #[test]
    fn a_gate_is_held_by_its_own_turn_or_by_a_late_one_unless_that_is_excused() {
        for (needed, before_unix_ms, excused, expected) in [
            (None, 30, None, None),
            (None, 31, None, Some(3)),
            (None, 31, Some(3), None),
            (None, 41, Some(3), Some(4)),
            (Some(2), 0, None, None),
            (Some(4), 0, Some(3), Some(4)),
            (Some(4), 99, Some(4), None),
        ] {
            let state = State { excused: excused.map(TurnNumber), ..state(&[3, 4]) };
            assert_eq!(
                state.holder(needed.map(TurnNumber), before_unix_ms),
                expected.map(TurnNumber)
            );
        }
    }

    #[test]
    fn a_turn_that_was_given_up_lags_until_a_later_one_is_remote() {
        let (mut state, first) = (state(&[1, 2, 3]), TurnNumber(1));
        state.give_up(first, Setback { why: "it is damaged".into(), is_damaged: true });
        assert_eq!((state.next(), state.holder(None, 99)), (Some(TurnNumber(2)), Some(first)));
        state.sent(TurnNumber(2));
        assert_eq!(
            (state.holder(None, 99), state.holder(Some(first), 0)),
            (Some(TurnNumber(3)), Some(first))
        );
    }

    #[test]
    fn a_turn_that_was_given_up_is_tried_again_and_stops_a_move_unless_it_is_damaged() {
        for is_damaged in [false, true] {
            let (mut state, [first, head]) = (state(&[1, 2]), [1, 2].map(TurnNumber));
            let setback = || Setback { why: "no".into(), is_damaged };
            state.give_up(first, setback());
            state.sent(head);
            assert_eq!(
                (state.loss(head).is_none(), state.loss(first).is_some()),
                (is_damaged, true)
            );
            state.take_up_again(false);
            assert_eq!(state.next().is_none(), is_damaged);
            state.take_up_again(true);
            assert_eq!(state.next(), Some(first));
            state.give_up(first, setback());
            assert_eq!(state.holder(None, u64::MAX), None);
        }
    }
}
