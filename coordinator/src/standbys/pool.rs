//! Which standbys are wanted, and which of those fit the budget. No I/O.

use std::time::{Duration, Instant};

use turnpoint_engine::Plan;
use turnpoint_model::{Digest, InstanceId, Network, Parts, SandboxId, SavedState, Spec};

/// Of a wish, and of a standby, whose clocks run on while it waits.
const LIFETIME: Duration = Duration::from_secs(300);
/// Wishes that are not met cost little, but are searched.
const MAX_WISHES: usize = 1024;

/// In rising order of claim on the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// A crash would go back to it.
    Head,
    /// A sandbox was made from the root tree with this digest.
    Fresh(Digest),
    /// It was pinned, rewound to or forked.
    Chosen,
}

#[derive(Clone)]
pub struct Wish {
    pub reason: Reason,
    /// Its instance is the standby.
    pub plan: Plan,
    pub state: SavedState,
}

struct Entry {
    wish: Wish,
    wanted: Instant,
    /// How often, while it has lasted.
    times: u32,
    bytes: Option<u64>,
    made: Option<Instant>,
}

/// What the keeper should do next.
pub enum Chore {
    Measure(Wish),
    Make(Wish),
}

/// What no entry needs any more.
#[derive(Default)]
pub struct Litter {
    pub instances: Vec<InstanceId>,
    /// Of root trees.
    pub states: Vec<SavedState>,
}

#[derive(Default)]
pub struct Pool {
    /// The strongest claim first, and among equals the latest.
    entries: Vec<Entry>,
    pub litter: Litter,
    pub used: u64,
}

impl Wish {
    /// Whether one standby would serve both.
    fn is_like(&self, other: &Self) -> bool {
        let built = |Wish { plan: Plan { spec, .. }, reason, .. }: &Wish| {
            let network = spec.network.clone().map(|it| Network { ports: Vec::new(), ..it });
            let rest =
                Spec { runtime: spec.runtime, limits: spec.limits, network, ..Spec::default() };
            match reason {
                Reason::Fresh(_) => rest,
                _ => Spec { hostname: spec.hostname.clone(), id_base: spec.id_base, ..rest },
            }
        };
        let is_same = match (self.reason, other.reason) {
            (Reason::Fresh(_), _) | (_, Reason::Fresh(_)) => self.reason == other.reason,
            _ => self.state.is_like(&other.state),
        };
        is_same && self.plan.tenant == other.plan.tenant && built(self) == built(other)
    }

    fn rank(&self) -> u8 {
        match self.reason {
            Reason::Head => 0,
            Reason::Fresh(_) => 1,
            Reason::Chosen => 2,
        }
    }

    fn is_of(&self, sandbox: SandboxId) -> bool {
        self.plan.sandbox == sandbox && !matches!(self.reason, Reason::Fresh(_))
    }
}

impl Entry {
    /// A root tree is busy from its second sandbox on.
    fn has_claim(&self) -> bool {
        self.times > 1 || !matches!(self.wish.reason, Reason::Fresh(_))
    }
}

impl Pool {
    pub fn wish(&mut self, wish: Wish, now: Instant) {
        let mut entry = match self.entries.iter().position(|it| it.wish.is_like(&wish)) {
            Some(at) => {
                let mut entry = self.entries.remove(at);
                entry.wish.reason = entry.wish.reason.max(wish.reason);
                self.litter
                    .states
                    .extend(matches!(wish.reason, Reason::Fresh(_)).then(|| wish.state.clone()));
                entry
            }
            None => Entry { wish: wish.clone(), wanted: now, times: 0, bytes: None, made: None },
        };
        (entry.wanted, entry.times) = (now, entry.times.saturating_add(1));
        if wish.reason == Reason::Head {
            self.drop_if(|it| it.wish.reason == Reason::Head && it.wish.is_of(wish.plan.sandbox));
        }
        let at = self.entries.partition_point(|it| it.wish.rank() > entry.wish.rank());
        self.entries.insert(at, entry);
        let mut place = 0..;
        self.drop_if(|_| place.next() >= Some(MAX_WISHES));
    }

    /// The plan that a ready standby was built to. Another is made in its place, as `next`.
    pub fn take(&mut self, like: &Wish, next: Plan, now: Instant) -> Option<Plan> {
        let is_ready = |entry: &Entry| entry.made.is_some_and(|made| now - made < LIFETIME);
        let entry = self.entries.iter_mut().find(|it| is_ready(it) && it.wish.is_like(like))?;
        let taken = entry.wish.plan.clone();
        (entry.made, entry.wish.plan.instance) = (None, next.instance);
        if matches!(entry.wish.reason, Reason::Fresh(_)) {
            entry.wish.plan.spec.id_base = next.spec.id_base;
        }
        Some(taken)
    }

    pub fn forget(&mut self, sandbox: SandboxId) {
        self.drop_if(|entry| entry.wish.is_of(sandbox));
    }

    pub fn forget_parts(&mut self, parts: &Parts) {
        self.drop_if(|Entry { wish: Wish { state, .. }, .. }| {
            parts.snapshots.contains(&state.snapshot)
                || state.image.is_some_and(|image| parts.images.contains(&image.id))
        });
    }

    pub fn clear(&mut self) {
        self.drop_if(|_| true);
    }

    /// Gives up what is too old or no longer fits, and then chooses.
    pub fn next_chore(&mut self, budget: u64, now: Instant) -> Option<Chore> {
        self.drop_if(|entry| now - entry.wanted >= LIFETIME);
        let (mut room, mut chore) = (budget, None);
        for entry in self.entries.iter_mut().filter(|it| it.has_claim()) {
            let fits = entry.bytes.is_some_and(|bytes| bytes <= room);
            if entry.made.take_if(|made| !fits || now - *made >= LIFETIME).is_some() {
                self.litter.instances.push(entry.wish.plan.instance);
            }
            match entry.bytes {
                None => _ = chore.get_or_insert_with(|| Chore::Measure(entry.wish.clone())),
                Some(bytes) if fits => room -= bytes,
                Some(_) => {}
            }
            if fits && entry.made.is_none() {
                chore.get_or_insert_with(|| Chore::Make(entry.wish.clone()));
            }
        }
        chore
    }

    pub fn measured(&mut self, instance: InstanceId, bytes: u64) {
        self.find(instance).into_iter().for_each(|entry| entry.bytes = Some(bytes));
    }

    pub fn made(&mut self, instance: InstanceId, now: Instant) {
        match self.find(instance) {
            Some(entry) => entry.made = Some(now),
            None => self.litter.instances.push(instance),
        }
    }

    pub fn failed(&mut self, instance: InstanceId) {
        self.drop_if(|entry| entry.wish.plan.instance == instance);
    }

    /// How many are ready, and their bytes.
    pub fn ready(&self) -> (u32, u64) {
        let ready = self.entries.iter().filter_map(|entry| entry.made.and(entry.bytes));
        ready.fold((0, 0), |(count, sum), bytes| (count + 1, sum + bytes))
    }

    /// How many have yet to be made, or to be found too large.
    pub fn due(&self, budget: u64) -> u32 {
        let (mut room, mut due) = (budget, 0);
        for entry in self.entries.iter().filter(|it| it.has_claim()) {
            if let Some(rest) = room.checked_sub(entry.bytes.unwrap_or(0)) {
                (room, due) = (rest, due + u32::from(entry.made.is_none()));
            }
        }
        due
    }

    fn find(&mut self, instance: InstanceId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.wish.plan.instance == instance)
    }

    fn drop_if(&mut self, mut goes: impl FnMut(&Entry) -> bool) {
        for Entry { wish, made, .. } in self.entries.extract_if(.., |entry| goes(entry)) {
            self.litter.instances.extend(made.map(|_| wish.plan.instance));
            self.litter
                .states
                .extend(matches!(wish.reason, Reason::Fresh(_)).then_some(wish.state));
        }
    }
}

#[cfg(test)]
mod tests {
    use turnpoint_engine::random;

    use super::*;

    fn wish(reason: Reason) -> Wish {
        let (sandbox, instance) = (random().into(), random().into());
        let plan = Plan { tenant: Default::default(), sandbox, instance, spec: Spec::default() };
        Wish { reason, plan, state: SavedState::of_files(random().into()) }
    }

    /// With room for two. Returns those that were made.
    fn work(pool: &mut Pool, now: Instant) -> Vec<InstanceId> {
        let mut made = Vec::new();
        while let Some(chore) = pool.next_chore(25, now) {
            match chore {
                Chore::Measure(wish) => pool.measured(wish.plan.instance, 10),
                Chore::Make(Wish { plan, .. }) => {
                    pool.made(plan.instance, now);
                    made.push(plan.instance);
                }
            }
        }
        made
    }

    #[test]
    fn the_budget_goes_to_the_strongest_and_latest_claims_while_they_last() {
        let (mut pool, now) = (Pool::default(), Instant::now());
        let [chosen, older, newer, later] =
            [Reason::Chosen, Reason::Head, Reason::Head, Reason::Chosen].map(wish);
        [&chosen, &older, &newer].into_iter().for_each(|it| pool.wish(it.clone(), now));
        assert_eq!(pool.due(25), 3);
        assert_eq!(work(&mut pool, now), [chosen.plan.instance, newer.plan.instance]);
        assert_eq!(pool.due(25), 0);

        pool.wish(later.clone(), now);
        assert_eq!(work(&mut pool, now), [later.plan.instance]);
        assert_eq!((pool.ready(), &*pool.litter.instances), ((2, 20), &[newer.plan.instance][..]));

        assert!(pool.take(&chosen, later.plan.clone(), now + LIFETIME).is_none());
        assert_eq!((work(&mut pool, now + LIFETIME), pool.ready()), (vec![], (0, 0)));
        assert_eq!(pool.litter.instances.len(), 3);
    }

    #[test]
    fn a_standby_serves_only_what_would_have_been_built_alike() {
        let (mut pool, now, chosen) = (Pool::default(), Instant::now(), wish(Reason::Chosen));
        pool.wish(chosen.clone(), now);
        work(&mut pool, now);
        let changes: [fn(&mut Wish); 5] = [
            |it| it.state.snapshot = random().into(),
            |it| _ = it.state.sessions.insert("s".into(), Digest::of(b"")),
            |it| it.plan.spec.limits.pids = 9,
            |it| it.plan.spec.network = Some(Network::default()),
            |it| it.plan.spec.id_base = 1,
        ];
        let mut take = |like: &Wish| pool.take(like, wish(Reason::Head).plan, now).is_some();
        for change in changes {
            let mut other = chosen.clone();
            change(&mut other);
            assert!(!take(&other));
        }
        assert_eq!([take(&chosen), take(&chosen)], [true, false]);
    }
}
