//! Finds a sandbox by its name.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use turnpoint_engine::Progress;
use turnpoint_model::{Name, Spec};

use crate::{Error, Result, sandbox::Sandbox};

#[derive(Default)]
pub struct Registry(Mutex<BTreeMap<Name, Slot>>);

#[derive(Clone)]
pub enum Slot {
    Creating { spec: Arc<Spec>, progress: Arc<Progress> },
    Ready(Arc<Sandbox>),
}

/// A name that is kept for a sandbox in the making. It is free again if that never arrives.
pub struct Reservation<'a> {
    registry: &'a Registry,
    name: Option<Name>,
}

impl Registry {
    pub fn slot(&self, name: &Name) -> Result<Slot> {
        let missing = || {
            Error::NotFound(format!("there is no sandbox called {name}; `turnpoint ls` lists them"))
        };
        self.slots().get(name).cloned().ok_or_else(missing)
    }

    pub fn find(&self, name: &str) -> Result<Arc<Sandbox>> {
        match self.slot(&name.parse()?)? {
            Slot::Ready(sandbox) => Ok(sandbox),
            Slot::Creating { .. } => Err(Error::Refused(format!("{name} is still being created"))),
        }
    }

    pub fn list(&self) -> BTreeMap<Name, Slot> {
        self.slots().clone()
    }

    pub fn reserve(
        &self,
        name: &Name,
        spec: &Spec,
        progress: Arc<Progress>,
    ) -> Result<Reservation<'_>> {
        match self.slots().entry(name.clone()) {
            Entry::Occupied(_) => return Err(turnpoint_catalog::Error::Exists(name.clone()).into()),
            Entry::Vacant(slot) => {
                slot.insert(Slot::Creating { spec: spec.clone().into(), progress })
            }
        };
        Ok(Reservation { registry: self, name: Some(name.clone()) })
    }

    pub fn insert(&self, sandbox: Arc<Sandbox>) {
        self.slots().insert(sandbox.name.clone(), Slot::Ready(sandbox));
    }

    pub fn remove(&self, name: &Name) {
        self.slots().remove(name);
    }

    fn slots(&self) -> MutexGuard<'_, BTreeMap<Name, Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation<'_> {
    pub fn fill(mut self, sandbox: Arc<Sandbox>) {
        self.name = None;
        self.registry.insert(sandbox);
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            self.registry.remove(name);
        }
    }
}
