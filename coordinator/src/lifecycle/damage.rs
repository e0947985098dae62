//! Finds damaged checkpoints, and the sound one to go back to.

use std::{
    collections::{BTreeSet, HashMap},
    iter,
    sync::Arc,
    time::Duration,
};

use tokio::time::timeout;
use turnpoint_catalog::Outcome;
use turnpoint_engine::Checked;
use turnpoint_model::TurnNumber;

use super::Choice;
use crate::{Coordinator, Error, Result, sandbox::Sandbox};

/// For a checkpoint to offer. The sandbox may be locked meanwhile.
const SEARCH_TIME: Duration = Duration::from_secs(10);

pub struct Health {
    pub checkpoints: usize,
    pub damaged: Vec<(TurnNumber, String)>,
    /// Of the head and its ancestors.
    pub newest_sound: Option<TurnNumber>,
}

#[derive(Default)]
struct Tree {
    parents: HashMap<TurnNumber, TurnNumber>,
    /// The turns that have checkpoints.
    kept: BTreeSet<TurnNumber>,
}

impl Coordinator {
    /// The sandbox may be working meanwhile.
    pub(crate) async fn check(self: &Arc<Self>, sandbox: &Sandbox) -> Result<Health> {
        let _lending = sandbox.lending.read().await;
        let head = sandbox.run().board.borrow().head;
        let (tree, mut checked) = (self.tree(sandbox).await?, Checked::default());
        let mut damaged = Vec::new();
        for &turn in &tree.kept {
            damaged.extend(self.damage(sandbox, turn, &mut checked).await?.map(|why| (turn, why)));
        }
        damaged.sort();
        let is_sound = |turn: &_| damaged.binary_search_by_key(turn, |it| it.0).is_err();
        let newest_sound = tree.lineage(head).into_iter().find(is_sound);
        let asleep = self.damage_asleep(sandbox).await?;
        damaged.extend(asleep.map(|why| (head, format!("in what it saved to sleep since: {why}"))));
        Ok(Health { checkpoints: tree.kept.len(), damaged, newest_sound })
    }

    async fn damage_asleep(self: &Arc<Self>, sandbox: &Sandbox) -> Result<Option<String>> {
        let (run, id) = (sandbox.run(), sandbox.key.id);
        let read = async {
            let Some(saved) = self.catalog.sleep(&sandbox.key).await? else { return Ok(()) };
            if self.find_remotely(&sandbox.key, &saved.manifest).await? {
                return Ok(());
            }
            self.engine(move |it| it.store.check(id, &saved.manifest, &mut Checked::default()))
                .await
        };
        match read.await {
            // Its parts go when it wakes.
            Err(Error::Damaged(why)) => Ok(Arc::ptr_eq(&run, &sandbox.run()).then_some(why)),
            other => other.map(|()| None),
        }
    }

    /// If a checkpoint could not be used because it is damaged, adds which one to use instead.
    pub(super) async fn or_offer<T>(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        choice: Choice,
        tried: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let why = match tried.await {
            Err(Error::Damaged(why)) => why,
            other => return other,
        };
        let turn = choice.turn.unwrap_or_else(|| sandbox.run().board.borrow().head);
        Err(Error::Damaged(match timeout(SEARCH_TIME, self.sound_before(sandbox, turn)).await {
            Ok(Ok(Some(sound))) => {
                format!("{why}; the newest sound checkpoint before it is turn {sound}")
            }
            Ok(Ok(None)) => format!("{why}; no checkpoint before it is sound"),
            _ => format!("{why}; `turnpoint fsck {}` looks for a sound one", sandbox.name),
        }))
    }

    async fn sound_before(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        turn: TurnNumber,
    ) -> Result<Option<TurnNumber>> {
        let _lending = sandbox.lending.read().await;
        let (tree, mut checked) = (self.tree(sandbox).await?, Checked::default());
        for earlier in tree.lineage(turn).into_iter().filter(|&it| it != turn) {
            if self.damage(sandbox, earlier, &mut checked).await?.is_none() {
                return Ok(Some(earlier));
            }
        }
        Ok(None)
    }

    /// The head and its ancestors, as far as they have checkpoints.
    pub(crate) async fn lineage(&self, sandbox: &Sandbox) -> Result<Vec<TurnNumber>> {
        let head = sandbox.run().board.borrow().head;
        Ok(self.tree(sandbox).await?.lineage(head))
    }

    async fn tree(&self, sandbox: &Sandbox) -> Result<Tree> {
        let mut tree = Tree::default();
        for turn in self.catalog.turns(&sandbox.key).await? {
            if let Outcome::Durable { parent, .. } = turn.outcome {
                tree.parents.extend(parent.map(|parent| (turn.number, parent)));
                tree.kept.extend((!turn.collected).then_some(turn.number));
            }
        }
        Ok(tree)
    }

    async fn damage(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        turn: TurnNumber,
        checked: &mut Checked,
    ) -> Result<Option<String>> {
        let id = sandbox.key.id;
        let read = async {
            let lost = || Error::Damaged(format!("turn {turn} has lost its manifest"));
            let manifest = self.catalog.manifest(&sandbox.key, turn).await?.ok_or_else(lost)?;
            if self.find_remotely(&sandbox.key, &manifest).await? {
                return Ok(());
            }
            let mut known = std::mem::take(checked);
            let found;
            (found, *checked) = self
                .engine(move |engine| Ok((engine.store.check(id, &manifest, &mut known), known)))
                .await?;
            Ok(found?)
        };
        match read.await {
            // A checkpoint that was removed meanwhile has lost its parts, and is not damaged.
            Err(Error::Damaged(why)) => match self.catalog.turn(&sandbox.key, turn).await? {
                Some(_) => Ok(Some(why)),
                None => Err(Error::NotFound(format!("{} has been removed", sandbox.name))),
            },
            other => other.map(|()| None),
        }
    }
}

impl Tree {
    /// A turn and its ancestors, as far as they have checkpoints.
    fn lineage(&self, from: TurnNumber) -> Vec<TurnNumber> {
        let all = iter::successors(Some(from), |turn| self.parents.get(turn).copied());
        all.take(self.parents.len() + 1).filter(|turn| self.kept.contains(turn)).collect()
    }
}
