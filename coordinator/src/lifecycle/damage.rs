//! Finds damaged checkpoints, and the sound one to go back to.

use std::{collections::HashMap, iter, sync::Arc, time::Duration};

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

/// Each checkpoint's parent.
type Parents = HashMap<TurnNumber, Option<TurnNumber>>;

impl Coordinator {
    /// The sandbox may be working meanwhile.
    pub(crate) async fn check(self: &Arc<Self>, sandbox: &Sandbox) -> Result<Health> {
        let head = sandbox.run().board.borrow().head;
        let (parents, mut checked) = (self.parents(sandbox).await?, Checked::default());
        let mut damaged = Vec::new();
        for &turn in parents.keys() {
            damaged.extend(self.damage(sandbox, turn, &mut checked).await?.map(|why| (turn, why)));
        }
        damaged.sort();
        let is_sound = |turn: &_| damaged.binary_search_by_key(turn, |it| it.0).is_err();
        let newest_sound = lineage(&parents, head).into_iter().find(is_sound);
        Ok(Health { checkpoints: parents.len(), damaged, newest_sound })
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
        let (parents, mut checked) = (self.parents(sandbox).await?, Checked::default());
        for earlier in lineage(&parents, turn).into_iter().skip(1) {
            if self.damage(sandbox, earlier, &mut checked).await?.is_none() {
                return Ok(Some(earlier));
            }
        }
        Ok(None)
    }

    async fn parents(&self, sandbox: &Sandbox) -> Result<Parents> {
        let turns = self.catalog.turns(&sandbox.key).await?.into_iter();
        let parents = turns.filter_map(|turn| match turn.outcome {
            Outcome::Durable { parent, .. } => Some((turn.number, parent)),
            _ => None,
        });
        Ok(parents.collect())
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

fn lineage(parents: &Parents, from: TurnNumber) -> Vec<TurnNumber> {
    let parent = |turn: &TurnNumber| parents.get(turn).copied().flatten();
    iter::successors(Some(from), parent).take(parents.len()).collect()
}
