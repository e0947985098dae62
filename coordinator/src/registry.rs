//! Finds a sandbox by its tenant and name. One that a caller may not reach is not there for it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use turnpoint_engine::Progress;
use turnpoint_model::{Name, Spec, Tenant};

use crate::{Error, Result, access::Access, sandbox::Sandbox};

pub type Slots = BTreeMap<(Tenant, Name), Slot>;

#[derive(Default)]
pub struct Registry(Mutex<Slots>);

#[derive(Clone)]
pub enum Slot {
    Creating { spec: Arc<Spec>, progress: Arc<Progress> },
    Ready(Arc<Sandbox>),
}

/// A name that is kept for a sandbox in the making. It is free again if that never arrives.
pub struct Reservation<'a> {
    registry: &'a Registry,
    place: Option<(Tenant, Name)>,
}

impl Registry {
    pub fn slot(&self, access: &Access, name: &Name) -> Result<Slot> {
        let missing = || {
            Error::NotFound(format!("there is no sandbox called {name}; `turnpoint ls` lists them"))
        };
        self.slots()
            .get(&(access.tenant.clone(), name.clone()))
            .filter(|it| access.reaches(it))
            .cloned()
            .ok_or_else(missing)
    }

    pub fn find(&self, access: &Access, name: &str) -> Result<Arc<Sandbox>> {
        match self.slot(access, &name.parse()?)? {
            Slot::Ready(sandbox) => Ok(sandbox),
            Slot::Creating { .. } => Err(Error::Refused(format!("{name} is still being created"))),
        }
    }

    /// Of every tenant.
    pub fn list(&self) -> Slots {
        self.slots().clone()
    }

    pub fn within(&self, access: &Access) -> Slots {
        reached(&self.slots(), access)
    }

    pub fn reserve(
        &self,
        access: &Access,
        name: &Name,
        spec: &Spec,
        progress: Arc<Progress>,
    ) -> Result<Reservation<'_>> {
        let (mut slots, place) = (self.slots(), (access.tenant.clone(), name.clone()));
        if slots.contains_key(&place) {
            return Err(turnpoint_catalog::Error::Exists(name.clone()).into());
        }
        if access.token.is_some() {
            access.has_room_for(spec, reached(&slots, access).len())?;
        }
        slots.insert(place.clone(), Slot::Creating { spec: spec.clone().into(), progress });
        Ok(Reservation { registry: self, place: Some(place) })
    }

    pub fn insert(&self, sandbox: Arc<Sandbox>) {
        self.slots().insert(place_of(&sandbox), Slot::Ready(sandbox));
    }

    pub fn remove(&self, sandbox: &Sandbox) {
        self.slots().remove(&place_of(sandbox));
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation<'_> {
    pub fn fill(mut self, sandbox: Arc<Sandbox>) {
        self.place = None;
        self.registry.insert(sandbox);
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if let Some(place) = &self.place {
            self.registry.slots().remove(place);
        }
    }
}

fn reached(slots: &Slots, access: &Access) -> Slots {
    let own =
        slots.iter().filter(|((tenant, _), slot)| *tenant == access.tenant && access.reaches(slot));
    own.map(|(place, slot)| (place.clone(), slot.clone())).collect()
}

fn place_of(sandbox: &Sandbox) -> (Tenant, Name) {
    (sandbox.key.tenant.clone(), sandbox.name.clone())
}
