//! What every instance has on the host, whatever its kind: a cgroup, a tree and a directory.

use std::{sync::Arc, time::Duration};

use turnpoint_model::{Changes, Cost, InstanceId, Rule, SavedState};
use turnpoint_shim::Cgroup;

use crate::{
    Cut, Result, StateDir, Store,
    state_dir::{self, INSTANCES},
    store::NewParts,
};

pub fn list(store: &Store, cgroup: &Cgroup) -> Result<Vec<InstanceId>> {
    let mut instances = store.state.list(INSTANCES)?;
    instances.extend(store.files.trees()?);
    instances.extend(cgroup.children().iter().flat_map(|name| name.parse::<InstanceId>()));
    instances.sort();
    instances.dedup();
    Ok(instances)
}

pub fn salvage(
    store: &Arc<Store>,
    instance: InstanceId,
    parent: &SavedState,
) -> Result<Option<Cut>> {
    let files = &store.files;
    // With either of them gone there is nothing to compare, and only a tree is worth keeping.
    let mark = files.mark(parent.snapshot).ok();
    if !files.trees()?.contains(&instance)
        || mark.map(|mark| files.moved_since(instance, mark)).transpose()? == Some(false)
    {
        return Ok(None);
    }
    let mut parts = NewParts::new(store);
    let (snapshot, _) = parts.snapshot(instance)?;
    let diff = mark.map(|_| files.diff(parent.snapshot, snapshot)).transpose()?;
    if diff.as_ref().is_some_and(|diff| diff.paths.is_empty() && diff.paths_omitted == 0) {
        return Ok(None);
    }
    let diff = diff.unwrap_or_default();
    let state = SavedState { snapshot, image: None, fingerprints: None, ..parent.clone() };
    parts.keep(&state);
    let cost = Cost { file_bytes: diff.new_bytes, ..Cost::default() };
    let changes =
        Changes { paths: diff.paths, paths_omitted: diff.paths_omitted, ..Changes::default() };
    Ok(Some(Cut {
        state,
        rule: Rule::Salvaged,
        changes,
        frozen: Duration::ZERO,
        cost,
        dump_bytes: 0,
    }))
}

/// Succeeds if it is gone already.
pub fn remove(store: &Store, cgroup: &Cgroup, instance: InstanceId) -> Result<()> {
    cgroup.child(instance).remove()?;
    store.files.remove_tree(instance)?;
    state_dir::remove(&store.state.instance(instance))
}

/// Each shim ends with its cgroup's processes.
pub fn remove_cgroups(state: &StateDir) -> Result<()> {
    let parent = state.cgroup()?;
    parent.children().iter().try_for_each(|name| parent.child(name).remove())?;
    Ok(parent.remove()?)
}
