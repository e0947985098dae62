//! The names of what is under the home dataset:
//!
//! ```text
//! base-<number>@import-<digest>         a root tree as imported, once it is whole
//! base-<number>@<snapshot>
//! tree-<instance>@<snapshot>
//! quota-<sandbox>/tree-<instance>@<snapshot>
//! ```
//!
//! Anything else there is someone else's. A promotion or a quota changes names, so a name is good
//! only while its [`Hold`] lasts.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use turnpoint_model::{Digest, SandboxId, SnapshotId};
use turnpoint_zfs::Request;

use super::{
    home::Home,
    lineage::{Dataset, Key, Lineage},
};

const GROUP: &str = "quota-";
const IMPORT: &str = "import-";

pub struct Index {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State {
    home: String,
    pub lineage: Lineage,
    pub groups: BTreeSet<SandboxId>,
    /// Oldest first.
    pub imports: Vec<(Digest, Key)>,
    users: HashMap<Key, usize>,
    claimed: HashSet<Key>,
}

#[derive(Clone, Copy)]
pub enum Thing {
    Dataset(Key),
    Snapshot(SnapshotId),
    /// The one that a dataset has been written over, even if it is doomed.
    Newest(Key),
}

/// Keeps some datasets' names as they are; or, if it is a claim, keeps all others from using them.
pub struct Hold<'a> {
    index: &'a Index,
    keys: Vec<Key>,
}

impl Index {
    /// Every tree counts as running, and every snapshot as wanted, until it is removed again.
    pub fn read(home: &Home) -> io::Result<Self> {
        let mut state = State { home: home.dataset.clone(), ..State::default() };
        let (mut parents, mut imports) = (vec![(home.dataset.clone(), None)], Vec::new());
        while let Some((parent, group)) = parents.pop() {
            for name in home.helpers.ask(&Request::Children(parent.clone()))? {
                let leaf = &name[parent.len() + 1..];
                if let (None, Some(Ok(sandbox))) = (group, leaf.strip_prefix(GROUP).map(str::parse))
                {
                    state.groups.insert(sandbox);
                    parents.push((name, Some(sandbox)));
                } else if let Ok(key) = leaf.parse() {
                    imports.extend(state.read_dataset(home, key, group, &name)?);
                }
            }
        }
        imports.sort();
        state.imports = imports.into_iter().map(|(_, digest, key)| (digest, key)).collect();
        Ok(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Returns after some change, or after `limit`.
    pub fn wait<'a>(&self, state: MutexGuard<'a, State>, limit: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, limit).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Their names. `then` runs at the moment at which they are all there.
    pub fn hold_and<const N: usize>(
        &self,
        things: [Thing; N],
        then: impl FnOnce(&mut State) -> Option<Key>,
    ) -> io::Result<(Hold<'_>, [String; N])> {
        let mut state = self.lock();
        loop {
            let found = things.iter().map(|&thing| state.find(thing)).collect::<Option<Vec<_>>>();
            let (mut keys, names): (Vec<_>, Vec<_>) =
                found.ok_or(rustix::io::Errno::NOENT)?.into_iter().unzip();
            if !keys.iter().any(|key| state.claimed.contains(key)) {
                keys.extend(then(&mut state));
                let names = names.try_into().expect("there is a name for each thing");
                return Ok((self.share(&mut state, keys), names));
            }
            state = self.wait(state, Duration::MAX);
        }
    }

    pub fn hold<const N: usize>(&self, things: [Thing; N]) -> io::Result<(Hold<'_>, [String; N])> {
        self.hold_and(things, |_| None)
    }

    pub fn claim_when_idle(&self, key: Key) -> Hold<'_> {
        let mut state = self.lock();
        while !state.is_idle(key) {
            state = self.wait(state, Duration::MAX);
        }
        self.claim(&mut state, vec![key])
    }

    /// None of them may be claimed.
    pub fn share(&self, state: &mut State, keys: Vec<Key>) -> Hold<'_> {
        keys.iter().for_each(|&key| *state.users.entry(key).or_default() += 1);
        Hold { index: self, keys }
    }

    /// All must be idle.
    pub fn claim(&self, state: &mut State, keys: Vec<Key>) -> Hold<'_> {
        state.claimed.extend(&keys);
        self.share(state, keys)
    }
}

impl State {
    pub fn is_idle(&self, key: Key) -> bool {
        !self.users.contains_key(&key)
    }

    pub fn is_claimed(&self, key: Key) -> bool {
        self.claimed.contains(&key)
    }

    pub fn group_name(&self, sandbox: SandboxId) -> String {
        format!("{}/{GROUP}{sandbox}", self.home)
    }

    pub fn name(&self, key: Key) -> String {
        match self.lineage.dataset(key).and_then(|dataset| dataset.group) {
            Some(sandbox) => format!("{}/{key}", self.group_name(sandbox)),
            None => format!("{}/{key}", self.home),
        }
    }

    pub fn import_name(&self, key: Key, digest: Digest) -> String {
        format!("{}@{IMPORT}{digest}", self.name(key))
    }

    fn find(&self, thing: Thing) -> Option<(Key, String)> {
        let snapshot = match thing {
            Thing::Dataset(key) => {
                let dataset = self.lineage.dataset(key).filter(|dataset| !dataset.is_retired);
                return dataset.map(|_| (key, self.name(key)));
            }
            Thing::Snapshot(snapshot) => self.lineage.is_kept(snapshot).then_some(snapshot)?,
            Thing::Newest(key) => self.lineage.dataset(key)?.newest()?,
        };
        self.lineage.home(snapshot).map(|key| (key, format!("{}@{snapshot}", self.name(key))))
    }

    /// For a base that is whole, returns when it was made.
    fn read_dataset(
        &mut self,
        home: &Home,
        key: Key,
        group: Option<SandboxId>,
        name: &str,
    ) -> io::Result<Option<(u64, Digest, Key)>> {
        let [origin, written, created] =
            home.helpers.get(name, ["origin", "written", "createtxg"])?;
        let mut dataset =
            Dataset::cloned_from(origin.split_once('@').and_then(|it| it.1.parse().ok()));
        let snapshots = home.helpers.ask(&Request::Snapshots(name.into()))?;
        let labels = || snapshots.iter().filter_map(|name| Some(name.split_once('@')?.1));
        let digest = labels().find_map(|label| label.strip_prefix(IMPORT)?.parse().ok());
        dataset.group = group;
        dataset.is_flat = written == "0";
        dataset.is_retired = matches!(key, Key::Base(_)) && digest.is_none();
        self.lineage.add(key, dataset);
        labels().flat_map(str::parse).for_each(|snapshot| self.lineage.add_snapshot(key, snapshot));
        Ok(digest.map(|digest| (created.parse().unwrap_or(0), digest, key)))
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.index.change(|state| {
            for key in &self.keys {
                match state.users.get_mut(key) {
                    Some(users @ 2..) => *users -= 1,
                    _ => _ = (state.users.remove(key), state.claimed.remove(key)),
                }
            }
        });
    }
}
