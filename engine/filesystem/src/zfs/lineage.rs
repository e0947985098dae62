//! Which datasets and snapshots there are, and what may be destroyed next. No I/O.
//!
//! ZFS keeps a snapshot in its dataset, and a clone needs its origin. So a tree that is removed is
//! only *retired* until its snapshots have gone, and a snapshot is only *doomed* until its clones have.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    str::FromStr,
};

use turnpoint_model::{InstanceId, SandboxId, SnapshotId};

/// The last part of a dataset's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Tree(InstanceId),
    Base(u64),
}

#[derive(Debug, Default)]
pub struct Dataset {
    /// The sandbox whose quota it is under.
    pub group: Option<SandboxId>,
    pub origin: Option<SnapshotId>,
    pub is_retired: bool,
    /// It is known to have nothing that its newest snapshot lacks.
    pub is_flat: bool,
    /// Oldest first.
    snapshots: Vec<SnapshotId>,
    doomed: BTreeSet<SnapshotId>,
}

#[derive(Debug, Default)]
pub struct Lineage {
    datasets: BTreeMap<Key, Dataset>,
    homes: HashMap<SnapshotId, Key>,
    clones: HashMap<SnapshotId, BTreeSet<Key>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    DestroySnapshots(Key, Vec<SnapshotId>),
    Destroy(Key),
    /// A retired tree's newest snapshot stays only for one clone. That takes over all its snapshots,
    /// after which both can go. Otherwise each restore would pin its files for as long as the sandbox
    /// lived.
    Promote {
        heir: Key,
        of: Key,
    },
    /// Frees what a retired tree had not saved.
    RollBack(Key, SnapshotId),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tree(instance) => write!(f, "tree-{instance}"),
            Self::Base(number) => write!(f, "base-{number:016x}"),
        }
    }
}

impl FromStr for Key {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let key = match name.split_once('-') {
            Some(("tree", instance)) => instance.parse().ok().map(Self::Tree),
            Some(("base", number)) => u64::from_str_radix(number, 16).ok().map(Self::Base),
            _ => None,
        };
        key.filter(|key| key.to_string() == name).ok_or(())
    }
}

impl Dataset {
    pub fn cloned_from(origin: Option<SnapshotId>) -> Self {
        Self { origin, ..Self::default() }
    }

    /// The snapshot that it has been written over.
    pub fn newest(&self) -> Option<SnapshotId> {
        self.snapshots.last().copied().or(self.origin)
    }
}

impl Step {
    /// Those whose names or content it changes. Snapshots can go while their dataset is in use.
    pub fn claims(&self) -> Vec<Key> {
        match *self {
            Self::DestroySnapshots(..) => Vec::new(),
            Self::Destroy(key) | Self::RollBack(key, _) => vec![key],
            Self::Promote { heir, of } => vec![heir, of],
        }
    }

    pub fn subject(&self) -> Key {
        let (Self::DestroySnapshots(key, _)
        | Self::Destroy(key)
        | Self::RollBack(key, _)
        | Self::Promote { of: key, .. }) = *self;
        key
    }
}

impl Lineage {
    pub fn add(&mut self, key: Key, dataset: Dataset) {
        if let Some(origin) = dataset.origin {
            self.clones.entry(origin).or_default().insert(key);
        }
        self.homes.extend(dataset.snapshots.iter().map(|&snapshot| (snapshot, key)));
        self.datasets.insert(key, dataset);
    }

    pub fn add_snapshot(&mut self, key: Key, snapshot: SnapshotId) {
        if let Some(dataset) = self.datasets.get_mut(&key) {
            dataset.snapshots.push(snapshot);
            self.homes.insert(snapshot, key);
        }
    }

    pub fn dataset(&self, key: Key) -> Option<&Dataset> {
        self.datasets.get(&key)
    }

    pub fn dataset_mut(&mut self, key: Key) -> Option<&mut Dataset> {
        self.datasets.get_mut(&key)
    }

    pub fn datasets(&self) -> impl Iterator<Item = (Key, &Dataset)> {
        self.datasets.iter().map(|(&key, dataset)| (key, dataset))
    }

    pub fn home(&self, snapshot: SnapshotId) -> Option<Key> {
        self.homes.get(&snapshot).copied()
    }

    pub fn is_kept(&self, snapshot: SnapshotId) -> bool {
        self.home(snapshot).is_some_and(|key| !self.datasets[&key].doomed.contains(&snapshot))
    }

    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        self.homes.keys().copied().filter(|&snapshot| self.is_kept(snapshot))
    }

    pub fn doom(&mut self, snapshot: SnapshotId) {
        if let Some(dataset) = self.home(snapshot).and_then(|key| self.datasets.get_mut(&key)) {
            dataset.doomed.insert(snapshot);
        }
    }

    pub fn retire(&mut self, key: Key) {
        self.datasets.entry(key).and_modify(|dataset| dataset.is_retired = true);
    }

    /// At most one for each dataset.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        self.datasets().filter_map(|(key, dataset)| self.step(key, dataset))
    }

    fn step(&self, key: Key, dataset: &Dataset) -> Option<Step> {
        let (is_tree, last) = (matches!(key, Key::Tree(_)), dataset.snapshots.last().copied());
        // The second witness counts from a running tree's newest snapshot.
        let is_needed = |snapshot: &SnapshotId| {
            self.clones.contains_key(snapshot)
                || is_tree && !dataset.is_retired && Some(*snapshot) == last
        };
        let free = Vec::from_iter(dataset.doomed.iter().copied().filter(|it| !is_needed(it)));
        if !free.is_empty() {
            return Some(Step::DestroySnapshots(key, free));
        }
        if !dataset.is_retired {
            return None;
        }
        let Some(last) = last else { return Some(Step::Destroy(key)) };
        let clones = self.clones.get(&last).filter(|clones| clones.len() == 1);
        // An heir is charged for what it takes over, so it must be under the same quota.
        let heir = clones.and_then(BTreeSet::first).filter(|heir| {
            is_tree && dataset.doomed.contains(&last) && self.datasets[heir].group == dataset.group
        });
        match heir {
            Some(&heir) => Some(Step::Promote { heir, of: key }),
            None => (is_tree && !dataset.is_flat).then_some(Step::RollBack(key, last)),
        }
    }

    pub fn apply(&mut self, step: &Step) {
        let Some(mut dataset) = self.take(step.subject()) else { return };
        match step {
            Step::Destroy(_) => return,
            Step::RollBack(..) => dataset.is_flat = true,
            Step::DestroySnapshots(_, gone) => {
                let (newest, gone) = (dataset.newest(), BTreeSet::from_iter(gone));
                dataset.snapshots.retain(|snapshot| !gone.contains(snapshot));
                dataset.doomed.retain(|snapshot| !gone.contains(snapshot));
                dataset.is_flat &= dataset.newest() == newest;
            }
            Step::Promote { heir: key, .. } => {
                if let Some(mut heir) = self.take(*key) {
                    std::mem::swap(&mut heir.origin, &mut dataset.origin);
                    heir.snapshots.splice(..0, dataset.snapshots.drain(..));
                    heir.doomed.append(&mut dataset.doomed);
                    self.add(*key, heir);
                }
            }
        }
        self.add(step.subject(), dataset);
    }

    fn take(&mut self, key: Key) -> Option<Dataset> {
        let dataset = self.datasets.remove(&key)?;
        dataset.snapshots.iter().for_each(|snapshot| _ = self.homes.remove(snapshot));
        if let Some(origin) = dataset.origin
            && self.clones.get_mut(&origin).is_some_and(|it| it.remove(&key) && it.is_empty())
        {
            self.clones.remove(&origin);
        }
        Some(dataset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(number: u8) -> Key {
        Key::Tree([number; 12].into())
    }

    fn snapshot(number: u8) -> SnapshotId {
        [number; 12].into()
    }

    /// Base 0 has snapshot 0, from which tree 1 took 1 and 2. Tree 2 is a clone of that, and took 3.
    fn restored_once() -> Lineage {
        let mut lineage = Lineage::default();
        for (key, origin, snapshots) in
            [(Key::Base(0), None, 0..1), (tree(1), Some(0), 1..3), (tree(2), Some(2), 3..4)]
        {
            lineage.add(key, Dataset::cloned_from(origin.map(snapshot)));
            snapshots.for_each(|number| lineage.add_snapshot(key, snapshot(number)));
        }
        lineage.retire(tree(1));
        lineage
    }

    fn collect(lineage: &mut Lineage) -> Vec<Step> {
        let next = || {
            let step = lineage.steps().next()?;
            lineage.apply(&step);
            Some(step)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_retired_tree_keeps_only_its_snapshots() {
        assert_eq!(collect(&mut restored_once()), [Step::RollBack(tree(1), snapshot(2))]);
    }

    #[test]
    fn an_origin_that_nobody_wants_is_merged_into_its_only_clone() {
        let mut lineage = restored_once();
        lineage.doom(snapshot(2));
        let expected = [
            Step::Promote { heir: tree(2), of: tree(1) },
            Step::Destroy(tree(1)),
            Step::DestroySnapshots(tree(2), vec![snapshot(2)]),
        ];
        assert_eq!(collect(&mut lineage), expected);
        assert_eq!(lineage.home(snapshot(1)), Some(tree(2)));
    }

    #[test]
    fn an_origin_stays_for_two_clones_or_one_under_another_quota() {
        let (mut forked, mut limited) = (restored_once(), restored_once());
        forked.add(tree(3), Dataset::cloned_from(Some(snapshot(2))));
        limited.dataset_mut(tree(2)).unwrap().group = Some([1; 12].into());
        for mut lineage in [forked, limited] {
            lineage.doom(snapshot(2));
            assert_eq!(collect(&mut lineage), [Step::RollBack(tree(1), snapshot(2))]);
            assert!(!lineage.is_kept(snapshot(2)));
        }
    }

    #[test]
    fn no_history_loses_what_is_wanted_or_leaves_anything_behind() {
        for seed in 0..300 {
            let (mut rng, mut lineage) = (fastrand::Rng::with_seed(seed), restored_once());
            let (mut kept, mut running) = (vec![0, 1, 2, 3], vec![(2, 3)]);
            for new in 4..60 {
                let (some_tree, some_snapshot) =
                    (rng.usize(..running.len()), rng.usize(..kept.len()));
                match rng.u8(..4) {
                    0 => {
                        let origin = kept[some_snapshot];
                        lineage.add(tree(new), Dataset::cloned_from(Some(snapshot(origin))));
                        running.push((new, origin));
                    }
                    1 if running.len() > 1 => lineage.retire(tree(running.remove(some_tree).0)),
                    2 if kept.len() > 1 => lineage.doom(snapshot(kept.remove(some_snapshot))),
                    _ => {
                        lineage.add_snapshot(tree(running[some_tree].0), snapshot(new));
                        running[some_tree].1 = new;
                        kept.push(new);
                    }
                }
                collect(&mut lineage);
                let expected = BTreeSet::from_iter(kept.iter().copied().map(snapshot));
                assert_eq!(BTreeSet::from_iter(lineage.snapshots()), expected, "seed {seed}");
                for &(number, newest) in &running {
                    assert_eq!(
                        lineage.dataset(tree(number)).unwrap().newest(),
                        Some(snapshot(newest))
                    );
                }
                let mut origins = lineage.datasets().filter_map(|(_, dataset)| dataset.origin);
                assert!(origins.all(|origin| lineage.home(origin).is_some()), "seed {seed}");
            }
            kept.into_iter().for_each(|number| lineage.doom(snapshot(number)));
            running.into_iter().for_each(|(number, _)| lineage.retire(tree(number)));
            lineage.retire(Key::Base(0));
            collect(&mut lineage);
            assert!(lineage.datasets.is_empty() && lineage.homes.is_empty(), "seed {seed}");
        }
    }
}
