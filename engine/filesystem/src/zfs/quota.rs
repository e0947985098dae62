//! Disk quotas. All the trees that a sandbox has had are moved under one dataset, which has its quota.
//! A clone is charged only for what it has written.

use std::{io, sync::PoisonError};

use turnpoint_model::SandboxId;
use turnpoint_zfs::Request;

use super::{Pool, helper::zfs, lineage::Key};
use crate::context::unless_missing;

/// For what is written while a quota is loosened.
const MARGIN_BYTES: u64 = 16 << 20;
const ATTEMPTS: usize = 3;

impl Pool {
    pub fn limit(&self, tree: Key, sandbox: SandboxId, bytes: u64) -> io::Result<()> {
        let _claim = self.index.claim_when_idle(tree);
        let _groups = self.regrouping.read().unwrap_or_else(PoisonError::into_inner);
        let (name, group) =
            self.index.change(|state| (state.name(tree), state.group_name(sandbox)));
        let (helpers, to) = (&self.home.helpers, format!("{group}/{tree}"));
        if !self.index.lock().groups.contains(&sandbox) {
            let made = helpers.run(Request::Create(group.clone()));
            made.or_else(|cause| helpers.get(&group, []).map(drop).map_err(|_| cause))?;
            self.index.lock().groups.insert(sandbox);
        }
        let used = |name| helpers.number(name, "used");
        let rename = || helpers.run(Request::Rename { name: name.clone(), to: to.clone() });
        if name != to {
            match rename() {
                // A restore must work though the quota is spent.
                Err(cause) if cause.kind() == io::ErrorKind::StorageFull => {
                    set(&group, used(&group)? + used(&name)? + MARGIN_BYTES)
                        .and_then(|()| rename())?;
                }
                other => other?,
            }
            let mut state = self.index.lock();
            state.lineage.dataset_mut(tree).into_iter().for_each(|it| it.group = Some(sandbox));
        }
        if helpers.number(&group, "quota")? == bytes {
            return Ok(());
        }
        self.tighten(&group, bytes)
    }

    /// Loosens a tree's quota, if it has one, for the length of some work. The tree must be held.
    pub fn with_room<T>(&self, tree: Key, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let state = self.index.lock();
        let group = state.lineage.dataset(tree).and_then(|it| Some(state.group_name(it.group?)));
        drop(state);
        let Some(group) = group else { return work() };
        let [bytes, used] = ["quota", "used"].map(|it| self.home.helpers.number(&group, it));
        let bytes = bytes?;
        set(&group, bytes.max(used?) + MARGIN_BYTES)?;
        let done = work();
        if let Err(cause) = self.tighten(&group, bytes) {
            tracing::warn!(dataset = group, %cause, "a quota stays loose until the next restore");
        }
        done
    }

    /// ZFS refuses a quota below what is used.
    fn tighten(&self, group: &str, bytes: u64) -> io::Result<()> {
        let tighten = || set(group, bytes.max(self.home.helpers.number(group, "used")?));
        (1..ATTEMPTS).find_map(|_| tighten().ok()).map_or_else(tighten, Ok)
    }

    pub fn remove_empty_groups(&self) {
        let Ok(_groups) = self.regrouping.try_write() else { return };
        let state = self.index.lock();
        let mut empty = state.groups.clone();
        state.lineage.datasets().flat_map(|(_, it)| it.group).for_each(|it| _ = empty.remove(&it));
        let empty = Vec::from_iter(empty.into_iter().map(|it| (it, state.group_name(it))));
        drop(state);
        for (sandbox, name) in empty {
            if unless_missing(self.home.helpers.run(Request::Destroy(name))).is_ok() {
                self.index.lock().groups.remove(&sandbox);
            }
        }
    }
}

fn set(group: &str, bytes: u64) -> io::Result<()> {
    zfs(&["set", &format!("quota={bytes}"), group])
}
